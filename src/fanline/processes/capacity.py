"""How many workers this machine's cores and PostgreSQL's connections have room for."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from fanline import Consumer
from fanline.postgres.database import Connection
from fanline.postgres.queries import fetch
from fanline.worker.worker import pool_size

SERVICE_CONNECTIONS = 32
"""Kept free for serve, the relay, the archiver, the scheduler, the monitor and an operator."""
_BESIDE_THE_POOL = 2  # For the heartbeat, and for declaring.

# The tightest of three limits, less what others use of it. Any role may see these columns.
_LEFT_FOR_FANLINE = """
    WITH sessions AS (
        SELECT datname = current_database() AS same_database, usename = session_user AS same_role,
               datname = current_database()
                   AND application_name = current_setting('application_name') AS own
        FROM pg_stat_activity WHERE datname IS NOT NULL AND usename IS NOT NULL
    ), other AS (SELECT * FROM sessions WHERE NOT own)
    SELECT least(
        current_setting('max_connections')::integer
            - current_setting('superuser_reserved_connections')::integer
            - coalesce(current_setting('reserved_connections', true)::integer, 0)
            - (SELECT count(*) FROM other),
        (SELECT nullif(rolconnlimit, -1) FROM pg_roles WHERE rolname = session_user)
            - (SELECT count(*) FROM other WHERE same_role),
        (SELECT nullif(datconnlimit, -1) FROM pg_database WHERE datname = current_database())
            - (SELECT count(*) FROM other WHERE same_database)),
        (SELECT count(*) FROM sessions WHERE own)
"""


def connections_of(consumer: Consumer) -> int:
    """The most that one worker opens."""
    return pool_size(consumer) + _BESIDE_THE_POOL


async def connection_room(db: Connection) -> tuple[int, int]:
    """How many connections fanline can have in all, and how many of them it has now."""
    [(room, own)] = await fetch(db, _LEFT_FOR_FANLINE)
    return room, own


def usable_cores(root: Path = Path("/")) -> int:
    """Those that we may run on, or the CPU quota of our cgroup, rounded up, if that is less."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([cores or 1, *map(math.ceil, _quotas(root))])


def _quotas(root: Path) -> Iterator[float]:
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        group = Path(path.lstrip("/"))
        # A quota above binds too, and a container may see its own group as the top one.
        for level in (group, *group.parents):
            directory = root / "sys/fs/cgroup" / controllers / level
            with suppress(OSError, ValueError):  # No such level, or the quota is "max".
                numbers = " ".join((directory / file).read_text() for file in files)
                quota, period = map(int, numbers.split())
                if quota > 0:
                    yield quota / period
