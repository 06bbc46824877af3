"""The entry point: gathers the commands, and turns expected failures into one line."""

import importlib
import pkgutil
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from fanline.cli import commands
from fanline.cli.output import complain
from fanline.errors import FanlineError, UsageError
from fanline.producers import commands as post_commands

# In the order in which a newcomer meets them.
HELP_PANELS = {
    "Start here": ("demo", "up", "status", "doctor"),
    "Set up": ("embedded", "migrate", "topology"),
    "Look and mend": ("dlq", "trace", "audit", "consumers", "rewind", "jobs"),
    "Run one process": ("relay", "consume", "autoscale", "scheduler", "serve"),
    "The post service": ("import", "timelines"),
}


class _InPanels(TyperGroup):
    """A command that HELP_PANELS leaves out is listed before them."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        for panel, names in HELP_PANELS.items():
            for name in names:
                command: Any = self.commands.pop(name)
                command.rich_help_panel = panel
                self.add_command(command, name)


app = typer.Typer(
    cls=_InPanels,
    epilog="`fanline demo` shows it all in a minute, and needs no servers of yours.",
    help="Events from a PostgreSQL transaction to every consumer, with none lost.",
    no_args_is_help=True,
    # Rich's tracebacks can show local variables, and with them passwords.
    pretty_exceptions_enable=False,
)
for package in (commands, post_commands):
    for module in pkgutil.iter_modules(package.__path__):
        app.add_typer(importlib.import_module(f"{package.__name__}.{module.name}").app)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print("fanline", version("fanline"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    try:
        app(prog_name="fanline")
    except FanlineError as error:
        complain(str(error))
        sys.exit(2 if isinstance(error, UsageError) else 1)
