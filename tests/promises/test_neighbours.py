"""An event that hangs or kills its worker, or a slow handler, holds up and harms no other."""

import pytest
from psycopg.conninfo import make_conninfo

from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

HANGING = """
    @shop.transactional("order.paid", timeout=1, retry=["50ms"])
    async def record(events, db):
        note(*events)
        for event in events:
            await db.execute("INSERT INTO effects VALUES (%s)", [event.event_id])
            LOCK
            if event.data and not os.path.exists("mended"):
                await asyncio.sleep(999)
"""
EFFECTS = "SELECT count(*), count(DISTINCT event_id) FROM effects"


@pytest.mark.parametrize("form", ["async", "plain", "orm"])
async def test_events_that_hang_in_a_batch_die_side_by_side(app, pipeline, form, monkeypatch):
    source = HANGING.replace("LOCK", "")
    if form != "async":
        source = source.replace("async ", "").replace("await ", "").replace("asyncio.", "time.")
    if form == "orm":  # More threads get stuck than its pool has connections.
        monkeypatch.setenv("URL", pipeline.settings.database_url.replace(":", "+psycopg:", 1))
        source = source.replace("=1,", "=1, orm=create_engine(os.environ['URL']),")
        source = source.replace("db.execute(", "db.connection().exec_driver_sql(")
        source = source.replace("[event.event_id]", "(event.event_id,)")
        source = f"    from sqlalchemy import create_engine{source}"
    await app.declare(source)
    bad = await app.queue_up("order.paid", *[True] * 20)
    good = await app.queue_up("order.paid", *[False] * 80)
    worker = app.work()
    assert await app.dead(20) == dict.fromkeys(bad, ("exhausted", 2))
    assert await app.done() == set(good)
    assert await pipeline.rows(EFFECTS) == [(80, 80)]
    assert len(app.batches()) < 150
    assert worker.running


async def test_an_event_that_hangs_with_a_lock_gets_no_other_blamed(app, pipeline):
    await app.declare(
        HANGING.replace("LOCK", 'await db.execute("SELECT pg_advisory_xact_lock(1)")')
    )
    bad, *good = await app.queue_up("order.paid", True, *[False] * 20)
    app.work()
    assert await app.dead(1) == {bad: ("exhausted", 2)}
    await app.until_done(good)
    spent = await pipeline.rows("SELECT event_id FROM fanline.attempts WHERE outcome = 'retried'")
    assert spent == [(bad,)]


@pytest.mark.parametrize("ahead", [0, 1])
async def test_a_batch_in_which_all_hang_is_an_outage(app, pipeline, ahead):
    await app.declare(HANGING.replace("LOCK", ""))
    ids = await app.queue_up("order.paid", *[True] * (ahead or 1000))
    app.work()
    if ahead:  # It reaches the end of its retries before the others have run alone.
        await eventually(app.batches)
        ids += await app.queue_up("order.paid", *[True] * 999)
    await eventually(app.is_breaker_open)
    assert len(app.batches()) < 50
    (pipeline.directory / "mended").touch()
    await app.until_done(ids)
    assert await pipeline.rows(EFFECTS) == [(1000, 1000)]


async def test_a_slow_handlers_backlog_keeps_no_other_waiting(app, pipeline):
    await app.declare("""
        @shop.external("report.wanted")
        async def slow(event):
            note(event)
            while not os.path.exists("go"):
                await asyncio.sleep(0.2)

        @shop.external("order.paid")
        async def quick(event): ...
    """)
    reports = await app.queue_up("report.wanted", *[{}] * 3000)
    orders = await app.queue_up("order.paid", *[{}] * 10)
    worker = app.work()
    await app.until_done(orders)

    async def counted():  # A worker says once a second what it has in hand.
        (status,) = (await pipeline.cli("status", "--json")).json["consumers"]
        return status["backlog"] + sum(each["in_flight"] for each in status["workers"])

    await eventually(counted, 3000)

    (pipeline.directory / "go").touch()
    await worker.terminate()
    app.work()
    await app.until_done(reports)
    assert app.calls() == dict.fromkeys(reports, 1)


