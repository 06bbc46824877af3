import asyncio
import json
import os
import signal
from datetime import timedelta

import pytest

from fanline import emit_async
from fanline.amqp.publisher import Publisher
from fanline.event import MAX_PAYLOAD_BYTES
from fanline.outbox_relay.batch import publish_batch
from fanline.outbox_relay.cursors import Cursors
from tests.support.waiting import eventually

PENDING = "SELECT count(*) FROM fanline.outbox"
LOGGED = "SELECT count(*) FROM fanline.event_log"


async def take_all(pipeline, queue):
    count = (await pipeline.queue(queue)).message_count
    bodies = []

    async def keep(message):
        bodies.append(message)

    async with pipeline.channel() as channel:
        await (await channel.get_queue(queue)).consume(keep, no_ack=True)
        await eventually(lambda: len(bodies), count)
    documents = [json.loads(message.body) for message in bodies]
    return [event for each in documents for event in each.get("events", [each])]


async def test_a_late_commit_is_published_and_a_rollback_is_not(shop, pipeline, db, pool):
    await shop.open()
    async with db.transaction(), pool.connection() as other:
        late = await emit_async(db, "order.paid", {})
        async with other.transaction(force_rollback=True):
            await emit_async(other, "order.paid", {})
        early = await pipeline.emit("order.paid", {})
        await shop.has_effects(early)
    await shop.has_effects([*early, late])
    await pipeline.until(PENDING, 0)


async def test_while_sweeps_are_slow_short_ones_find_what_is_a_little_late(shop, pipeline, db):
    await shop.declare()
    dated = "INSERT INTO fanline.outbox (event_id, event_type, available_at) VALUES (%s, 'x', %s)"
    cursors, now = Cursors(), await pipeline.value("SELECT now()")

    async def sweep(*late):
        for name, seconds in late:
            await db.execute(dated, [name, now - timedelta(seconds=seconds)])
        cursors.next_sweep = 0
        await publish_batch(pipeline.settings, db, publisher, cursors)
        return await pipeline.rows("SELECT event_id FROM fanline.outbox")

    async with Publisher(pipeline.settings) as publisher:
        assert await sweep(("first", 0)) == []
        cursors.begin_sweep()
        await db.execute("SELECT pg_sleep(1)")  # As long as ten million dead rows take.
        cursors.end_sweep()
        assert await sweep(("a little late", 10), ("very late", 600)) == [("very late",)]
        cursors._next_whole_sweep = 0
        assert await sweep() == []


async def test_two_relays_publish_each_row_once(pipeline):
    await pipeline.declare()
    ids = await pipeline.emit("post.created", *[{}] * 6000)
    pipeline.start("relay")
    pipeline.start("relay")
    await pipeline.until(PENDING, 0)
    assert await pipeline.value(LOGGED) == 6000
    for consumer in ("timeline", "push", "analytics"):
        assert await pipeline.depth(f"{consumer}.worker") == 6000
    assert sorted(e["event_id"] for e in await take_all(pipeline, "push.worker")) == sorted(ids)


@pytest.mark.parametrize("is_cut", [False, True])
async def test_a_backlog_is_published_in_order_on_two_connections(shop, pipeline, db, is_cut):
    await shop.declare()
    await db.execute(f"""
        CREATE TABLE movers (pid integer);
        CREATE SEQUENCE cuts;
        CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            INSERT INTO movers VALUES (pg_backend_pid());
            IF {is_cut} AND (SELECT count(DISTINCT pid) = 2 FROM movers) THEN
                PERFORM pg_terminate_backend(pg_backend_pid()) WHERE nextval('cuts') = 1;
            END IF;
            PERFORM pg_sleep(0.05);
            RETURN NULL;
        END $$;
        CREATE TRIGGER noted BEFORE INSERT ON fanline.event_log EXECUTE FUNCTION note()""")
    ids = await pipeline.emit("order.paid", *[{}] * 20_000)
    pipeline.start("relay")
    await pipeline.until(PENDING, 0)
    assert await pipeline.value(LOGGED) == len(ids)
    sent = [event["event_id"] for event in await take_all(pipeline, "shop.worker")]
    if is_cut:
        assert (set(sent), len(sent)) == (set(ids), len(ids) + 1000)
    else:
        assert sent == ids
        assert await pipeline.value("SELECT count(DISTINCT pid) FROM movers") == 2


async def test_a_backlog_of_large_events_is_published_in_order(shop, pipeline):
    await shop.declare()
    ids = await pipeline.emit("order.paid", *[{"text": "x" * 15_000}] * 4000)
    pipeline.start("relay")
    await pipeline.until(PENDING, 0)
    assert [event["event_id"] for event in await take_all(pipeline, "shop.worker")] == ids


async def test_a_plain_insert_is_an_event_with_its_payload_as_written(shop, pipeline):
    await shop.declare()
    await pipeline.rows(
        "INSERT INTO fanline.outbox (event_id, event_type, payload) "
        """VALUES ('evt_1', 'order.paid', '{"z": 12345678901234567890123, "a": "\\u0000"}')"""
    )
    await pipeline.relay_once()
    (event,) = await take_all(pipeline, "shop.worker")
    assert event.pop("occurred_at").endswith("Z")
    data = {"z": 12345678901234567890123, "a": "\0"}
    assert event == {"event_id": "evt_1", "event_type": "order.paid", "data": data}


async def test_a_lane_gets_the_rows_of_a_pass_in_the_order_of_the_log(shop, pipeline):
    await shop.declare()
    await pipeline.rows(
        "INSERT INTO fanline.outbox (event_id, event_type, available_at) "
        "SELECT n, 'order.paid', now() - n * interval '1 second' FROM generate_series(1, 3) n"
    )
    await pipeline.relay_once()
    assert [e["event_id"] for e in await take_all(pipeline, "shop.worker")] == ["1", "2", "3"]


