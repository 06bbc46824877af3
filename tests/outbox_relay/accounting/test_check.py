"""The running check. The tests call its rounds, which a relay makes every 15 s."""

import asyncio
import os
import signal
import time
from datetime import timedelta

import pytest

from fanline.amqp.connection import connected
from fanline.amqp.subscription import subscribed
from fanline.lifecycle import in_background
from fanline.maintenance.accounting import audit, trace
from fanline.outbox_relay.accounting import locating, losses, observing
from fanline.outbox_relay.accounting.check import Check
from fanline.outbox_relay.accounting.owed import OwedEvents
from fanline.outbox_relay.repair import run_requested_repairs
from fanline.postgres import database
from fanline.store import consumers
from fanline.store.event_log import PUBLISHING_LOCK
from tests.support.waiting import eventually

RESENT = "SELECT event_id FROM fanline.attempts WHERE outcome = 'lost'"
# With one handler a backlog stays in the lane. With several, a worker would move it to `held`.
ONE_HANDLER = """
import asyncio
from fanline import Consumer

shop = Consumer("shop")

@shop.external("order.shipped", concurrency=2)
async def mail(event):
    await asyncio.sleep(event.data["seconds"])
"""


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr(losses, "WATERMARK_LAG", timedelta())
    monkeypatch.setattr(observing, "SECONDS_APART", 0.1)


async def two_rounds(pipeline):
    """Returns how many events they resent."""
    relay = Check(pipeline.settings)
    async with database.connection(pipeline.settings) as db:
        assert await relay.round(db) == 0
        return await relay.round(db)


async def resent(pipeline):
    return sorted(event_id for (event_id,) in await pipeline.rows(RESENT))


async def purge(pipeline, queue):
    async with pipeline.channel() as channel:
        await (await channel.get_queue(queue)).purge()


async def take_from_head(pipeline, count):
    async with pipeline.channel() as channel:
        queue = await channel.get_queue("shop.worker")
        for _ in range(count):
            await queue.get(no_ack=True)


async def test_a_loss_is_found_after_the_databases_clock_has_gone_back(shop, pipeline):
    await shop.declare()
    await pipeline.rows("UPDATE fanline.subscriptions SET since = now() - interval '1 hour'")
    [done] = await shop.queue_up("order.paid", {})
    await pipeline.rows(
        "INSERT INTO fanline.inbox (consumer, event_id) VALUES ('shop', %s)", [done]
    )
    assert await two_rounds(pipeline) == 0
    for table in ("event_log", "watermarks"):
        await pipeline.rows(f"UPDATE fanline.{table} SET published_at = published_at + '5 minutes'")
    lost = await shop.queue_up("order.paid", {}, {})
    await purge(pipeline, "shop.worker")

    assert await two_rounds(pipeline) == 2
    assert await resent(pipeline) == sorted(lost)


async def test_a_suspected_loss_is_looked_at_again_within_seconds(shop, pipeline, db):
    await shop.declare()
    await shop.queue_up("order.paid", {})
    relay = Check(pipeline.settings)
    assert [await relay.round(db), await relay.round(db)] == [0, 0]
    assert relay.pause_after(time.monotonic()) > 10
    await purge(pipeline, "shop.worker")

    assert await relay.round(db) == 0
    assert relay.pause_after(time.monotonic()) <= 3
    assert await relay.round(db) == 1


async def test_a_dead_workers_consumer_that_the_broker_keeps_is_not_waited_for(shop, pipeline):
    await shop.declare()
    worker = pipeline.start("consume", "shop")
    await worker.logged("Consuming")
    worker.kill()
    await pipeline.rows("UPDATE fanline.workers SET seen_at = now() - interval '10 seconds'")
    await pipeline.until("SELECT pg_postmaster_start_time() < now() - interval '15 seconds'", True)
    async with (
        connected(pipeline.settings) as broker,
        subscribed(broker, "shop.worker", prefetch=10) as kept,
    ):
        lost = await shop.queue_up("order.paid", {})
        await eventually(lambda: kept.received)

        assert await two_rounds(pipeline) == 1
    assert await resent(pipeline) == lost


async def test_several_relays_resend_a_stopped_consumers_losses_once(shop, pipeline, monkeypatch):
    monkeypatch.setattr(losses, "FIRST_STEP_ROWS", 3)
    monkeypatch.setattr(losses, "STEP_ROWS", 4)
    await shop.declare()
    lost = await shop.queue_up("order.paid", *[{}] * 9, vip=True)
    await purge(pipeline, "shop.vip")
    queued = await shop.queue_up("order.paid", *[{}] * 12)
    await take_from_head(pipeline, 5)
    lost += queued[:5]

    relays = [Check(pipeline.settings) for _ in range(2)]

    async def round_of(relay):
        async with database.connection(pipeline.settings) as db:
            return await relay.round(db)

    assert [await round_of(relay) for relay in relays] == [0, 0]
    await asyncio.gather(*map(round_of, relays))
    await round_of(relays[0])
    assert await resent(pipeline) == sorted(lost)
    assert await pipeline.value("SELECT count(*) FROM fanline.outbox") == len(lost)
    await pipeline.relay_once()
    assert await two_rounds(pipeline) == 0
    assert "lost" in [step.what for step in (await trace_of(pipeline, lost[0])).steps]


