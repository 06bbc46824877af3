"""The entry point: gathers the commands, and turns expected failures into one line."""

import importlib
import pkgutil
import sys
from typing import Annotated

import typer

from fanline.errors import FanlineError, UsageError
from operations.cli import commands
from operations.cli.output import complain

app = typer.Typer(
    help="Events from a PostgreSQL transaction to every consumer, with none lost.",
    no_args_is_help=True,
    # Rich's tracebacks can show local variables, and with them passwords.
    pretty_exceptions_enable=False,
)
for module in pkgutil.iter_modules(commands.__path__):
    app.add_typer(importlib.import_module(f"{commands.__name__}.{module.name}").app)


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
