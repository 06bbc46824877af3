from collections import Counter

import typer

from fanline.cli.output import AsJson, print_json, say
from fanline.cli.running import run
from fanline.errors import FanlineError
from fanline.maintenance.doctor import examine
from fanline.maintenance.doctor.finding import Finding, failed
from fanline.processes.environment import load_settings
from fanline.settings import Settings

_STYLES = {"ok": "", "warning": "yellow", "failed": "red", "skipped": "dim"}


def doctor(as_json: AsJson = False) -> None:
    findings: list[Finding] = []

    def record(found: Finding) -> None:
        findings.append(found)
        if not as_json:
            say(f"{found.status:<8} {found.check:<21} {found.detail}", _STYLES[found.status])

    async def record_all(settings: Settings) -> None:
        async for finding in examine(settings):
            record(finding)

    settings = None
    try:
        settings = Settings.load()
        settings = load_settings()
    except FanlineError as error:  # Without servers there is still the app to check.
        record(failed("settings", error))
    if settings:
        run(record_all(settings))

    counts = Counter[str](finding.status for finding in findings)
    if as_json:
        print_json(findings)
    else:
        say("\n" + ", ".join(f"{s}: {counts[s]}" for s in _STYLES if counts[s]), "bold")
    if counts["failed"]:
        raise typer.Exit(1)
