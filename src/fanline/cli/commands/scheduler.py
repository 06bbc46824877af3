from functools import partial

import typer

from fanline.cli.running import load_app, run_process
from fanline.jobs.scheduler import run_scheduler
from fanline.maintenance.housekeeping import with_housekeeping
from fanline.processes.environment import load_settings

app = typer.Typer()


@app.command()
def scheduler() -> None:
    """Start scheduled jobs when they are due, and do the housekeeping. Any number may run."""
    settings = load_settings()
    consumers = with_housekeeping(settings, load_app(settings))
    run_process("scheduler", partial(run_scheduler, consumers=consumers))
