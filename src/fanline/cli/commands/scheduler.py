from functools import partial

from fanline.cli.running import load_app, run_process
from fanline.jobs.scheduler import run_scheduler
from fanline.maintenance.housekeeping import with_housekeeping
from fanline.processes.environment import load_settings


def scheduler() -> None:
    settings = load_settings()
    consumers = with_housekeeping(settings, load_app(settings))
    run_process("scheduler", partial(run_scheduler, consumers=consumers))
