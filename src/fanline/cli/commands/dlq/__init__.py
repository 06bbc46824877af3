from functools import partial
from typing import Annotated

import typer

from fanline.cli.commands.dlq import change, look
from fanline.cli.output import AsJson, print_json, progress, say
from fanline.cli.running import run_on_database, run_process
from fanline.dead_letters.archiver import archive_queue, catch_up, run_archiver, run_queue_archiver

app = typer.Typer()
app.add_typer(look.app)
app.add_typer(change.app)


@app.command()
def archive(
    once: Annotated[bool, typer.Option("--once", help="Empty the queue, then exit.")] = False,
    queue: Annotated[
        str | None, typer.Option(help="Another program's dead-letter queue, in place of fanline's.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Move dead letters from the broker into PostgreSQL as they come. Any number may run."""
    if not once and queue is not None:
        return run_process("queue-archiver", partial(run_queue_archiver, queue=queue))
    if not once:
        return run_process("archiver", run_archiver)
    with progress("Archiving") as report:
        if queue is None:
            total = run_on_database(partial(catch_up, progress=report, drain=True))
        else:
            total = run_on_database(partial(archive_queue, queue=queue, progress=report))
    if as_json:
        return print_json({"archived": total})
    return say(f"Messages archived: {total:,}.")
