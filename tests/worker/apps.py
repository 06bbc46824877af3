"""A consumer whose events say how they are to be handled, for either kind of handler."""

import json
import re
from collections import namedtuple

from tests.support.waiting import eventually

_SOURCE = """
import asyncio, ctypes, json, os, sys, time
from pathlib import Path
from fanline import Consumer, Permanent, Retry, RetryAfter, Unavailable, emit_async

shop = Consumer("shop")


async def obey(event, db=None):
    if event.data.get("down_while") and Path(event.data["down_while"]).exists():
        raise Unavailable("down", destination=event.data.get("destination"))
    if event.data.get("once"):
        if Path(event.event_id).exists():
            return
        Path(event.event_id).touch()
    if event.attempt <= event.data.get("times", 1000):
        code = "async def act():\\n " + event.data.get("do", "pass")
        exec(code, scope := dict(globals(), event=event, db=db))
        await scope["act"]()


def note(events):
    with open("calls.jsonl", "a") as file:
        calls = [[e.event_id, e.attempt, e.vip, time.time()] for e in events]
        file.write(json.dumps(calls) + "\\n")


@shop.transactional("order.paid", OPTIONS)
async def record(events, db):
    note(events)
    ids = [event.event_id for event in events]
    await db.execute("INSERT INTO effects SELECT unnest(%s::text[])", [ids])
    for event in events:
        await obey(event, db)


@shop.external("order.shipped", OPTIONS)
async def mail(event):
    note([event])
    await obey(event)
    async with POOL.connection() as db:
        await db.execute("INSERT INTO effects VALUES (%s)", [event.event_id])


@shop.lifespan
async def connections(pool):
    global POOL
    POOL = pool
    yield
"""

Call = namedtuple("Call", "event_id attempt vip at")
BOTH_KINDS = ["order.paid", "order.shipped"]


class Shop:
    def __init__(self, pipeline):
        self.pipeline = pipeline

    async def declare(self, options="", only=None):
        source = _SOURCE.replace("OPTIONS", options)
        for unwanted in set(BOTH_KINDS) - {only} if only else ():
            source = re.sub(f'@shop.*"{unwanted}".*', "", source)
        self.pipeline.write_app(source)
        await self.pipeline.rows("CREATE TABLE IF NOT EXISTS effects (event_id text)")
        await self.pipeline.declare()

    async def open(self, options=""):
        """Returns the worker."""
        await self.declare(options)
        self.pipeline.start("relay")
        return self.pipeline.start("consume", "shop")

    async def queue_up(self, event_type, *data, **options):
        """Has the events in the queue before a worker starts, so that they share a batch."""
        ids = await self.pipeline.emit(event_type, *data, **options)
        await self.pipeline.relay_once()
        return ids

    async def effects(self):
        return sorted(row[0] for row in await self.pipeline.rows("SELECT * FROM effects"))

    async def has_effects(self, ids):
        await eventually(self.effects, sorted(ids))

    def batches(self):
        file = self.pipeline.directory / "calls.jsonl"
        lines = file.read_text().split("\n")[:-1] if file.exists() else []
        return [[Call(*call) for call in json.loads(line)] for line in lines]

    def calls(self, event_id):
        return [call for batch in self.batches() for call in batch if call.event_id == event_id]

    async def dead_letters(self, count):
        """Takes them off the broker's queue, once there are that many."""
        await eventually(lambda: self.pipeline.depth("posts.dlq"), count)
        async with self.pipeline.channel() as channel:
            queue = await channel.get_queue("posts.dlq")
            return [await queue.get(no_ack=True) for _ in range(count)]

    async def breaker(self):
        return await self.pipeline.value(
            "SELECT CASE WHEN breaker_open_until IS NULL THEN 'closed' ELSE 'open' END "
            "FROM fanline.consumers"
        )
