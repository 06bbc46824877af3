import typer

app = typer.Typer()


@app.command()
def scheduler() -> None:
    """Start scheduled jobs when they are due, and do the housekeeping. Any number may run."""
    from fanline.app import load_consumers
    from fanline.cli.running import run_process
    from fanline.jobs.scheduling.scheduler import run_scheduler
    from fanline.maintenance.housekeeping import with_housekeeping
    from fanline.processes.environment import load_settings

    settings = load_settings()
    # Before the event loop starts: a user's module may run one of its own as it loads.
    consumers = with_housekeeping(settings, load_consumers(settings.app))
    run_process("scheduler", lambda settings, stop: run_scheduler(settings, consumers, stop))
