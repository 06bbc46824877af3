from collections import Counter

import typer

from fanline.cli.output import AsJson, print_json, say
from fanline.errors import FanlineError

app = typer.Typer()

_STYLES = {"ok": "", "warning": "yellow", "failed": "red", "skipped": "dim"}


@app.command()
def doctor(as_json: AsJson = False) -> None:
    """Check the servers, the schema, the app and the topology, and name each remedy."""
    from fanline.cli.running import run
    from fanline.maintenance.doctor import Finding, examine
    from fanline.processes.environment import load_settings
    from fanline.settings import Settings

    findings: list[Finding] = []

    def record(finding: Finding) -> None:
        findings.append(finding)
        if not as_json:
            line = f"{finding.status:<8} {finding.check:<21} {finding.detail}"
            say(line, _STYLES[finding.status])

    async def look(settings: Settings) -> None:
        async for finding in examine(settings):
            record(finding)

    settings = None
    try:
        settings = Settings.load()
        settings = load_settings()
    except FanlineError as error:  # Without servers there is still the app to check.
        record(Finding.of("settings", "failed", error))
    if settings:
        run(look(settings))

    counts = Counter[str](finding.status for finding in findings)
    if as_json:
        print_json(findings)
    else:
        say("\n" + ", ".join(f"{s}: {counts[s]}" for s in _STYLES if counts[s]), "bold")
    if counts["failed"]:
        raise typer.Exit(1)
