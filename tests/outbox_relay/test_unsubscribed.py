"""Events of a type that their target lacks, or that nobody subscribes to."""

import asyncio

from fanline import Consumer
from fanline.amqp.publisher import Publisher
from fanline.maintenance.control import retire
from fanline.maintenance.monitoring import read_status
from fanline.outbox_relay.batch import publish_batch
from fanline.outbox_relay.cursors import Cursors
from fanline.outbox_relay.repair import run_requested_repairs
from fanline.store import unsubscribed
from fanline.topology.declare import declare_app
from tests.support.waiting import eventually

CRON = """
    from fanline import Consumer

    shop = Consumer("shop")

    @shop.cron("0 0 1 1 *")
    async def tidy(run): ...
"""
SUBSCRIBED = (
    CRON
    + """
    @shop.transactional("order.paid")
    async def record(events, db): ...
"""
)
DONE = "SELECT array_agg(event_id ORDER BY event_id) FROM fanline.inbox WHERE consumer = 'shop'"
AGE = """
    WITH logged AS (UPDATE fanline.event_log SET published_at = published_at - %(by)s::interval)
    UPDATE fanline.unsubscribed
    SET first_at = first_at - %(by)s::interval, last_at = last_at - %(by)s::interval
"""


async def subscribe(pipeline, *names, event_type="order.paid"):
    consumers = [Consumer(name) for name in names]
    for consumer in consumers:

        @consumer.transactional(event_type)
        async def record(events, db): ...

    await declare_app(pipeline.settings, consumers)


async def resent(pipeline, db):
    """By consumer."""
    await run_requested_repairs(db)
    query = "SELECT target, array_agg(event_id ORDER BY event_id) FROM fanline.outbox GROUP BY 1"
    found = dict(await pipeline.rows(query))
    await pipeline.relay_once()
    return found


async def test_an_app_with_only_jobs_is_not_blocked_and_gets_the_events_later(pipeline):
    pipeline.write_app(CRON)
    await pipeline.declare()
    old = await pipeline.emit("order.paid", {})
    await pipeline.relay_once()
    await pipeline.rows(AGE, {"by": "2 hours"})
    early = await pipeline.emit("order.paid", {}, {}, vip=True)
    astray = await pipeline.emit("order.paid", {}, target="shop")
    await pipeline.relay_once()

    status = (await pipeline.cli("status", "--json")).json
    [counted] = status["unsubscribed"]
    assert (counted["event_type"], counted["events"], status["outbox"]["due"]) == (
        "order.paid",
        3,
        0,
    )
    assert "3 of order.paid" in (await pipeline.cli("status")).out
    error = await pipeline.value("SELECT error FROM fanline.dead_letters WHERE consumer = 'shop'")
    assert "shop does not subscribe to 'order.paid'" in error

    pipeline.write_app(SUBSCRIBED, "later.py")
    advice = (await pipeline.cli("topology", "declare")).err
    pipeline.start("relay")
    pipeline.start("consume", "shop")
    await pipeline.until(DONE, sorted(early))
    await pipeline.cli("dlq", "replay", "--all")
    await pipeline.cli(*advice.split("`")[1].split()[1:])
    await pipeline.until(DONE, sorted(old + early + astray))


async def test_only_the_first_to_subscribe_get_them_and_none_that_another_was_owed(pipeline, db):
    await subscribe(pipeline, "gone")
    await pipeline.emit("order.paid", {})
    await pipeline.relay_once()
    await retire(pipeline.settings, db, "gone", "order.paid", drop_backlog=True)
    await subscribe(pipeline, "running", event_type="order.shipped")
    await run_requested_repairs(db)
    ids = sorted(await pipeline.emit("order.paid", {}, {}))
    await pipeline.relay_once()

    await subscribe(pipeline, "running", "new")
    assert await resent(pipeline, db) == {"running": ids, "new": ids}
    await subscribe(pipeline, "late")
    assert await resent(pipeline, db) == {}
    assert (await read_status(pipeline.settings, db)).unsubscribed == []


async def test_a_pass_that_is_open_while_the_first_subscribes_loses_nothing(pipeline, db, pool):
    pipeline.write_app(CRON)
    await pipeline.declare()
    ids = await pipeline.emit("order.paid", {})
    async with Publisher(pipeline.settings) as publisher, pool.connection() as other:
        async with other.transaction():
            await other.execute("LOCK fanline.event_log IN SHARE MODE")
            moving = asyncio.create_task(publish_batch(pipeline.settings, db, publisher, Cursors()))
            waiting = (
                "SELECT count(*) FROM pg_stat_activity "
                "WHERE datname = current_database() AND wait_event_type = 'Lock'"
            )
            await eventually(lambda: pipeline.value(waiting))
            pipeline.write_app(SUBSCRIBED, "later.py")
            await pipeline.declare()
        await moving
    pipeline.start("relay")
    pipeline.start("consume", "shop")
    await pipeline.until(DONE, ids)


async def test_only_the_latest_types_are_kept(pipeline, db):
    await declare_app(pipeline.settings, [])
    await db.execute("INSERT INTO fanline.outbox (event_type) SELECT generate_series(1, 1100)")
    await pipeline.relay_once()
    await pipeline.emit("order.paid", {})
    await pipeline.relay_once()
    await unsubscribed.trim(db)
    assert await pipeline.value("SELECT count(*) FROM fanline.unsubscribed") == 1000
    assert (await unsubscribed.list_unsubscribed(db))[0].event_type == "order.paid"