async def trace_of(pipeline, event_id):
    async with database.connection(pipeline.settings) as db:
        return await trace(db, event_id)


async def test_a_watermark_passes_what_is_finished_and_no_open_pass(shop, pipeline, db):
    await shop.declare()
    done, held, withdrawn, reused = await shop.queue_up("order.paid", {}, {}, {}, {})
    await purge(pipeline, "shop.worker")
    await db.execute(
        "INSERT INTO fanline.inbox (consumer, event_id, event_type) "
        "VALUES ('shop', %s, NULL), ('shop', %s, 'order.shipped')",
        [done, reused],
    )
    await db.execute(
        "INSERT INTO fanline.held (gate, rank, vip, consumer, event_type, event_id, headers, body) "
        "VALUES (0, 0, false, 'shop', 'order.paid', %s, '{}', '')",
        [held],
    )
    await db.execute(
        "INSERT INTO fanline.withdrawn VALUES (now(), 'shop', %s, 'order.paid')", [withdrawn]
    )
    await consumers.request_repair(db, "shop")
    assert await run_requested_repairs(db)
    assert await pipeline.rows("DELETE FROM fanline.outbox RETURNING event_id") == [(reused,)]

    async with database.connection(pipeline.settings) as slow_relay, slow_relay.transaction():
        await slow_relay.execute(f"SELECT pg_advisory_xact_lock_shared({PUBLISHING_LOCK})")
        [(began,)] = await (await slow_relay.execute("SELECT now()")).fetchall()
        await shop.queue_up("nobody.wants", {})
        await purge(pipeline, "shop.worker")
        await two_rounds(pipeline)
        assert await resent(pipeline) == [reused]
        assert (await OwedEvents(db, "shop").watermark(False)).published_at < began
    await two_rounds(pipeline)
    assert (await OwedEvents(db, "shop").watermark(False)).published_at > began


async def test_a_repair_waits_for_open_passes_and_resends_each_type_of_an_id(shop, pipeline, db):
    await shop.declare()
    for event_type in ("order.paid", "order.shipped"):
        await pipeline.emit(event_type, {}, event_ids=["shared"])
    await pipeline.relay_once()
    await pipeline.emit("order.paid", {}, event_ids=["later"])
    async with database.connection(pipeline.settings) as slow_relay, slow_relay.transaction():
        await slow_relay.execute(f"SELECT pg_advisory_xact_lock_shared({PUBLISHING_LOCK})")
        await consumers.request_repair(db, "shop")
        assert not await run_requested_repairs(db)
    await pipeline.relay_once()

    assert await run_requested_repairs(db)
    queued = await pipeline.rows("SELECT event_id, event_type FROM fanline.outbox ORDER BY 2")
    assert queued == [("shared", "order.paid"), ("shared", "order.shipped")]
    assert await pipeline.value("SELECT repair_until IS NULL FROM fanline.consumers")


async def test_retries_and_deaths_are_lost_only_with_their_queues(shop, pipeline, monkeypatch):
    monkeypatch.setattr(locating, "GRACE", timedelta(seconds=1))
    pipeline.configure(retry_delays=("100ms", "50s"))
    await shop.declare()
    failing, dying, mended = await shop.queue_up(
        "order.shipped",
        {"do": "raise ValueError"},
        {"do": "raise Permanent"},
        {"do": "raise ValueError", "times": 1},
    )
    pipeline.start("consume", "shop")
    await shop.has_effects([mended])
    await eventually(lambda: pipeline.depth("shop.retry.50s"), 1)
    await eventually(lambda: pipeline.depth("posts.dlq"), 1)
    assert await two_rounds(pipeline) == 0
    expected = await pipeline.rows("SELECT event_id FROM fanline.expected")
    assert sorted(expected) == sorted([(failing,), (dying,)])
    traced = await trace_of(pipeline, failing)
    assert [step.detail[:21] for step in traced.steps if step.what == "failed"] == [
        "attempt 1: ValueError",
        "attempt 2: ValueError",
    ]
    assert traced.consumers[0].detail.startswith("next try at")
    assert "failed" in [step.what for step in (await trace_of(pipeline, mended)).steps]

    await purge(pipeline, "shop.retry.50s")
    await purge(pipeline, "posts.dlq")
    assert await two_rounds(pipeline) == 2
    due_later = "SELECT event_id FROM fanline.outbox WHERE available_at > now() + interval '10 s'"
    assert await pipeline.rows(due_later) == [(failing,)]
    await pipeline.rows("UPDATE fanline.outbox SET available_at = now()")
    await pipeline.relay_once()
    await eventually(lambda: [call.attempt for call in shop.calls(failing)], [1, 2, 3])
    await eventually(lambda: pipeline.depth("posts.dlq"), 2)


