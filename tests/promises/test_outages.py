"""An outage dead-letters nothing, and an event that fails by itself still dies."""

import pytest

from tests.support.dependency import closed_port
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

EXTERNAL = """
    @shop.external("order.paid")
    def tell(event):
        note(event)
        requests.get(event.data or WEB, timeout=0.5).raise_for_status()
"""
TRANSACTIONAL = """
    @shop.transactional("order.paid")
    def tell(events, db):
        note(*events)
        for event in events:
            requests.get(event.data or WEB, timeout=0.5).raise_for_status()
"""
BOTH = pytest.mark.parametrize("source", [EXTERNAL, TRANSACTIONAL], ids=["external", "batch"])
PROBED = "SELECT breaker_probes >= 1 FROM fanline.consumers"


@pytest.mark.parametrize(
    ("source", "fault"),
    [(EXTERNAL, 500), (TRANSACTIONAL, "hang"), (TRANSACTIONAL, 503)],
    ids=["external 500", "batch hang", "batch 503"],
)
async def test_a_dependency_that_fails_on_everything(app, pipeline, web, source, fault):
    web.fault = fault
    await app.declare(source)
    ids = await app.queue_up("order.paid", *[""] * 100)
    app.work()
    await pipeline.until(PROBED, True)
    web.fault = None
    await app.until_done(ids)
    assert await pipeline.depth("posts.dlq") == 0
    await eventually(app.is_breaker_open, False)


async def test_events_that_come_slower_than_their_retries_end(app, pipeline, web):
    """The first has no other to judge by. It speaks for the next, also to a new worker."""
    pipeline.configure(retry_delays=("20ms",) * 6)
    web.fault = "drop"
    await app.declare(EXTERNAL)
    (first,) = await app.queue_up("order.paid", "")
    worker = app.work()
    await eventually(lambda: pipeline.depth("posts.dlq"), 1)
    await worker.terminate()

    (second,) = await app.queue_up("order.paid", "")
    app.work()
    await eventually(lambda: app.calls()[second] > 20)
    web.fault = None
    await app.until_done([second])
    assert await app.dead(1) == {first: ("exhausted", 7)}
    *retries, (attempt, outcome, times, error, next_try) = await app.attempts(second)
    assert [row[:3] for row in retries] == [(n, "retried", 1) for n in range(1, 7)]
    assert (attempt, outcome, times > 10, bool(next_try)) == (7, "parked", True, True)
    assert error.startswith("ConnectionError")


@BOTH
async def test_events_that_alone_meet_a_500_or_a_timeout_die(app, pipeline, web, source):
    await app.declare(source)
    bad, good = [], []
    for fault in ("hang", *["500"] * 8):
        first, *others = await app.queue_up("order.paid", f"{web.url}/as/{fault}", "", "", "")
        bad, good = [*bad, first], good + others
    app.work()
    assert await app.dead(9) == dict.fromkeys(bad, ("exhausted", 7))
    await app.until_done(good)
    assert await pipeline.value("SELECT breaker_error FROM fanline.consumers") is None


async def test_all_the_events_of_a_handler_with_a_bug_die(app, pipeline):
    await app.declare("""
        @shop.external("order.paid")
        def tell(event):
            try:
                requests.get(event.data)
            except requests.ConnectionError:
                {}["fallback"]

        @shop.external("order.sent")
        async def send(event):
            async def refuse():
                raise Permanent("No such address.")
            async with asyncio.TaskGroup() as group:
                group.create_task(refuse())
    """)
    buggy = await app.queue_up("order.paid", *[f"http://127.0.0.1:{closed_port()}"] * 20)
    (refused,) = await app.queue_up("order.sent", {})
    app.work()
    expected = dict.fromkeys(buggy, ("exhausted", 7)) | {refused: ("permanent", 1)}
    assert await app.dead(21) == expected
    assert (await app.attempts(refused))[0][3] == "Permanent: No such address."


@BOTH
async def test_a_dead_destination_holds_up_no_other(app, pipeline, source):
    await app.declare(source)
    await pipeline.run("shop")
    gone, good = f"http://127.0.0.1:{closed_port()}", []
    for _ in range(12):
        await pipeline.emit("order.paid", gone)
        good += await pipeline.emit("order.paid", *[""] * 4)
        await app.until_done(good)
    assert await pipeline.value("SELECT breaker_error FROM fanline.consumers") is None
    assert await pipeline.depth("posts.dlq") == 0


async def test_probes_get_past_a_run_of_events_for_a_dead_destination(app, pipeline):
    await app.declare(EXTERNAL.replace('paid"', 'paid", concurrency=1'))
    await app.queue_up("order.paid", *[f"http://127.0.0.1:{closed_port()}"] * 10)
    good = await app.queue_up("order.paid", *[""] * 50)
    app.work()
    await eventually(app.is_breaker_open)
    await app.until_done(good)


async def test_one_handlers_outage_stops_no_other(app, pipeline, web):
    web.fault = 503
    await app.declare(EXTERNAL + '    shop.external("order.sent")(lambda event: None)')
    waiting = await app.queue_up("order.paid", *[""] * 500)
    others = await app.queue_up("order.sent", *[""] * 50)
    app.work()
    await app.until_done(others)
    assert await app.is_breaker_open()
    web.fault = None
    await app.until_done(waiting)
    assert await pipeline.value("SELECT count(*) FROM fanline.held") == 0


async def test_a_rate_limit_kills_nothing(app, pipeline, web):
    web.fault = "limit"
    await app.declare("""
        @shop.external("order.paid", retry=["50ms"])
        def tell(event):
            if requests.get(WEB).status_code == 429:
                raise RetryAfter(0.1)
    """)
    ids = await app.queue_up("order.paid", *[""] * 8)
    app.work()
    await app.until_done(ids)


async def test_a_read_only_spell_leaves_no_connection_behind(app, pipeline, db, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", pipeline.settings.database_url)
    await app.declare("""
        from sqlalchemy import create_engine
        url = os.environ["DATABASE_URL"].replace("postgresql:", "postgresql+psycopg:")
        engine = create_engine(url)

        shop.transactional("plain")(lambda events, db: None)
        shop.transactional("orm", orm=engine)(lambda events, db: None)

        @shop.lifespan
        async def forget_connections(pool):
            engine.dispose()
            yield
    """)
    worker = app.work()
    await worker.logged("Consuming")
    await db.execute(f"ALTER DATABASE {db.info.dbname} SET default_transaction_read_only = on")
    await pipeline.publish(*({"event_id": t, "event_type": t, "data": 1} for t in ("plain", "orm")))
    failed = "SELECT count(DISTINCT event_id) = 2 FROM fanline.attempts WHERE error ~ 'read-only'"
    await pipeline.until(failed, True)
    await db.execute(f"ALTER DATABASE {db.info.dbname} RESET default_transaction_read_only")
    await app.until_done(["plain", "orm"])
