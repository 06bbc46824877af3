"""An ordered consumer with both kinds of handler. Each writes down when it ran."""

import asyncio
import os

from fanline import Consumer, Permanent, RetryAfter

orders = Consumer("orders", ordered=True)
MENDED_FILE = "mended"
UNTIL_MENDED = "It fails until the storm is over."
_NOTE = "INSERT INTO steps (key, n, is_external) VALUES (%s, %s, %s)"
pools = []


def misbehave(event):
    match event.data["kind"]:
        case "doomed" if not os.path.exists(MENDED_FILE):  # noqa: PTH110
            raise Permanent(UNTIL_MENDED)
        case "flaky" if event.attempt == 1:
            raise ValueError("fails once")
        case "patient" if event.event_id not in waited:
            waited.add(event.event_id)
            raise RetryAfter(3)


waited = set()


@orders.lifespan
async def keep_pool(pool):
    pools.append(pool)
    yield


@orders.transactional("step.booked", batch_size=100)
async def book(events, db):
    for event in events:
        misbehave(event)
    await db.cursor().executemany(_NOTE, [(e.key, e.data["n"], False) for e in events])


@orders.external("step.sent", max_running=20, per=lambda event: event.data["n"] % 2)
async def send(event):
    misbehave(event)
    await asyncio.sleep(0.005)
    async with pools[0].connection() as db:
        await db.execute(_NOTE, [event.key, event.data["n"], True])
