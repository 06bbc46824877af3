from functools import partial
from typing import Annotated

import typer

from fanline.amqp.connection import connected
from fanline.cli.output import AsJson, print_json, print_table
from fanline.cli.running import load_app, run_on_database, run_process
from fanline.errors import UsageError
from fanline.postgres.database import Connection
from fanline.processes.autoscaler import Autoscaler, Scaling
from fanline.processes.environment import load_settings
from fanline.processes.up import check_settings, supervise
from fanline.settings import Settings

DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Print what it would do now, and start nothing.")
]


def autoscale(dry_run: DryRun = False, as_json: AsJson = False) -> None:
    if as_json and not dry_run:
        raise UsageError("Only a dry run has a result to print. Add --dry-run, or drop --json.")
    check_settings()
    consumers = load_app(load_settings(), required=True)

    async def plan(settings: Settings, db: Connection) -> list[Scaling]:
        async with connected(settings) as broker:
            return await Autoscaler(settings, consumers).plan((db, broker))

    if not dry_run:
        run_process("autoscale", partial(supervise, consumers))
    elif as_json:
        print_json(run_on_database(plan))
    else:
        rows = [list(vars(scaling).values()) for scaling in run_on_database(plan)]
        print_table(["Consumer", "Depth", "Running", "Would run", "Cap", "Why"], rows)
