"""The entry point: lists the commands, loads the one that runs, and prints expected failures.

A new command is a line in COMMANDS, and a module of its name in `commands/`. That has a function
of the same name or, for a group of commands, a Typer `app`.
"""

import importlib
import sys
from importlib.metadata import version
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from fanline import apps
from fanline.cli.output import complain
from fanline.errors import FanlineError, UsageError

# By the panels of `fanline --help`, in the order in which a newcomer meets them.
COMMANDS = {
    "Start here": {
        "up": "Migrate, declare, and run every process, restarting any that dies.",
        "status": "Show the outbox, every queue, the workers, the breakers and the dead letters.",
        "doctor": "Check the servers, the schema, the app and the topology, and name each remedy.",
    },
    "Set up": {
        "embedded": "Run PostgreSQL, RabbitMQ and Redis locally, without Docker.",
        "migrate": "Create or upgrade the schema `fanline`. Safe to repeat, and to run twice.",
        "topology": "The broker's exchanges and queues.",
        "schema": "Print an AsyncAPI document of what the app consumes and forwards.",
    },
    "Look and mend": {
        "dlq": "Look at dead letters, and mend, replay or discard them.",
        "failing": "Show what is retrying, parked and held. Retry it now, or give up on it.",
        "events": "Find events, and erase their data.",
        "trace": "Show what became of one event, or of a key's events, in every consumer.",
        "audit": "Account for every event in every consumer. Exits with 1 if any has gone missing.",
        "consumers": "List and steer the consumers.",
        "services": "The services and exchanges that events come from, and who subscribes.",
        "keys": "Show the keys that are held, by what, and for how long.",
        "limits": "See and change the handlers' rates and limits.",
        "timers": "List and cancel pending timers.",
        "rewind": "Feed one consumer from the event log. If it is interrupted, run it again.",
        "jobs": "Scheduled jobs and their runs.",
    },
    "Run one process; any number of each may run": {
        "relay": "Publish the outbox to RabbitMQ.",
        "consume": "Run one worker of a consumer.",
        "autoscale": "Run each consumer's workers, as many as its backlog calls for.",
        "scheduler": "Start scheduled jobs when they are due, and do the housekeeping.",
        "serve": "Serve the HTTP API, the admin API and the console.",
    },
}


class _LazyGroup(TyperGroup):
    """Holds a placeholder for each command until it is called, so that `--help` is quick."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._listed = {name: each for a in apps.available() for name, each in a.commands.items()}
        for panel, summaries in COMMANDS.items():
            for name, summary in summaries.items():
                self._listed[name] = apps.Command(panel, f"fanline.cli.commands.{name}", summary)
        panels = [*COMMANDS, *(each.panel for each in self._listed.values())]
        for name, each in sorted(self._listed.items(), key=lambda n: panels.index(n[1].panel)):
            self.add_command(TyperCommand(name, help=each.summary, rich_help_panel=each.panel))

    def load(self, name: str) -> None:
        listed, holder = self._listed[name], typer.Typer()
        module = importlib.import_module(listed.module)
        shown: dict[str, Any] = {"help": listed.summary, "rich_help_panel": listed.panel}
        if hasattr(module, "app"):
            holder.add_typer(module.app, name=name, no_args_is_help=True, **shown)
        else:
            holder.command(name, **shown)(getattr(module, name))
        self.add_command(typer.main.get_group(holder).commands[name])

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if args[0] in self._listed:
            self.load(args[0])
        return super().resolve_command(ctx, args)


app = typer.Typer(
    cls=_LazyGroup,
    help="Events from a PostgreSQL transaction to every consumer, with none lost.",
    no_args_is_help=True,
    # Rich's tracebacks can show local variables, and with them passwords.
    pretty_exceptions_enable=False,
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print("fanline", version("fanline"))
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def main(arguments: list[str] | None = None, name: str = "fanline") -> None:
    try:
        app(arguments, prog_name=name)
    except FanlineError as error:
        complain(str(error))
        sys.exit(2 if isinstance(error, UsageError) else 1)
