"""A consumer that refuses the currency XXX, and `fanline serve` beside it."""

import re

from fanline import dead_letters
from fanline.postgres import database
from fanline.retry_state import DEATH_HEADER, Death, as_header
from tests.support.waiting import eventually

_SOURCE = """
    from fanline import Consumer, Permanent

    billing = Consumer("billing", ordered=True)

    @billing.transactional("order.paid")
    async def record(events, db):
        for event in events:
            if event.data.get("currency") == "XXX" and not await is_mended(db):
                raise Permanent(event.data.get("why", "There is no currency XXX."))
            await db.execute("INSERT INTO ledger VALUES (%s)", [event.data["order"]])

    async def is_mended(db):
        return (await db.execute("SELECT FROM mended")).rowcount

    @billing.cron("0 3 1 1 *")
    async def close_books(run, db):
        await db.execute("INSERT INTO ledger VALUES (-1)")
"""
OPEN = "SELECT count(*) FROM fanline.dead_letters WHERE state = 'open'"


class Billing:
    def __init__(self, pipeline):
        self.pipeline = pipeline

    async def declare(self):
        self.pipeline.write_app(_SOURCE)
        await self.pipeline.rows("CREATE TABLE ledger (id numeric); CREATE TABLE mended ()")
        await self.pipeline.declare()
        return self

    def work(self):
        self.pipeline.start("relay")
        self.pipeline.start("consume", "billing")

    async def serve(self, **environment):
        self.server = self.pipeline.start("serve", "--port", "0", **environment)
        await self.server.logged("Serving")
        return re.search(r"http://127\.0\.0\.1:\d+", self.server.log)[0]

    async def pay(self, orders, **data):
        return await self.pipeline.emit("order.paid", *({"order": n, **data} for n in orders))

    async def dead_letter(self, orders):
        """Dead letters without a worker: the archiver takes whatever lands in its queue."""
        death = as_header(Death.of("billing", "permanent", ValueError("no currency XXX")))
        bodies = [
            {
                "event_id": f"e{n}",
                "event_type": "order.paid",
                "data": {"order": n, "currency": "XXX"},
            }
            for n in orders
        ]
        await self.pipeline.publish(
            *bodies, exchange="", key="posts.dlq", headers={DEATH_HEADER: death}
        )

    async def until_open(self, letters):
        async def archived():
            async with database.connection(self.pipeline.settings) as db:
                await dead_letters.catch_up(self.pipeline.settings, db)
            return await self.pipeline.value(OPEN)

        await eventually(archived, letters)

    async def mend(self):
        await self.pipeline.rows("INSERT INTO mended DEFAULT VALUES")

    async def ledger(self):
        return [int(n) for (n,) in await self.pipeline.rows("SELECT id FROM ledger ORDER BY 1")]

    async def until_the_replayed_are_done(self):
        """Each replayed letter of `dead_letter` is in the ledger once, and no other is."""
        replayed = "SELECT event_id FROM fanline.dead_letters WHERE state <> 'open'"
        orders = [int(event_id[1:]) for (event_id,) in await self.pipeline.rows(replayed)]
        await eventually(self.ledger, sorted(orders))

    async def until_no_replay_runs(self):
        """A replay listens to the dead-letter queue for as long as it lasts."""

        async def listeners():
            return (await self.pipeline.queue("posts.dlq")).consumer_count

        await eventually(listeners, 0)
