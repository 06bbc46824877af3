"""The writer of `processes`: when each relay, archiver and scheduler last reported."""

from dataclasses import dataclass
from datetime import datetime
from os import getpid
from socket import gethostname

from fanline.postgres.database import Connection
from fanline.postgres.queries import fetch

ROLES = ("relay", "archiver", "scheduler")
BEAT_SECONDS = 5
MISSING_SECONDS = 20
"""A role is missing after this long a silence, which leaves room for a restart."""

# One statement and no session state, so it works through a pooler. It is not worth a flush to disk.
_BEAT = """
    INSERT INTO fanline.processes (role, host, pid, stopped) VALUES (%s, %s, %s, %s)
    ON CONFLICT (role, host, pid) DO UPDATE SET seen_at = now(), stopped = excluded.stopped
    RETURNING set_config('synchronous_commit', 'off', true)
"""
_FORGET = "DELETE FROM fanline.processes WHERE role = %s AND seen_at < now() - interval '1 minute'"
_SEEN = f"""
    SELECT role, count(*) FILTER (
               WHERE NOT stopped AND seen_at > now() - interval '{MISSING_SECONDS} seconds'),
           max(seen_at)
    FROM (SELECT role, seen_at, stopped FROM fanline.processes
          UNION ALL SELECT 'consume ' || consumer, seen_at, false FROM fanline.workers) known
    GROUP BY role
"""


@dataclass(frozen=True)
class Presence:
    running: int = 0
    seen_at: datetime | None = None
    """None if it has never run."""


def worker_role(consumer: str) -> str:
    return f"consume {consumer}"


async def beat(db: Connection, role: str, *, stopped: bool = False) -> None:
    await db.execute(_BEAT, [role, gethostname(), getpid(), stopped])


async def forget_earlier(db: Connection, role: str) -> None:
    """Call it after a beat, so that a role always keeps its latest row."""
    await db.execute(_FORGET, [role])


async def seen(db: Connection) -> dict[str, Presence]:
    """By role, with the workers'."""
    return {role: Presence(*row) for role, *row in await fetch(db, _SEEN)}
