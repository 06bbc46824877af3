from typing import Annotated

import typer

from fanline.cli.output import AsJson, print_json, print_table
from fanline.errors import UsageError

app = typer.Typer()


@app.command()
def autoscale(
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print what it would do now, and start nothing.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Run each consumer's workers, as many as its backlog calls for."""
    from functools import partial

    from fanline.amqp.connection import connected
    from fanline.cli.running import run, run_process
    from fanline.processes.autoscaler import Autoscaler, Scaling
    from fanline.processes.environment import load_settings, migrated_database
    from fanline.processes.up import RefusedToStart, load_app, supervise
    from fanline.settings import Settings

    if as_json and not dry_run:
        raise UsageError("Only a dry run has a result to print. Add --dry-run, or drop --json.")
    tuning, consumers = load_app(Settings.load())
    if not dry_run:
        try:
            run_process("autoscale", partial(supervise, tuning=tuning, consumers=consumers))
        except RefusedToStart as refusal:
            raise typer.Exit(refusal.exit_code) from refusal
        return

    async def look() -> list[Scaling]:
        settings = load_settings()
        async with migrated_database(settings) as db, connected(settings) as broker:
            return await Autoscaler(settings, tuning, consumers).look(db, broker)

    scalings = run(look())
    if as_json:
        print_json(scalings)
    else:
        print_table(
            ["Consumer", "Depth", "Running", "Would run", "Cap", "Why"],
            [list(vars(scaling).values()) for scaling in scalings],
        )
