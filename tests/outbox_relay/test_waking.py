"""With a poll of ten minutes, only a writer can have woken the relay."""

import asyncio

import psycopg
import pytest

from fanline import emit_async
from fanline.lifecycle import in_background
from tests.support.waiting import eventually

LOGGED = "SELECT count(*) FROM fanline.event_log"
SLEEPER = """
    SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND mode = 'ExclusiveLock'
    AND objid::int = hashtext('asleep')
    AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
"""
INSERT = "INSERT INTO fanline.outbox (event_type) VALUES ('order.paid')"


@pytest.fixture
async def relay(shop, pipeline):
    await shop.declare()
    process = pipeline.start("relay", FANLINE_RELAY_POLL="10m")
    await eventually(lambda: pipeline.value(SLEEPER))
    return process


async def heard(db):
    """The notifications up to a last one of its own."""
    await db.execute("NOTIFY fanline_outbox, 'last'")
    payloads = []
    while "last" not in payloads:
        payloads += [each.payload async for each in db.notifies(timeout=30, stop_after=1)]
    return len(payloads) - 1


async def test_any_writer_wakes_it_whatever_became_of_other_transactions(relay, pipeline, db, pool):
    async with pool.connection() as slow, slow.transaction():
        await emit_async(slow, "order.paid", {})
        await db.execute(INSERT)
        await pipeline.until(LOGGED, 1)
        async with db.transaction():
            async with db.transaction(force_rollback=True):
                await emit_async(db, "order.paid", {})
            await emit_async(db, "order.paid", {}, delay="1h")
            await emit_async(db, "order.paid", {})
        await pipeline.until(LOGGED, 2)
        async with db.cursor().copy("COPY fanline.outbox (event_type) FROM STDIN") as copy:
            await copy.write_row(["order.paid"])
        await pipeline.until(LOGGED, 3)
    await pipeline.until(LOGGED, 4)


async def test_nobody_notifies_without_a_sleeping_relay_and_it_waits_for_them(shop, pipeline, db):
    await shop.declare()
    await db.execute("LISTEN fanline_outbox")
    await db.execute(INSERT)
    assert await heard(db) == 0
    async with db.transaction():
        await db.execute(INSERT)
        pipeline.start("relay", FANLINE_RELAY_POLL="10m")
        await pipeline.until(LOGGED, 1)
        assert await pipeline.value(SLEEPER) is None
    await pipeline.until(LOGGED, 2)
    await eventually(lambda: pipeline.value(SLEEPER))
    await db.execute(INSERT)
    assert await heard(db) == 1


async def test_it_stays_awake_under_load_and_then_sleeps_again(relay, pipeline, db):
    async def write():
        async with await psycopg.AsyncConnection.connect(
            pipeline.settings.database_url, autocommit=True
        ) as own:
            await own.execute("SET synchronous_commit = off")
            while True:
                await own.execute(INSERT)
                await asyncio.sleep(0)

    async with in_background(write()):
        await eventually(lambda: pipeline.value(SLEEPER), None)
    await eventually(lambda: pipeline.value(SLEEPER))
    await db.execute(INSERT)
    await pipeline.until("SELECT count(*) FROM fanline.outbox", 0)


async def test_it_listens_again_and_another_relay_takes_its_place(relay, pipeline, db):
    await db.execute("SELECT pg_terminate_backend(%s, 10000)", [await pipeline.value(SLEEPER)])
    await db.execute(INSERT)
    await pipeline.until(LOGGED, 1)
    await eventually(lambda: pipeline.value(SLEEPER))

    await pipeline.start("relay", FANLINE_RELAY_POLL="10m").logged("Relaying")
    await relay.terminate()
    await db.execute(INSERT)
    await pipeline.until(LOGGED, 2)


@pytest.mark.slow
async def test_a_two_phase_commit_may_emit(shop, pipeline, faults):
    async def allow(transactions):
        await pipeline.rows(f"ALTER SYSTEM SET max_prepared_transactions = {transactions}")
        await asyncio.to_thread(faults.stop, "postgres")
        await asyncio.to_thread(faults.start)

    await shop.declare()
    await allow(2)
    try:
        pipeline.start("relay")
        await eventually(lambda: pipeline.value(SLEEPER))
        with psycopg.connect(pipeline.settings.database_url) as conn:
            conn.tpc_begin("order")
            conn.execute(INSERT)
            conn.tpc_prepare()
            conn.tpc_commit()
        await pipeline.until(LOGGED, 1)
    finally:
        await allow(0)
