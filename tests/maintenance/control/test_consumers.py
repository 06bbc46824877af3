import asyncio

import pytest

from fanline.amqp.connection import connected
from fanline.maintenance import control
from fanline.maintenance.control import retirement
from fanline.maintenance.monitoring import UnknownConsumer, find_consumer, list_consumers
from fanline.topology.declare import declare, missing
from fanline.topology.layout import Layout
from tests.support.waiting import eventually


async def test_a_paused_consumer_handles_nothing_until_it_is_resumed(shop, pipeline, db):
    await shop.declare()
    pipeline.start("consume", "shop")
    ids = await shop.queue_up("order.paid", {})
    await shop.has_effects(ids)

    assert await control.pause(pipeline.settings, db, "shop", by="ada")
    ids += await shop.queue_up("order.paid", {}, {})
    queue = await pipeline.queue("shop.worker")
    assert (queue.message_count, queue.consumer_count) == (2, 0)
    [listed] = (await pipeline.cli("consumers", "list", "--json")).json
    assert (listed["state"], listed["paused_by"], len(listed["workers"])) == ("paused", "ada", 1)

    assert await control.resume(db, "shop")
    await shop.has_effects(ids)
    assert not await control.resume(db, "shop")


async def test_a_reset_closes_the_breaker_and_the_worker_goes_on(shop, pipeline, db):
    await shop.declare()
    (outage := pipeline.directory / "outage").touch()
    ids = await shop.queue_up("order.shipped", *[{"down_while": str(outage)}] * 5)
    worker = pipeline.start("consume", "shop")
    await eventually(shop.breaker, "open")
    assert await control.reset_breaker(db, "shop")
    await worker.logged("The breaker is closed")
    assert (await find_consumer(db, "shop")).breaker == "closed"
    outage.unlink()
    await shop.has_effects(ids)


async def test_a_backlog_is_dropped_only_once_that_is_confirmed(shop, pipeline, db, monkeypatch):
    monkeypatch.setattr(retirement, "_RECHECK_SECONDS", 0)
    await shop.declare()
    await shop.queue_up("order.paid", {}, {})
    asked = await pipeline.cli("consumers", "retire", "shop", code=2)
    assert "backlog of 2" in asked.err
    with pytest.raises(control.HasBacklog):
        await control.retire(pipeline.settings, db, "shop", "order.paid")

    assert await control.retire(pipeline.settings, db, "shop", "order.shipped") == 0
    assert (await find_consumer(db, "shop")).event_types == ["order.paid"]
    assert await pipeline.depth("shop.worker") == 2

    await db.execute("""
        INSERT INTO fanline.held (gate, rank, vip, consumer, event_type, event_id, headers, body)
        VALUES (0, 0, false, 'shop', 'order.paid', 'foreign', '{}', '');
        INSERT INTO fanline.expected VALUES ('shop', 'retrying', false, now())
    """)
    assert await control.retire(pipeline.settings, db, "shop", drop_backlog=True) == 3
    assert not await pipeline.rows(
        "SELECT 1 FROM fanline.held UNION SELECT 1 FROM fanline.expected"
    )


async def test_retiring_outlasts_a_relay_that_declares_it_once_more(shop, pipeline, db, pool):
    await shop.declare()
    worker = pipeline.start("consume", "shop")
    await worker.logged("Consuming")
    layout = Layout()
    part = layout.of("shop", [100, 200])
    everything = len(part.queues) + len(part.exchanges)

    async with connected(pipeline.settings) as broker, pool.connection() as relays_db:

        async def gone():
            return len(await missing(broker, part))

        retiring = asyncio.create_task(control.retire(pipeline.settings, db, "shop"))
        await eventually(gone, everything)
        async with relays_db.transaction(force_rollback=True):  # As the relay saw it earlier.
            await relays_db.execute("UPDATE fanline.consumers SET retired_at = NULL")
            await declare(relays_db, broker, layout)
        await retiring
        await declare(relays_db, broker, layout)
        assert await gone() == everything

    assert await worker.exit_code() == 1 and "is retired" in worker.log
    assert await list_consumers(db) == []
    assert await pipeline.value("SELECT count(*) FROM fanline.subscriptions") == 0


async def test_an_unknown_name_is_answered_with_the_known_ones(shop, db):
    await shop.declare()
    for name in ("shoq", "\udcff\0"):
        with pytest.raises(UnknownConsumer, match="There are: shop"):
            await control.resume(db, name)
