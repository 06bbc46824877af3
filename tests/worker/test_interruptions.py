"""Workers that are stopped, killed, or lose a server."""

import asyncio
import json
from pathlib import Path

import pytest
from psycopg.conninfo import make_conninfo

from fanline.retry_state import read_death
from tests.support.waiting import eventually
from tests.worker.apps import BOTH_KINDS

WAIT_FOR_GO = "while not Path('go').exists(): await asyncio.sleep(0.01)"


@pytest.mark.parametrize("kind", BOTH_KINDS)
async def test_sigterm_finishes_and_acknowledges_what_is_running(shop, pipeline, kind):
    pipeline.configure(retry_delays=("10m",))
    await shop.declare()
    app = pipeline.directory / "app.py"
    source = app.read_text().replace('paid", ', 'paid", batch_size=1')
    app.write_text(source.replace('shipped", ', 'shipped", concurrency=1'))
    await pipeline.declare()
    await shop.queue_up(kind, *[{}] * 10)
    # The signal comes while a handler runs, and that handler then fails.
    terminate = "os.kill(os.getpid(), 15); await asyncio.sleep(0.5)"
    (failing,) = await shop.queue_up(kind, {"do": f"{terminate}; raise ValueError"})
    (finishing,) = await shop.queue_up(kind, {"do": terminate})
    await shop.queue_up(kind, *[{}] * 188)

    assert await pipeline.start("consume", "shop").exit_code() == 0
    assert len(await shop.effects()) == 10
    await eventually(lambda: pipeline.depth("shop.worker"), 189)
    assert await pipeline.depth("shop.retry.10m") == 1

    assert await pipeline.start("consume", "shop").exit_code() == 0
    effects = await shop.effects()
    assert finishing in effects
    await eventually(lambda: pipeline.depth("shop.worker"), 199 - len(effects))
    assert len(shop.calls(failing)) == 1


@pytest.mark.parametrize("kind", BOTH_KINDS)
async def test_the_claim_of_a_killed_worker_is_taken_over(shop, pipeline, kind):
    pipeline.shorten("fanline.worker.redis_keys.LEASE_MS", 1500)
    await shop.declare()
    (event_id,) = await shop.queue_up(kind, {"do": WAIT_FOR_GO})
    worker = pipeline.start("consume", "shop")
    await eventually(lambda: shop.calls(event_id))
    worker.kill()
    (pipeline.directory / "go").touch()
    pipeline.start("consume", "shop")

    await shop.has_effects([event_id])
    assert [call.attempt for call in shop.calls(event_id)] == [1, 1]
    assert await pipeline.depth("posts.dlq") == 0
    await pipeline.until("SELECT count(*) FROM fanline.crash_marks", 0)


async def test_a_lease_outlives_its_ttl_and_keeps_a_second_worker_off(shop, pipeline):
    pipeline.configure(retry_delays=("200ms",))
    pipeline.shorten("fanline.worker.redis_keys.LEASE_MS", 1000)
    pipeline.shorten("fanline.worker.redis_keys._RENEW_SECONDS", 0.1)
    await shop.open()
    pipeline.start("consume", "shop")
    await eventually(lambda: consumers(pipeline), 2)
    blocking = "while not Path('go').exists(): time.sleep(0.01)"
    await pipeline.emit("order.shipped", {"do": blocking}, event_ids=["once"])
    await eventually(lambda: shop.calls("once"))
    await pipeline.emit("order.shipped", *[{}] * 8, event_ids=["once"] * 8)

    # Each park waits 200 ms, and a copy that reaches the blocked worker stays there.
    async def parked_for_longer_than_a_lease():
        await pipeline.emit("order.shipped", {}, event_ids=["once"])
        age = await pipeline.value("SELECT now() - min(published_at) FROM fanline.event_log")
        return age.total_seconds() > 2 and (await pipeline.counts("shop")).get("parked")

    await eventually(parked_for_longer_than_a_lease)
    (pipeline.directory / "go").touch()
    await shop.has_effects(["once"])
    assert len(shop.calls("once")) == 1


@pytest.mark.parametrize(
    ("kind", "crash"), [("order.paid", "ctypes.string_at(0)"), ("order.shipped", "os._exit(1)")]
)
async def test_an_event_that_kills_its_process_is_found(shop, pipeline, kind, crash):
    pipeline.shorten("fanline.store.workers.SILENT_SECONDS", 1)
    pipeline.shorten("fanline.store.workers.LIVE", "seen_at > now() - interval '1 second'")
    await shop.declare()
    good = await shop.queue_up(kind, *[{}] * 20)
    (killer,) = await shop.queue_up(kind, {"do": crash})
    good += await shop.queue_up(kind, *[{}] * 20)
    workers = [pipeline.start("consume", "shop")]

    async def restarted_until_dead():
        if not workers[-1].running:
            workers.append(pipeline.start("consume", "shop"))
        return await pipeline.depth("posts.dlq")

    await eventually(restarted_until_dead, timeout=120)
    (letter,) = await shop.dead_letters(1)
    assert json.loads(letter.body)["event_id"] == killer
    assert read_death(letter.headers).reason == "crash"
    assert 4 <= len(workers) - 1 <= 6  # Besides the survivor.
    await eventually(lambda: inbox(pipeline), sorted(good))
    assert {call.attempt for event_id in good for call in shop.calls(event_id)} == {1}
    if kind == "order.paid":
        assert await shop.effects() == sorted(good)


