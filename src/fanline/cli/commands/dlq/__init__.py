from typing import Annotated

import typer

from fanline.cli.commands.dlq import change, look
from fanline.cli.output import AsJson, print_json, progress, say
from fanline.cli.running import run_on_database, run_process
from fanline.dead_letters.archiver import catch_up, run_archiver

app = typer.Typer()
app.add_typer(look.app)
app.add_typer(change.app)


@app.command()
def archive(
    once: Annotated[bool, typer.Option("--once", help="Empty the queue, then exit.")] = False,
    as_json: AsJson = False,
) -> None:
    """Move dead letters from the broker into PostgreSQL as they come. Any number may run."""
    if not once:
        return run_process("archiver", run_archiver)
    with progress("Archiving") as report:
        total = run_on_database(lambda settings, db: catch_up(settings, db, report, drain=True))
    if as_json:
        return print_json({"archived": total})
    return say(f"Messages archived: {total:,}.")
