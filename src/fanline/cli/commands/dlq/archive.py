from typing import Annotated

import typer

from fanline.cli.output import AsJson, print_json, progress, say

app = typer.Typer()


@app.command()
def archive(
    once: Annotated[bool, typer.Option("--once", help="Empty the queue, then exit.")] = False,
    as_json: AsJson = False,
) -> None:
    """Move dead letters from the broker into PostgreSQL as they come. Any number may run."""
    from fanline.cli.running import run, run_process
    from fanline.dead_letters import drain, run_archiver
    from fanline.processes.environment import load_settings, migrated_database

    async def empty_the_queue() -> int:
        settings = load_settings()
        async with migrated_database(settings) as db:
            with progress("Archiving") as report:
                return await drain(settings, db, report)

    if not once:
        run_process("archiver", run_archiver)
    elif as_json:
        print_json({"archived": run(empty_the_queue())})
    else:
        say(f"Messages archived: {run(empty_the_queue()):,}.")