async def test_a_loss_is_found_behind_busy_workers_among_other_traffic(shop, pipeline, monkeypatch):
    """The lane is never empty, and has more messages than events that are owed."""
    monkeypatch.setattr(losses, "FIRST_STEP_ROWS", 2)
    pipeline.write_app(ONE_HANDLER)
    await pipeline.declare()
    slow = {"seconds": 50}
    lost = await shop.queue_up("order.shipped", *[slow] * 5)
    await purge(pipeline, "shop.worker")
    await shop.queue_up("nobody.wants", *[{}] * 10)
    foreign = {"event_type": "order.shipped", "occurred_at": "2030-01-01T00:00:00Z", "data": slow}
    await pipeline.publish(*({"event_id": f"foreign-{n}", **foreign} for n in range(10)))
    await shop.queue_up("order.shipped", *[slow] * 300)
    await shop.queue_up("nobody.wants", *[{}] * 10)
    assert await two_rounds(pipeline) == 0

    workers = [pipeline.start("consume", "shop") for _ in range(2)]
    await pipeline.until("SELECT count(*) FROM fanline.workers WHERE in_flight > 0", 2)
    [account] = await audit(pipeline.settings)
    assert account.unaccounted_ids == lost
    assert await two_rounds(pipeline) == len(lost)
    assert await pipeline.depth("shop.worker") > 0

    # What a worker held is at the head of the lane again, ahead of all that has arrived.
    os.kill(workers[0].pid, signal.SIGSTOP)
    assert await two_rounds(pipeline) == 0
    workers[0].kill()
    await eventually(lambda: attached(pipeline), 1)
    assert await two_rounds(pipeline) == 0
    assert await resent(pipeline) == sorted(lost)


async def attached(pipeline):
    return (await pipeline.queue("shop.worker")).consumer_count


async def test_a_paused_consumers_loss_is_mended_after_the_resume(shop, pipeline, db):
    await shop.declare()
    before = await shop.queue_up("order.paid", {})
    pipeline.start("consume", "shop")
    await shop.has_effects(before)
    await pipeline.cli("consumers", "pause", "shop")
    lost = await shop.queue_up("order.paid", *[{}] * 100)
    await purge(pipeline, "shop.worker")
    await shop.queue_up("nobody.wants", *[{}] * 150)
    relay = Check(pipeline.settings)
    await relay.round(db)
    await db.execute("""
        UPDATE fanline.event_log SET published_at = published_at - interval '25 hours';
        UPDATE fanline.subscriptions SET since = since - interval '25 hours'
    """)
    await db.execute("UPDATE fanline.consumers SET paused_at = NULL")
    await eventually(lambda: relay.round(db), 100)
    await pipeline.relay_once()
    await shop.has_effects(before + lost)


@pytest.mark.slow
async def test_a_purge_under_steady_traffic_is_named_and_mended_unasked(pipeline):
    pipeline.write_app(ONE_HANDLER)
    await pipeline.run("shop")
    slow, writing = {"seconds": 2}, asyncio.Lock()

    async def traffic():
        while True:
            async with writing:
                await pipeline.emit("order.shipped", slow)
            await asyncio.sleep(1)

    async with in_background(traffic()):
        await pipeline.until("SELECT count(*) > 0 FROM fanline.inbox", True)
        while await pipeline.depth("shop.worker") < 15:
            await pipeline.emit("order.shipped", *[slow] * 5)
            await pipeline.until("SELECT count(*) FROM fanline.outbox", 0)
        async with pipeline.channel() as channel:
            purged = (await (await channel.get_queue("shop.worker")).purge()).message_count
        # A publish between the audit's readings of the log and of the lane would stand in for a
        # lost event. So the writer gets ahead, which keeps the lane busy, and then waits.
        async with writing:
            await pipeline.emit("order.shipped", *[slow] * 5)
            await pipeline.until("SELECT count(*) FROM fanline.outbox", 0)
            [account] = (await pipeline.cli("audit", "--json", code=1)).json
        lost = account["unaccounted_ids"]
        assert account["unaccounted"] == len(lost) == purged
        await eventually(lambda: resent(pipeline), sorted(lost), timeout=60)
        done = "SELECT count(*) FROM fanline.inbox WHERE event_id = ANY(%s)"
        await pipeline.until(done, purged, [lost], timeout=120)
        await pipeline.cli("audit")
    assert await resent(pipeline) == sorted(lost)
