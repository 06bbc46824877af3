from typing import Annotated

import typer

from fanline.cli.output import AsJson, note, print_json, print_table, say
from fanline.cli.running import run_on_database
from fanline.maintenance.control.timers import cancel_timers, list_timers
from fanline.text import one_line

app = typer.Typer()


@app.command("list")
def list_(
    prefix: Annotated[str, typer.Argument(help="Only timers whose names begin so.")] = "",
    event_type: Annotated[str | None, typer.Option("--type", help="Only this type's.")] = None,
    limit: Annotated[int, typer.Option(min=1, max=100_000, help="How many to show.")] = 50,
    as_json: AsJson = False,
) -> None:
    """Show the pending timers, the soonest first."""
    found = run_on_database(lambda _, db: list_timers(db, prefix, event_type, limit + 1))
    if as_json:
        print_json(found[:limit])
    elif found:
        rows = [(t.timer, t.due_at, t.event_type, t.key, t.event_id) for t in found[:limit]]
        print_table(("timer", "due", "type", "key", "event"), rows)
    else:
        say("No such timer is pending." if prefix or event_type else "No timer is pending.")
    if len(found) > limit:
        note("There are more. Raise --limit, or give the beginning of their names.")


@app.command()
def cancel(
    names: Annotated[list[str], typer.Argument(help="The timers' whole names.")],
    as_json: AsJson = False,
) -> None:
    """Cancel timers. Exits with 1 if any was not pending."""
    cancelled = run_on_database(lambda _, db: cancel_timers(db, names))
    if as_json:
        print_json([{"timer": name, "cancelled": was} for name, was in cancelled.items()])
    for name, was_pending in () if as_json else cancelled.items():
        late = "is not pending: it has fired, was cancelled, or has another name"
        say(f"{one_line(name, 300)} {'is cancelled' if was_pending else late}.")
    if not all(cancelled.values()):
        raise typer.Exit(1)
