from typing import Annotated

import typer

from fanline.cli.output import AsJson, Yes, confirm, note, print_json, print_table, progress, say
from fanline.cli.running import run_on_database
from fanline.dead_letters import current_user
from fanline.maintenance import control
from fanline.maintenance.control.consumers import pause_message
from fanline.maintenance.monitoring import list_consumers

app = typer.Typer()


@app.command("list")
def list_(
    retired: Annotated[bool, typer.Option("--all", help="The retired ones too.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show each consumer's state, breaker, workers and event types."""
    known = run_on_database(lambda _, db: list_consumers(db, retired=retired))
    if as_json:
        print_json(known)
        return
    print_table(
        ("consumer", "state", "breaker", "workers", "importance", "event types"),
        [
            (c.name, c.state, c.breaker, len(c.workers), c.importance, ", ".join(c.event_types))
            for c in known
        ],
    )


@app.command()
def pause(name: str, as_json: AsJson = False) -> None:
    """Stop its workers from taking events, and wait until they have. Its events queue up."""
    stopped = run_on_database(
        lambda settings, db: control.pause(settings, db, name, by=current_user())
    )
    message = pause_message(name, stopped=stopped)
    if as_json:
        result = {"consumer": name, "paused": True, "workers_stopped": stopped}
        print_json(result | {"message": message})
    else:
        say(
            f"{message} `fanline consumers resume {name}` lets it go on.",
            "" if stopped else "yellow",
        )


@app.command()
def resume(name: str, as_json: AsJson = False) -> None:
    """End a pause."""
    changed = run_on_database(lambda _, db: control.resume(db, name))
    if as_json:
        print_json({"consumer": name, "paused": False, "changed": changed})
    else:
        say(f"Resumed {name}." if changed else f"{name} was not paused.")


@app.command()
def reset(name: str, as_json: AsJson = False) -> None:
    """Close its breaker now, and not only after the next probe."""
    changed = run_on_database(lambda _, db: control.reset_breaker(db, name))
    if as_json:
        print_json({"consumer": name, "breaker": "closed", "changed": changed})
    else:
        say(f"Closed the breaker of {name}." if changed else f"The breaker of {name} was closed.")


@app.command()
def rename(old: str, new: str, yes: Yes = False, as_json: AsJson = False) -> None:
    """Give it another name, with its backlog, inbox, dead letters and jobs. Safe to repeat."""
    if run_on_database(lambda _, db: control.would_merge(db, old, new)):
        confirm(
            f"{new} has handled events of its own. Merge {old} into it, so that {new} skips every "
            f"event that {old} has done? That cannot be undone.",
            yes,
        )
    with progress("Moving its messages") as report:
        moved = run_on_database(lambda settings, db: control.rename(settings, db, old, new, report))
    if as_json:
        print_json({"consumer": new, "renamed_from": old, "moved": moved})
    else:
        say(f"Renamed {old} to {new}. Messages moved: {moved:,}.")
        note(f'Start the workers of the code that says Consumer("{new}").')


@app.command()
def retire(
    name: str,
    event_type: Annotated[
        str | None, typer.Option("--type", help="Drop only its subscription to this type.")
    ] = None,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Remove its subscriptions, queues and exchanges, with whatever waits in them."""
    backlog = run_on_database(
        lambda settings, db: control.backlog_at_stake(settings, db, name, event_type)
    )
    question = f"Unsubscribe {name} from {event_type}" if event_type else f"Retire {name}"
    confirm(question + (f", and drop its backlog of {backlog:,}?" if backlog else "?"), yes)
    dropped = run_on_database(
        lambda settings, db: control.retire(
            settings, db, name, event_type, drop_backlog=yes or backlog > 0
        )
    )
    if as_json:
        print_json({"consumer": name, "event_type": event_type, "dropped": dropped})
    elif event_type:
        say(f"Unsubscribed {name} from {event_type}. Events dropped: {dropped:,}.")
        note("A worker that still has the handler goes on using it, and subscribes at its start.")
    else:
        say(f"Retired {name}. Events dropped: {dropped:,}.")
        note("Take it out of FANLINE_APP, or `fanline topology declare` brings it back.")