async def test_target_lane_and_delay_decide_where_and_when(pipeline):
    await pipeline.declare()
    await pipeline.emit("post.created", {}, target="push")
    await pipeline.emit("post.created", {}, {}, vip=True)
    await pipeline.emit("post.created", {}, delay="1h")
    await pipeline.relay_once()
    queues = ["push.worker", "push.vip", "timeline.worker", "timeline.vip"]
    assert [await pipeline.depth(queue) for queue in queues] == [1, 2, 0, 2]
    assert await pipeline.value(PENDING) == 1


async def test_rows_that_cannot_be_sent_block_nothing(shop, pipeline):
    await shop.open()
    await pipeline.rows(
        """
        INSERT INTO fanline.outbox (event_id, event_type, payload, target) VALUES
            ('huge', 'order.paid', to_json(repeat('x', %s)), NULL),
            ('cut', 'order.paid', '"\\ud83d"', NULL),
            ('deep', 'order.paid', (repeat('[', 12000) || repeat(']', 12000))::json, NULL),
            ('astray', 'order.paid', '{}', 'nobody'),
            ('second', 'order.paid', '{}', NULL), ('third', 'order.paid', '{}', NULL)
        """,
        [MAX_PAYLOAD_BYTES],
    )
    await shop.has_effects(["second", "third"])
    await pipeline.until(PENDING, 0)
    dead = dict(await pipeline.rows("SELECT event_id, error FROM fanline.dead_letters"))
    assert "above the limit" in dead["huge"]
    assert "could decode" in dead["cut"]
    assert "nested too deeply" in dead["deep"]
    assert "'nobody' is no consumer" in dead["astray"]
    assert await pipeline.value(LOGGED) == 2


async def test_a_burst_after_idling_reads_only_its_batch(shop, pipeline, db):
    await shop.declare()
    await db.execute("VACUUM ANALYZE fanline.outbox")
    async with Publisher(pipeline.settings) as publisher:
        for _ in range(15):  # Enough for a prepared statement to settle on a plan.
            await publish_batch(pipeline.settings, db, publisher, Cursors())
        await pipeline.emit("order.paid", *[{}] * 20_000)
        rows_read = (
            "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_user_tables WHERE relname = 'outbox'"
        )
        assert (await publish_batch(pipeline.settings, db, publisher, Cursors())).claimed == 1000
        await db.execute("SELECT pg_stat_force_next_flush()")
        await eventually(lambda: pipeline.value(rows_read))
        assert await pipeline.value(rows_read) < 5000


@pytest.mark.slow
async def test_events_wait_out_a_restart_an_alarm_and_an_outage(shop, pipeline, faults, db):
    pipeline.extra_environment["FANLINE_RELAY_POLL"] = "10m"
    await (await shop.open()).logged("Consuming")
    relay = pipeline.processes[0]

    async def emit(count):
        return await pipeline.emit("order.paid", *[{}] * count)

    await relay.logged("Relaying")
    await asyncio.to_thread(faults.stop, "postgres")
    await asyncio.to_thread(faults.start)
    ids = await emit(1)
    await shop.has_effects(ids)

    await asyncio.to_thread(faults.rabbitmqctl, "set_vm_memory_high_watermark", "0")
    try:
        ids += await emit(20)
        await relay.logged("RabbitMQ has blocked publishing")
        assert await pipeline.value(PENDING) == 20
    finally:
        await asyncio.to_thread(faults.rabbitmqctl, "set_vm_memory_high_watermark", "0.6")
    await shop.has_effects(ids)

    await asyncio.to_thread(faults.stop, "rabbitmq")
    ids += await emit(100)
    await relay.logged("Cannot reach RabbitMQ")
    assert await pipeline.value(PENDING) >= 100
    await asyncio.to_thread(faults.start)
    await shop.has_effects(ids)
    assert await relay.terminate() == 0


async def test_a_stop_that_comes_while_it_declares_ends_it(pipeline, db):
    await pipeline.declare()
    async with db.transaction():
        await db.execute("SELECT pg_advisory_xact_lock(hashtext('fanline'), hashtext('topology'))")
        relay = pipeline.start("relay")
        await pipeline.until("SELECT count(*) > 0 FROM pg_locks WHERE NOT granted", True)
        os.kill(relay.pid, signal.SIGTERM)
    assert await relay.exit_code() == 0


async def test_what_a_deleted_queue_held_is_sent_again(shop, pipeline):
    await shop.declare()
    ids = await shop.queue_up("order.paid", *[{}] * 50)
    async with pipeline.channel() as channel:
        await channel.queue_delete("shop.worker")
    pipeline.start("relay")
    pipeline.start("consume", "shop")
    await shop.has_effects(ids)
    await pipeline.until("SELECT repair_until IS NULL FROM fanline.consumers", True)


async def test_an_idle_poll_that_is_slow_is_made_less_often(shop, pipeline, db):
    await shop.declare()
    await db.execute("""
        CREATE TABLE polls (at timestamptz);
        DROP FUNCTION fanline.has_due_rows;
        CREATE FUNCTION fanline.has_due_rows(text, text) RETURNS boolean LANGUAGE sql AS $$
            INSERT INTO polls VALUES (clock_timestamp()); SELECT pg_sleep(0.05); SELECT false
        $$""")
    pipeline.start("relay")
    await pipeline.until("SELECT count(*) >= 3 FROM polls", True)
    gaps = "SELECT at - lag(at) OVER (ORDER BY at) AS gap FROM polls"
    assert await pipeline.value(f"SELECT max(gap) >= '0.5 s' FROM ({gaps}) gaps")
