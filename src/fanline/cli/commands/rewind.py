from functools import partial
from typing import Annotated

import typer

from fanline.cli.output import AsJson, Yes, confirm, note, print_json, progress, say
from fanline.cli.running import run_on_database
from fanline.maintenance import control


def rewind(
    consumer: str,
    since: Annotated[str, typer.Option(help="An ISO time, or how long ago: 2h.")],
    until: Annotated[str | None, typer.Option(help="Written like --since.")] = None,
    types: Annotated[list[str] | None, typer.Option("--type", help="Only these types.")] = None,
    rate: Annotated[float | None, typer.Option(help="At most this many events a second.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only count the events.")] = False,
    again: Annotated[bool, typer.Option("--reprocess", help="Run done events again, too.")] = False,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    request = control.Rewind(consumer, since, until, tuple(types or ()), again)

    def stalled() -> None:
        note(f"Waiting for {consumer} to catch up. `fanline status` shows what holds it.")

    def plan() -> control.Progress:
        return run_on_database(lambda _, db: control.plan_rewind(db, request))

    if again and not (dry_run or yes):
        events = plan().remaining
        confirm(f"Run {events:,} events through {consumer}, and repeat their effects?", yes)
    with progress("Events") as report:
        feed = partial(control.rewind, request=request, rate=rate, report=report, on_stall=stalled)
        result = plan() if dry_run else run_on_database(feed)
    if as_json:
        print_json(result)
    elif dry_run:
        earlier = f" An interrupted run has sent {result.sent:,}." if result.sent else ""
        say(f"Would send {result.remaining:,} events to {consumer}.{earlier}")
    else:
        say(f"Sent {result.sent:,} events to {consumer}.")
    if result.asked and not as_json:
        say(
            f"{'Would ask' if dry_run else 'Asked'} {', '.join(result.asked)} for earlier events. "
            "They come while both relays run: see `fanline services list`."
        )
