"""A run learns that it is dead from its dead letter, which somebody has to archive."""

import structlog

from fanline.dead_letters import catch_up
from fanline.errors import FanlineError
from fanline.postgres.database import Connection
from fanline.settings import Settings

log = structlog.get_logger()

_MAY_BE_DEAD = """
    SELECT FROM fanline.job_runs
    WHERE status IN ('running', 'retrying')
       OR status = 'queued' AND changed_at < now() - interval '10 seconds'
    LIMIT 1
"""


async def learn_of_deaths(settings: Settings, db: Connection) -> None:
    """Archives, if a run may have died. Without the broker, the runs stay as last known."""
    if (await db.execute(_MAY_BE_DEAD)).rowcount:
        try:
            await catch_up(settings, db)
        except FanlineError as error:
            log.warning("Cannot tell whether a run has died", error=str(error))