async def test_lost_connections_are_no_crashes(app, pipeline):
    """Each call ends all of its worker's connections, so that its marks cannot be cleared."""
    await app.declare("""
        @shop.transactional("order.paid")
        def record(events, db):
            note(*events)
            if not os.path.exists("mended"):
                db.execute('''SELECT pg_terminate_backend(pid) FROM pg_stat_activity
                    WHERE application_name = current_setting('application_name')
                    AND datname = current_database() ORDER BY pid = pg_backend_pid()''')
    """)
    ids = await app.queue_up("order.paid", {})
    async with pipeline.channel() as channel:  # It comes as a redelivery.
        await (await (await channel.get_queue("shop.worker")).get()).nack()
    for number in range(4):
        url = make_conninfo(pipeline.settings.database_url, application_name=f"worker {number}")
        pipeline.start("consume", "shop", FANLINE_DATABASE_URL=url)
    await eventually(lambda: len(app.batches()) >= 10)
    (pipeline.directory / "mended").touch()
    await app.until_done(ids)
    await pipeline.until("SELECT count(*) FROM fanline.crash_marks", 0)
    assert await pipeline.depth("posts.dlq") == 0


async def test_workers_that_are_killed_slow_no_batch_down(app, pipeline):
    await app.declare("""
        @shop.transactional("order.paid", batch_size=500)
        def record(events, db):
            note(*events)
            time.sleep(0.1 if os.path.exists("mended") else 999)
    """)
    ids = await app.queue_up("order.paid", *[{}] * 3000)
    for kills in (1, 2):
        worker = app.work()
        await eventually(lambda: len(app.batches()), kills)
        worker.kill()
    (pipeline.directory / "mended").touch()
    app.work()
    await app.until_done(ids)
    assert len(app.batches()) <= 2 + 12 + 3000 // 500


@pytest.mark.parametrize("when", ["handling", "settling"])
async def test_an_event_that_kills_its_worker_dies_alone_within_six(app, pipeline, when):
    await app.declare(f"""
        class Deadly(Exception):
            def __str__(self):
                os._exit(1)

        @shop.transactional("order.paid")
        def record(events, db):
            if any(event.data for event in events):
                {"os._exit(1)" if when == "handling" else "raise Deadly"}
    """)
    ids = [f"order-{n}" for n in range(999)]
    twice = [*ids[:401], *ids[400:]]  # A second copy of it must not start over.
    await app.queue_up("order.paid", *[id_ == ids[400] for id_ in twice], event_ids=twice)
    workers = [app.work()]

    async def restarted_until_dead():
        if not workers[-1].running:
            workers.append(app.work())
        return await pipeline.depth("posts.dlq")

    await eventually(restarted_until_dead, timeout=120)
    assert await app.dead(2) == {ids.pop(400): ("crash", 1)}
    await app.until_done(ids)
    assert len(workers) - 1 <= 6
    assert workers[-1].running

    marks = "SELECT count(*) > 0 FROM fanline.crash_marks WHERE event_id = 'order-400'"
    assert await pipeline.value(marks)
    await pipeline.cli("dlq", "replay", "--all", "--no-wait")
    assert not await pipeline.value(marks)


async def test_no_error_kills_the_worker_that_reports_it(app, pipeline):
    await app.declare("""
        class Evasive(Exception):
            def __getattribute__(self, name):
                raise SystemExit(name)

        class Wordless(BaseException):
            def __str__(self):
                raise KeyboardInterrupt
            def __bool__(self):
                raise ValueError

        ERRORS = [Evasive, Wordless, StopIteration, GeneratorExit, asyncio.CancelledError]

        def fail(event):
            raise ERRORS[event.data]()

        async def fail_async(event):
            fail(event)

        shop.external("a", retry=["50ms"])(fail)
        shop.external("b", retry=["50ms"])(fail_async)
        shop.transactional("c", retry=["50ms"])(lambda events, db: fail(events[0]))
    """)
    ids = [id_ for kind in "abc" for id_ in await app.queue_up(kind, *range(5))]
    worker = app.work()
    assert await app.dead(15, timeout=30) == dict.fromkeys(ids, ("exhausted", 2))
    assert await worker.terminate() == 0


async def test_no_delivery_waits_in_a_worker_until_the_brokers_timeout(app, pipeline):
    """The broker would end the channel after a minute, and look for that once a minute."""
    async with pipeline.management() as api:
        policy = {"pattern": "", "definition": {"consumer-timeout": 60_000}, "apply-to": "queues"}
        (await api.put(f"/api/policies/{pipeline.vhost}/short", json=policy)).raise_for_status()
    await app.declare("""
        @shop.external("order.paid", concurrency=1)
        def tell(event):
            note(event)
            time.sleep(8)
    """)
    ids = await app.queue_up("order.paid", *[{}] * 16)
    worker = app.work()
    await app.until_done(ids, timeout=180)
    assert worker.log.count("Consuming") == 1
    assert app.calls() == dict.fromkeys(ids, 1)
