from typing import Annotated

import typer

from fanline.cli.output import AsJson, note, print_json, print_table, say
from fanline.cli.running import run_on_database
from fanline.dead_letters import current_user
from fanline.maintenance.control.limits import HandlerLimits, list_limits, reset_limit, set_limit

app = typer.Typer()

Handler = Annotated[str, typer.Argument(help="The function's name, or one of its event types.")]
Per = Annotated[str | None, typer.Option(help="Only for this value of the handler's per=.")]


@app.command("list")
def list_(
    consumer: Annotated[str | None, typer.Argument(help="By default all.")] = None,
    limit: Annotated[int, typer.Option(min=1, max=100_000, help="Lines for each handler.")] = 10,
    as_json: AsJson = False,
) -> None:
    """Show each limit, who has changed it, and the longest lines that wait for it."""
    _show(run_on_database(lambda _, db: list_limits(db, consumer, limit)), as_json)


@app.command("set")
def set_(
    consumer: str,
    handler: Handler,
    rate: Annotated[str | None, typer.Option(help="Such as 20/s or 100/m.")] = None,
    max_running: Annotated[int | None, typer.Option(help="0 starts no more.")] = None,
    per: Per = None,
    as_json: AsJson = False,
) -> None:
    """Change a limit within a second. It outranks the code, through deploys, until a reset."""
    by = current_user()
    run_on_database(lambda _, db: set_limit(db, consumer, handler, per, rate, max_running, by))
    list_(consumer, as_json=as_json)


@app.command()
def reset(consumer: str, handler: Handler, per: Per = None, as_json: AsJson = False) -> None:
    """Go back to the code's limits, and end a Retry-After pause: for one value, or for all."""
    if not run_on_database(lambda _, db: reset_limit(db, consumer, handler, per)):
        note("There was no such change or pause to undo.")
    list_(consumer, as_json=as_json)


def _show(found: list[HandlerLimits], as_json: bool) -> None:
    if as_json:
        print_json(found)
        return
    if not found:
        say("No handler has a limit. One gets it from rate=, max_running= or per= in its code.")
        return
    limits: list[tuple[object, ...]] = []
    for each in found:
        name, scope = (each.consumer, each.handler), "each value" if each.has_per else "all events"
        code = "the code" if each.is_limited else "the code has no limit, so no change counts"
        limits.append((*name, scope, each.rate, each.max_running, code, None))
        limits += [
            (*name, o.per or scope, o.rate, o.max_running, o.set_by, o.set_at)
            for o in each.overrides
        ]
    print_table(("consumer", "handler", "for", "rate", "max running", "set by", "at"), limits)
    lines = [
        (h.consumer, h.handler, n.per or None, n.waiting, n.running, n.held_by, n.paused_until)
        for h in found
        for n in h.lines
    ]
    if lines:
        say("")
        print_table(("consumer", "handler", "per", "waiting", "running", "held by", "until"), lines)
