from typing import TYPE_CHECKING, Annotated

import typer

from fanline.cli.output import AsJson, Yes, confirm, note, print_json, progress, say
from fanline.errors import FanlineError

if TYPE_CHECKING:
    from fanline.store.consumers import Registration
    from fanline.topology.plan import Plan

app = typer.Typer(name="topology", help="The broker's exchanges and queues.", no_args_is_help=True)

_STYLES = {
    "create": "green",
    "replace": "yellow",
    "change": "yellow",
    "remove": "red",
    "keep": "dim",
}
_MATCHES = "The topology is as it should be."


@app.command()
def declare(
    migrate: Annotated[
        bool,
        typer.Option(
            "--migrate", help="Replace queues and exchanges that differ, keeping their messages."
        ),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Subscribe the consumers of FANLINE_APP, and declare all that they need."""
    from fanline.app import load_consumers
    from fanline.cli.running import run
    from fanline.processes.environment import load_settings, migrated_database
    from fanline.store import replacements
    from fanline.topology.declare import declare_app
    from fanline.topology.entities import MIGRATE

    settings = load_settings()
    consumers = load_consumers(settings.app)

    async def apply() -> list[str]:
        async with migrated_database(settings) as db:
            if migrate:
                from fanline.topology.migrate import migrate_app

                return await migrate_app(settings, consumers.values(), note, progress)
            for noun, name in await replacements.unfinished(db):
                raise FanlineError(
                    f"The replacement of the {noun} {name} has not finished. {MIGRATE}"
                )
            await declare_app(settings, consumers.values())
            return []

    replaced = run(apply())
    if as_json:
        print_json({"consumers": list(consumers), "replaced": replaced})
        return
    if replaced:
        say(f"Replaced {', '.join(replaced)}.")
    say(f"Declared {', '.join(consumers)}.")


@app.command()
def check(as_json: AsJson = False) -> None:
    """Name each difference from what the consumers need, and exit 1 if there is one."""
    found = _compare()
    if as_json:
        print_json(found.faults)
    else:
        for fault in found.faults:
            say(str(fault))
        if not found.faults:
            say("No difference was found." if found.unchecked else _MATCHES, "green")
    if found.faults:
        raise typer.Exit(1)


@app.command()
def plan(as_json: AsJson = False) -> None:
    """Show what would have to change, and what is left over. It changes nothing."""
    found = _compare()
    if as_json:
        print_json(found.differences)
        return
    for difference in found.differences:
        say(f"{difference.action:<8} {difference}", _STYLES[difference.action])
    if not found.faults:
        say("Nothing to change.")


@app.command()
def export(
    vhost: Annotated[
        str | None, typer.Option(help="The virtual host. By default that of FANLINE_AMQP_URL.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print it on one line.")] = False,
) -> None:
    """Print the topology as RabbitMQ definitions. It needs no broker."""
    import json

    from fanline.amqp.management import virtual_host
    from fanline.app import load_consumers
    from fanline.cli.running import run
    from fanline.settings import Settings
    from fanline.store.consumers import combined
    from fanline.topology.export import definitions
    from fanline.topology.layout import Layout

    settings = Settings.load()
    own = load_consumers(settings.app).values()
    consumers = combined(run(_registered()), own, settings.default_retry)
    exported = definitions(Layout(settings.prefix), consumers, vhost or virtual_host(settings))
    print(json.dumps(exported, indent=None if as_json else 2))


@app.command("take-over")
def take_over(
    moved: Annotated[
        bool,
        typer.Option(
            "--moved", help="The database has lost no transaction, so the queues stay as they are."
        ),
    ] = False,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Hand the broker to this database, after a restore or a move. Safe to repeat."""
    from functools import partial

    from fanline.app import load_consumers
    from fanline.cli.running import run_on_database
    from fanline.maintenance.control import take_over as steps
    from fanline.processes.environment import load_settings

    consumers = load_consumers(load_settings().app).values()
    waiting = run_on_database(partial(steps.at_stake, app=consumers, moved=moved))
    fate = "stay there" if moved else "are replaced by what this database still owes"
    confirm(
        f"Hand the broker to this database, and refuse any other? The {waiting:,} messages in its "
        f"queues {fate}.",
        yes,
    )
    with progress("Emptying the queues") as report:
        done = run_on_database(partial(steps.take_over, app=consumers, moved=moved, report=report))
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


def _compare() -> "Plan":
    from fanline.amqp.connection import connected
    from fanline.app import load_consumers
    from fanline.cli.running import run
    from fanline.processes.environment import load_settings, migrated_database
    from fanline.topology.plan import plan as compare

    settings = load_settings()
    consumers = load_consumers(settings.app)

    async def look() -> "Plan":
        async with migrated_database(settings) as db, connected(settings) as broker:
            return await compare(settings, db, broker, consumers.values())

    found = run(look())
    if found.unchecked:
        note(found.unchecked)
    return found


async def _registered() -> list["Registration"]:
    from fanline.processes.environment import load_settings, migrated_database
    from fanline.store.consumers import active
    from fanline.text import without_passwords

    try:
        async with migrated_database(load_settings()) as db:
            return await active(db)
    except FanlineError as error:
        note(f"Only the consumers of FANLINE_APP are exported. {without_passwords(str(error))}")
        return []
