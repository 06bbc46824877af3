"""Housekeeping's jobs. Each is transactional, and commits after every bounded step."""

from collections.abc import Mapping

from consumers.timeline.trim import trim_step
from fanline import Consumer, JobRun
from fanline.database import Connection
from fanline.errors import UsageError
from fanline.settings import Settings

HOUSEKEEPING = "housekeeping"


def with_housekeeping(settings: Settings, app: Mapping[str, Consumer]) -> dict[str, Consumer]:
    """The app's consumers and the built-in one, with the jobs that this app has a use for."""
    if HOUSEKEEPING in app:
        raise UsageError(f"The consumer name {HOUSEKEEPING} is fanline's own. Rename yours.")
    housekeeping = Consumer(HOUSEKEEPING)
    housekeeping.cron("43 3 * * *", name="housekeeping.trim")(trim_timelines)
    return {**app, HOUSEKEEPING: housekeeping}


async def trim_timelines(run: JobRun, db: Connection) -> None:
    step = await trim_step(db, run.checkpoint)
    if step.resume_after is not None:
        run.continue_with(step.resume_after)
