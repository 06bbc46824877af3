from typing import Annotated

import typer

from fanline.cli.output import AsJson, Yes, confirm, note, print_json, progress, say

app = typer.Typer()


@app.command()
def rewind(
    consumer: str,
    since: Annotated[str, typer.Option(help="An ISO time, or how long ago: 2h.")],
    until: Annotated[str | None, typer.Option(help="Written like --since.")] = None,
    event_type: Annotated[
        list[str] | None, typer.Option("--type", help="Only this type. Repeatable.")
    ] = None,
    rate: Annotated[float | None, typer.Option(help="At most this many events a second.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only count the events.")] = False,
    reprocess: Annotated[
        bool, typer.Option("--reprocess", help="Run the events that are done again, too.")
    ] = False,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Feed one consumer from the event log. If it is interrupted, run the same command again."""
    from fanline.cli.running import run
    from fanline.maintenance import control
    from fanline.processes.environment import load_settings, migrated_database

    settings = load_settings()
    request = control.Rewind(consumer, since, until, tuple(event_type or ()), reprocess)

    async def plan() -> control.Progress:
        async with migrated_database(settings) as db:
            return await control.plan_rewind(db, request)

    def stalled() -> None:
        note(f"Waiting for {consumer} to catch up. `fanline status` shows what holds it.")

    async def feed() -> control.Progress:
        async with migrated_database(settings) as db:
            with progress("Events") as report:
                return await control.rewind(
                    settings, db, request, rate=rate, report=report, on_stall=stalled
                )

    if reprocess and not (dry_run or yes):
        events = run(plan()).remaining
        confirm(f"Run {events:,} events through {consumer}, and repeat their effects?", yes)
    result = run(plan() if dry_run else feed())
    if as_json:
        print_json(result)
    elif dry_run:
        earlier = f" An interrupted run has sent {result.sent:,}." if result.sent else ""
        say(f"Would send {result.remaining:,} events to {consumer}.{earlier}")
    else:
        say(f"Sent {result.sent:,} events to {consumer}.")
