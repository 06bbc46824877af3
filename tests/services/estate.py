"""One service of several, with handlers that write down what they get."""

import textwrap

from tests.support.waiting import eventually

_HEAD = """
import json
from fanline import Consumer, Exchange, Permanent, SomeFailed, emit_async

app = Consumer("app", ordered=True)


async def note(events, db):
    rows = [
        (e.source, e.event_type, e.event_id, e.key, e.vip, e.occurred_at, json.dumps(e.headers),
         json.dumps(e.data))
        for e in events
    ]
    await db.cursor().executemany(
        "INSERT INTO seen VALUES (%s, %s, %s, %s, %s, %s, %s, %s)", rows)


app.transactional("own.event")(note)
"""
_TABLE = """
    CREATE TABLE seen (source text, type text, id text, key text, vip boolean, at timestamptz,
                       headers jsonb, data json, n serial)
"""
TAKES_ORDERS = 'app.transactional("order.paid", "order.shipped", source="shop")(note)'


class Service:
    def __init__(self, pipeline):
        self.pipeline = pipeline
        self.emit, self.cli, self.rows = pipeline.emit, pipeline.cli, pipeline.rows
        self.relay = None
        self._versions = 0

    async def set_up(self, handlers):
        await self.rows(_TABLE)
        self.write(handlers)
        return self

    def write(self, handlers):
        self._versions += 1
        name = f"{self.pipeline.directory.name}_{self._versions}.py"
        self.pipeline.write_app(_HEAD + textwrap.dedent(handlers), name)

    async def start(self, *consumers):
        await self.pipeline.declare()
        self.start_relay()
        for name in consumers:
            self.pipeline.start("consume", name)

    def start_relay(self, **environment):
        self.relay = self.pipeline.start("relay", **environment)

    async def until_subscribed(self):
        query = "SELECT bool_or(flowing AND fill_from IS NULL) FROM fanline.subscriber_types"
        await self.pipeline.until(query, True)

    async def until_confirmed(self):
        """Until every subscriber's receipt covers all that was emitted."""
        await self.pipeline.until("SELECT count(*) FROM fanline.outbox", 0)
        await self.pipeline.until("SELECT count(*) FROM fanline.unsent", 0)
        await self.pipeline.until("SELECT sum(events_out) FROM fanline.subscribers", 0)

    async def seen(self, count, columns="id"):
        async def enough():
            return await self.pipeline.value("SELECT count(*) FROM seen") >= count

        await eventually(enough, timeout=60)
        rows = await self.rows(f"SELECT {columns} FROM seen ORDER BY n")
        return [row[0] if len(row) == 1 else row for row in rows]

    async def stored(self):
        """How many events came in, copies included."""
        return await self.pipeline.value("SELECT sum(events) FROM fanline.sources")

    async def services(self):
        return (await self.cli("services", "list", "--json")).json
