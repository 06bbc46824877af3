"""Pauses, resumes and resets a consumer. Its workers learn of it within a second."""

import asyncio
import time
from functools import partial

from fanline.amqp.connection import connected
from fanline.errors import ServerAway
from fanline.maintenance.monitoring.consumers import find_consumer
from fanline.maintenance.monitoring.depths import read_queues
from fanline.maintenance.monitoring.servers import ping_broker, while_answering
from fanline.postgres.database import Connection
from fanline.postgres.queries import clock, fetch
from fanline.settings import Settings
from fanline.store import consumers
from fanline.store.workers import LIVE, MAY_BE_AT_WORK
from fanline.text import one_line
from fanline.topology.layout import Layout

STOP_SECONDS = 10
_POLL_SECONDS = 0.1
_MAY_HOLD_EVENTS = f"""
    SELECT 1 FROM fanline.workers
    WHERE consumer = %s AND ({MAY_BE_AT_WORK}) AND (in_flight > 0 OR NOT {LIVE})
"""


async def pause(settings: Settings, db: Connection, name: str, *, by: str) -> bool:
    """Whether all its workers stopped in time. If so, none handles what is emitted from now on."""
    await find_consumer(db, name)
    await consumers.pause(db, name, one_line(by, 100))
    return await workers_stopped(settings, db, name)


def pause_message(name: str, *, stopped: bool) -> str:
    if stopped:
        return f"Paused {name}."
    return (
        f"{name} is set to pause, but a worker has not stopped: it is finishing a slow event, or "
        "it is frozen. It may still apply the events that it has."
    )


async def resume(db: Connection, name: str) -> bool:
    """Whether it was paused."""
    await find_consumer(db, name)
    return await consumers.resume(db, name)


async def reset_breaker(db: Connection, name: str) -> bool:
    """Closes its breakers, and tells whether one was open. A lasting outage opens it again."""
    await find_consumer(db, name)
    return await consumers.reset_breaker(db, name)


async def workers_informed(db: Connection, name: str) -> bool:
    """Waits until each worker that is not silent has read what was committed before this call."""
    changed_at, deadline = await clock(db), time.monotonic() + STOP_SECONDS
    while time.monotonic() < deadline:
        consumer = await find_consumer(db, name, retired=True)
        if all(worker.seen_at > changed_at for worker in consumer.workers):
            return True
        await asyncio.sleep(_POLL_SECONDS)
    return False


async def workers_stopped(settings: Settings, db: Connection, name: str) -> bool:
    deadline = time.monotonic() + STOP_SECONDS
    # The broker alone is not enough: a worker that is just starting may attach a moment later.
    informed = await workers_informed(db, name)

    async def detached() -> bool:
        async with connected(settings) as broker:
            while (await read_queues(db, broker, Layout(settings.prefix), name)).attached:
                if time.monotonic() > deadline:
                    return False
                await asyncio.sleep(_POLL_SECONDS)
        return True

    try:
        return await while_answering(detached(), partial(ping_broker, settings)) and informed
    except ServerAway:  # Then only the workers' own word counts, and a silent one gives none.
        return informed and not await fetch(db, _MAY_HOLD_EVENTS, [name])
