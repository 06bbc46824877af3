"""Drives jobs without processes: a clock to set, the planner, and the handlers called directly."""

from contextlib import AsyncExitStack
from datetime import UTC, datetime

from psycopg import sql

from fanline import Event
from fanline.jobs.graph import job_graph
from fanline.jobs.scheduler import plan_due, register_app
from fanline.store.consumers import register
from tests.support.waiting import eventually

_CLOCK = sql.SQL("""
    CREATE OR REPLACE FUNCTION fanline.job_clock(OUT now timestamptz, OUT speed float8)
    LANGUAGE sql AS $$ SELECT {}, {}::float8 $$
""")
_TAKE = """
    DELETE FROM fanline.outbox WHERE id = (
        SELECT min(id) FROM fanline.outbox WHERE event_type LIKE 'fanline.job.' || %s)
    RETURNING event_id, event_type, target
"""


def at(clock_time):
    return datetime.fromisoformat(f"2030-01-01T{clock_time}Z")


async def set_clock(db, now, *, speed=1):
    """It stands still. `speed` only shortens a scheduler's pauses."""
    await db.execute(_CLOCK.format(at(now), speed))


class Jobs(AsyncExitStack):
    def __init__(self, db, pool):
        super().__init__()
        self.db, self.pool = db, pool

    async def load(self, *consumers, now="00:00"):
        self.consumers = {consumer.name: consumer for consumer in consumers}
        await self.set_clock(now)
        await register(self.db, consumers, revive=True)
        self.graph = await register_app(self.db, job_graph(consumers))
        for consumer in consumers:
            for lifespan in (*consumer.own_lifespans, *consumer.lifespans):
                await self.enter_async_context(lifespan(self.pool))

    async def set_clock(self, now):
        await set_clock(self.db, now)

    async def until_blocked(self, sessions):
        """Until that many wait for a lock that `db` holds."""
        query = (
            "SELECT count(*) FROM pg_locks "
            "WHERE NOT granted AND pg_backend_pid() = ANY(pg_blocking_pids(pid))"
        )

        async def blocked():
            return await (await self.db.execute(query)).fetchone()

        await eventually(blocked, (sessions,))

    async def plan(self, now):
        await self.set_clock(now)
        return await plan_due(self.db, self.graph)

    async def take(self, job="%"):
        """The oldest event in the outbox: its id, type and target."""
        return await (await self.db.execute(_TAKE, [job])).fetchone()

    async def handle(self, event_id, event_type, target):
        handler = self.consumers[target].handlers[event_type]
        event = Event(event_id, event_type, datetime.now(UTC), {})
        if not handler.transactional:
            await handler.run(event)
            return
        transaction = handler.new_transaction(self.pool)
        try:
            await handler.before([event])
            await transaction.begin("SELECT WHERE false", {})
            await handler.run([event], transaction)
            await transaction.commit("SELECT true")
        finally:
            await transaction.close(in_use=False)

    async def work(self, job="%"):
        """Handles events until there are none, and returns how many there were."""
        handled = 0
        while taken := await self.take(job):
            await self.handle(*taken)
            handled += 1
        return handled

    async def bury(self, event_id, event_type, target):
        """As the relay does with a row that it cannot send."""
        await self.db.execute(
            "WITH added AS (INSERT INTO fanline.outbox (event_id, event_type, target) "
            "VALUES (%s, %s, %s) RETURNING outbox) "
            "SELECT fanline.set_aside(outbox, 'It broke.') FROM added",
            [event_id, event_type, target],
        )
        await self.db.execute("DELETE FROM fanline.outbox WHERE event_id = %s", [event_id])

    async def statuses(self, job):
        query = "SELECT tick, status FROM fanline.job_runs WHERE job = %s ORDER BY tick"
        rows = await (await self.db.execute(query, [job])).fetchall()
        return {f"{tick.astimezone(UTC):%H:%M}": status for tick, status in rows}
