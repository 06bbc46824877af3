import typer

from fanline.cli.drawing import span
from fanline.cli.output import AsJson, Yes, confirm, note, print_json, print_table, say
from fanline.cli.running import run_on_database
from fanline.maintenance.control.subscribers import find_subscriber
from fanline.maintenance.monitoring.services import read_services
from fanline.store import subscribers

app = typer.Typer()


@app.command("list")
def list_(as_json: AsJson = False) -> None:
    """Show the sources that this service reads, and the services that subscribe to it."""
    found = run_on_database(lambda _, db: read_services(db))
    if as_json:
        return print_json(found)
    if found.sources:
        print_table(
            ("source", "kind", "state", "received", "last heard", "types"),
            [
                (s.name, s.kind, s.state, s.events, s.heard_at, ", ".join(s.event_types))
                for s in found.sources
            ],
        )
    if found.subscribers:
        print_table(
            ("subscriber", "state", "waiting", "behind", "last heard", "types"),
            [
                (
                    s.name,
                    s.state,
                    f"over {s.waiting:,}" if s.waiting_is_more else s.waiting,
                    s.behind_seconds and span(s.behind_seconds),
                    s.heard_at,
                    ", ".join(s.event_types),
                )
                for s in found.subscribers
            ],
        )
    for name, remark in found.remarks:
        say(f"{name}: {remark}", "yellow")
    if not (found.sources or found.subscribers):
        say("No handler has a source=, and no other service subscribes.")
    return None


@app.command()
def remove(name: str, yes: Yes = False, as_json: AsJson = False) -> None:
    """Stop keeping events for a subscriber that is gone for good."""
    found = run_on_database(lambda _, db: find_subscriber(db, name))
    waiting = f"{'over ' * found.waiting_is_more}{found.waiting:,}"
    confirm(f"Remove {name}, and let the {waiting} events that wait for it expire?", yes)
    run_on_database(lambda _, db: subscribers.remove(db, name))
    if as_json:
        return print_json({"subscriber": name, "dropped": found.waiting})
    say(f"Removed {name}. Events that waited for it, and may now expire: {waiting}.")
    return note("If it runs again, it subscribes again and gets what the log still has.")