@pytest.mark.slow
async def test_queues_that_a_crash_left_unregistered_work_again(shop, pipeline, faults):
    await shop.declare()
    await asyncio.to_thread(faults.stop, "rabbitmq")
    [registry] = faults.rabbitmq.data_dir.glob("*/quorum/*/names.dets")
    registry.unlink()
    await asyncio.to_thread(faults.start)
    await shop.open()
    await shop.has_effects(await pipeline.emit("order.paid", {}))


@pytest.mark.slow
async def test_every_process_outlasts_each_server(shop, pipeline, faults):
    await shop.open()
    await eventually(lambda: consumers(pipeline), 1)
    paid, shipped = [], []

    async def emit():
        paid.extend(await pipeline.emit("order.paid", *[{}] * 100))
        shipped.extend(await pipeline.emit("order.shipped", *[{}] * 25))

    for server in ("rabbitmq", "postgres", "redis", "rabbitmq"):
        await emit()
        await asyncio.to_thread(faults.kill, server)
        if server != "postgres":
            await emit()
        if server == "redis":  # Transactional handlers need no Redis.
            await pipeline.until("SELECT count(*) FROM effects WHERE event_id = %s", 1, paid[-1:])
        await asyncio.to_thread(faults.start)
    await emit()

    await eventually(lambda: inbox(pipeline), sorted(paid + shipped))
    effects = await shop.effects()
    assert [event_id for event_id in effects if event_id in paid] == sorted(paid)
    assert all(process.running for process in pipeline.processes)
    await eventually(lambda: consumers(pipeline), 1)
    assert await pipeline.depth("posts.dlq") == 0


async def test_a_lock_timeout_in_its_own_statements_ends_no_process(shop, pipeline, db):
    limited = make_conninfo(pipeline.settings.database_url, options="-c lock_timeout=50ms")
    pipeline.configure(database_url=limited)
    worker = await shop.open()
    await worker.logged("Consuming")
    async with db.transaction():
        await db.execute("LOCK fanline.event_log, fanline.workers")
        ids = await pipeline.emit("order.paid", {})
        for process in pipeline.processes:
            await process.logged("due to lock timeout")
    await shop.has_effects(ids)
    assert all(process.running for process in pipeline.processes)


async def consumers(pipeline):
    return (await pipeline.queue("shop.worker")).consumer_count


async def inbox(pipeline):
    return sorted(row[0] for row in await pipeline.rows("SELECT event_id FROM fanline.inbox"))


async def test_heartbeats_go_out_between_handlers_that_block_the_loop(shop, pipeline):
    await shop.declare()
    await shop.queue_up("order.shipped", *[{"do": "time.sleep(0.6)"}] * 100)
    pipeline.start("consume", "shop")
    await pipeline.until("SELECT bool_or(in_flight > 50) FROM fanline.workers", True)
    assert len(await shop.effects()) < 50


async def test_a_handler_loses_no_time_to_neighbours_that_block_the_loop(shop, pipeline):
    """The first waits through all the blocks, and the last does not start until they are over."""
    await shop.declare("timeout=2")
    patient = "while len(open('calls.jsonl').readlines()) < 6: await asyncio.sleep(0.001)"
    ids = await shop.queue_up("order.shipped", {"do": patient}, *[{"do": "time.sleep(0.7)"}] * 5)
    pipeline.start("consume", "shop")
    await pipeline.until("SELECT count(*) FROM fanline.inbox", len(ids))
    assert [call.attempt for batch in shop.batches() for call in batch] == [1] * len(ids)


async def test_a_fatal_error_ends_the_worker_though_a_task_misses_its_cancel(shop, pipeline):
    await shop.declare()
    source = Path(pipeline.settings.app[0])
    source.write_text(f"""{source.read_text()}
import asyncio, contextlib
from fanline.errors import FanlineError
from fanline.worker import holding, triage

async def deaf(self, *arguments, run=triage.Triage.run):
    with contextlib.suppress(asyncio.CancelledError):
        await asyncio.Future()
    await run(self, *arguments)

async def fatal(*_):
    raise FanlineError("It cannot go on.")

triage.Triage.run, holding.Holding.run = deaf, fatal
""")
    assert "cannot go on" in (await pipeline.cli("consume", "shop", code=1)).err
