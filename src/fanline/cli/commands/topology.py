import json
from functools import partial
from typing import Annotated

import typer

from fanline import apps
from fanline.amqp.connection import connected
from fanline.amqp.entities import MIGRATE
from fanline.amqp.management import virtual_host
from fanline.app import load_consumers
from fanline.cli.output import AsJson, Yes, confirm, note, print_json, progress, say
from fanline.cli.running import load_app, run_on_database
from fanline.errors import FanlineError
from fanline.maintenance.control import take_over
from fanline.postgres.database import Connection
from fanline.processes.environment import load_settings
from fanline.settings import Settings
from fanline.store import consumers, replacements
from fanline.text import without_passwords
from fanline.topology.declare import declare_app
from fanline.topology.export import definitions
from fanline.topology.layout import Layout
from fanline.topology.migrate import migrate_app
from fanline.topology.plan import Plan, plan

app = typer.Typer()

_STYLES = {"create": "green", "remove": "red", "keep": "dim"}
_MIGRATE = "Replace queues and exchanges that differ, keeping their messages."
_MOVED = "The database has lost no transaction, so the queues stay as they are."
_VHOST = "The virtual host. By default that of FANLINE_AMQP_URL."


@app.command()
def declare(
    migrate: Annotated[bool, typer.Option("--migrate", help=_MIGRATE)] = False,
    as_json: AsJson = False,
) -> None:
    """Subscribe the consumers of FANLINE_APP, and declare all that they need."""
    own = load_app(load_settings())

    async def apply(settings: Settings, db: Connection) -> list[str]:
        if migrate:
            return await migrate_app(settings, own.values(), note, progress)
        for noun, name in await replacements.unfinished(db):
            raise FanlineError(f"The replacement of the {noun} {name} has not finished. {MIGRATE}")
        await declare_app(settings, own.values())
        return []

    replaced = run_on_database(apply)
    if as_json:
        print_json({"consumers": list(own), "replaced": replaced})
        return
    if replaced:
        say(f"Replaced {', '.join(replaced)}.")
    say(f"Declared {', '.join(own) or 'the registered consumers, since FANLINE_APP is not set'}.")


@app.command()
def check(as_json: AsJson = False) -> None:
    """Name each difference from what the consumers need, and exit 1 if there is one."""
    found = _compare()
    if as_json:
        print_json(found.faults)
    elif found.faults:
        say("\n".join(map(str, found.faults)))
    elif found.unchecked:
        say("No difference was found.", "green")
    else:
        say("The topology is as it should be.", "green")
    if found.faults:
        raise typer.Exit(1)


@app.command("plan")
def show_plan(as_json: AsJson = False) -> None:
    """Show what would have to change, and what is left over. It changes nothing."""
    found = _compare()
    if as_json:
        print_json(found.differences)
        return
    for difference in found.differences:
        say(f"{difference.action:<8} {difference}", _STYLES.get(difference.action, "yellow"))
    if not found.faults:
        say("Nothing to change.")


@app.command()
def export(
    vhost: Annotated[str | None, typer.Option(help=_VHOST)] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print it on one line.")] = False,
) -> None:
    """Print the topology as RabbitMQ definitions. It needs no broker."""
    settings = Settings.load()
    try:
        own = load_app(load_settings())
        registered = run_on_database(lambda _, db: consumers.active(db))
    except FanlineError as error:
        modules = [m for each in apps.available() for m in each.consumers.values()]
        own, registered = load_consumers(settings.app or modules), []
        note(f"Only the consumers of FANLINE_APP are exported. {without_passwords(str(error))}")
    wanted = consumers.combined(registered, own.values(), settings.default_retry)
    exported = definitions(Layout(settings.prefix).parts(wanted), vhost or virtual_host(settings))
    print(json.dumps(exported, indent=None if as_json else 2))


@app.command("take-over")
def hand_over(
    moved: Annotated[bool, typer.Option("--moved", help=_MOVED)] = False,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Hand the broker to this database, after a restore or a move. Safe to repeat."""
    own = load_app(load_settings()).values()
    waiting = run_on_database(partial(take_over.at_stake, app=own, moved=moved))
    fate = "stay there" if moved else "are replaced by what this database still owes"
    question = "Hand the broker to this database, and refuse any other?"
    confirm(f"{question} The {waiting:,} messages in its queues {fate}.", yes)
    with progress("Emptying the queues") as report:
        done = run_on_database(partial(take_over.take_over, app=own, moved=moved, report=report))
    if as_json:
        print_json(done)
        return
    say("This database owns the broker. Start fanline's processes.")
    if done.dropped:
        say(f"Dropped {done.dropped:,} messages whose events it has. The relay sends what is owed.")
    if done.set_aside:
        say(
            f"Set aside {done.set_aside:,} messages that it has no record of, in the table "
            "fanline.orphans. docs/how-to/runbook.md shows how to send those of other "
            "publishers again.",
            "yellow",
        )


def _compare() -> Plan:
    async def compare(settings: Settings, db: Connection) -> Plan:
        async with connected(settings) as broker:
            return await plan(settings, db, broker, own.values())

    own = load_app(load_settings())
    found = run_on_database(compare)
    if found.unchecked:
        note(found.unchecked)
    return found
