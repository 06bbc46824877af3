import asyncio
import os
import signal
from datetime import UTC, datetime, timedelta

import aio_pika

from fanline.lifecycle import in_background
from fanline.maintenance.accounting import Account, audit, audit_and_repair
from fanline.store import replacements
from fanline.store.event_log import linear_snapshot
from fanline.topology.layout import Layout
from tests.support.waiting import eventually


async def account(pipeline, **options):
    [only] = await audit(pipeline.settings, **options)
    return only


async def lose(shop, count):
    ids = await shop.queue_up("order.paid", *[{}] * count)
    async with shop.pipeline.channel() as channel:
        await (await channel.get_queue("shop.worker")).purge()
    return ids


async def traffic(shop, seconds_apart=0.03):
    while True:
        await shop.pipeline.emit("order.paid", {})
        await asyncio.sleep(seconds_apart)


async def test_purged_events_are_reported_and_repaired(shop, pipeline):
    await shop.declare()
    lost = await lose(shop, 5)
    waiting = await shop.queue_up("order.paid", {}, {})
    waiting += await pipeline.emit("order.paid", {})

    found = await pipeline.cli("audit", "--json", code=1)
    counts = {"done": 0, "waiting": 3, "dead": 0, "discarded": 0, "unaccounted": 5}
    counts["checked"] = True
    assert found.json == [{"consumer": "shop", **counts, "unaccounted_ids": lost}]
    assert "audit --repair" in found.err

    assert " ".join(lost) in (await pipeline.cli("audit", "--repair")).out
    assert await pipeline.value("SELECT count(*) FROM fanline.outbox WHERE target = 'shop'") == 5
    await pipeline.relay_once()
    pipeline.start("consume", "shop")
    await shop.has_effects(lost + waiting)
    assert await account(pipeline) == Account("shop", 8, 0, 0, 0, 0)


async def test_events_in_any_queue_or_hand_are_not_lost(shop, pipeline):
    pipeline.configure(retry_delays=("1m",))
    await shop.declare()
    await shop.queue_up("order.paid", {"do": "raise Permanent"}, {"do": "raise ValueError"}, {})
    await shop.queue_up("order.shipped", {"do": "await asyncio.sleep(50)"})
    await pipeline.emit("order.paid", {}, delay="1h")
    worker = pipeline.start("consume", "shop")
    await eventually(lambda: pipeline.depth("posts.dlq"), 1)
    await eventually(shop.effects)
    assert await account(pipeline) == Account("shop", 1, 3, 1, 0, 0)

    os.kill(worker.pid, signal.SIGSTOP)
    await shop.queue_up("order.paid", *[{}] * 5)
    await eventually(lambda: pipeline.depth("shop.worker"), 0)
    await pipeline.rows("UPDATE fanline.workers SET seen_at = seen_at - interval '5 seconds'")
    assert await account(pipeline) == Account("shop", 1, 8, 1, 0, 0, checked=False)

    worker.kill()
    await eventually(lambda: account(pipeline), Account("shop", 1, 8, 1, 0, 0))


async def test_events_that_a_replacement_has_set_aside_are_waiting(shop, pipeline, db):
    await shop.declare()
    await lose(shop, 3)
    holding = Layout("").holding("shop.worker")
    async with pipeline.channel() as channel:
        await channel.declare_queue(holding.name, durable=True, arguments=dict(holding.arguments))
        for _ in range(3):
            await channel.default_exchange.publish(aio_pika.Message(b"{}"), holding.name)
    await replacements.begin(db, "queue", "shop.worker")
    assert await account(pipeline) == Account("shop", 0, 3, 0, 0, 0, checked=False)


async def test_neither_traffic_nor_a_parked_event_hides_a_loss_or_feigns_one(shop, pipeline):
    await shop.declare()
    await lose(shop, 3)
    after_the_loss = datetime.now(UTC)
    await shop.open()
    await pipeline.emit("order.shipped", {"down_while": ".", "destination": "one customer"})
    await eventually(lambda: len(shop.batches()) > 2)

    async with in_background(traffic(shop)):
        whole, later = await asyncio.gather(
            account(pipeline), account(pipeline, since=after_the_loss)
        )
    assert (whole.unaccounted, later.unaccounted) == (3, 0)
    assert later.waiting >= 1


async def test_a_loss_shows_while_the_queue_grows_behind_it(shop, pipeline):
    await shop.declare()
    lost, named = await lose(shop, 2), set()
    pipeline.start("relay")

    async def named_so_far():
        """An event of a pass that is still open hides one loss from that look."""
        [repaired] = await audit_and_repair(pipeline.settings)
        named.update(repaired.unaccounted_ids)
        return named

    async with in_background(traffic(shop, 0.4)):
        await eventually(lambda: pipeline.depth("shop.worker"))
        await eventually(named_so_far, set(lost))


async def test_a_window_leaves_out_what_was_published_outside_it(shop, pipeline):
    await shop.declare()
    await lose(shop, 2)
    an_hour_ago = datetime.now(UTC) - timedelta(hours=1)
    assert await account(pipeline, until=an_hour_ago) == Account("shop", 0, 0, 0, 0, 0)
    assert (await account(pipeline, since=an_hour_ago)).unaccounted == 2


async def test_no_table_is_scanned_once_for_each_outstanding_event(db):
    await db.execute("ANALYZE")
    async with linear_snapshot(db):
        plan = await db.execute("EXPLAIN SELECT count(*) FROM fanline.outstanding('shop')")
    steps = str(await plan.fetchall())
    assert "outbox" in steps and "Nested Loop" not in steps
