"""Middleware and headers, and the manual's recipes with the real libraries."""

import json
from urllib.parse import urlsplit

import pytest

from fanline import Consumer, Permanent
from fanline.testing import make_event, run_event
from tests.docs.manual import page
from tests.support.sentry import sentry_collector
from tests.support.waiting import eventually

BY_THE_LOG, SENTRY, REQUEST_ID, TENANT = page("docs/how-to/middleware.md").blocks("py")


def lines(pipeline, name):
    file = pipeline.directory / name
    return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []


@pytest.mark.slow
async def test_it_wraps_every_kind_of_call_in_its_thread_and_context(app, pipeline):
    await app.declare("""
        import contextvars, json, threading
        outer, left = contextvars.ContextVar("outer"), contextvars.ContextVar("left", default=0)

        def see(*_):
            seen = [*outer.get(), threading.get_ident(), left.get()]
            left.set(1)
            print(json.dumps(seen), file=open("seen", "a"))

        async def see_async(*_):
            see()

        shop.external("a")(lambda event: see())
        shop.transactional("b", batch_size=1)(lambda events, db: see())
        @shop.external("c")
        async def c(event): see()
        @shop.transactional("d", batch_size=1)
        async def d(events, db): see()
        @shop.cron("0 0 1 1 *")
        def e(run): see()
        @shop.cron("0 0 1 1 *")
        async def f(run, db): see()

        @shop.middleware
        def scope(call):
            outer.set([call.events[0].event_type[-1], call.db is not None, threading.get_ident()])
            yield
    """)
    ids = [id_ for kind in "abcd" for id_ in await app.queue_up(kind, 1, 2, 3)]
    pipeline.start("relay")
    app.work()
    for job in "ef":
        await pipeline.cli("jobs", "run", job, "--wait")
    await app.until_done(ids)
    seen = lines(pipeline, "seen")
    assert {(kind, has_db) for kind, has_db, *_ in seen} == {(k, k in "bdf") for k in "abcdef"}
    assert [row for row in seen if row[2] != row[3] or row[4]] == []


def test_the_first_is_outermost_and_none_swallows_an_error():
    shop, order = Consumer("shop"), []

    @shop.external("order.paid")
    def refuse(event):
        raise Permanent(event.headers["why"])

    for name in ("first", "second"):

        @shop.middleware
        def swallow(call, name=name):
            order.append((name, call.consumer, call.handler.rpartition(".")[2]))
            try:
                yield
            except Permanent:
                order.append(name)

    result = run_event(shop, make_event("order.paid", {}, headers={"why": "No stock."}))
    assert (result.outcome, str(result.error)) == ("dead", "No stock.")
    assert order == [("first", "shop", "refuse"), ("second", "shop", "refuse"), "second"]


def test_what_is_no_middleware_is_refused_at_import():
    async def asynchronous(call):
        yield

    def without_call():
        yield

    for wrong in (asynchronous, without_call, lambda call: None):
        with pytest.raises(ValueError, match="Write `def"):
            Consumer("shop").middleware(wrong)


@pytest.mark.parametrize(
    "headers", [{"CC": "a"}, {"fanline-death": ""}, {"a": 1}, {"a": "\0"}, {"a": "x" * 4090}, ["a"]]
)
def test_a_wrong_header_is_refused(headers):
    with pytest.raises(ValueError, match="header"):
        make_event("order.paid", {}, headers=headers)


@pytest.mark.slow
async def test_headers_outlast_retries_a_death_a_replay_and_a_rewind(app, pipeline):
    await app.declare("""
        import json

        @shop.external("order.paid", retry=["50ms"])
        def tell(event):
            with open("seen", "a") as file:
                file.write(json.dumps([event.event_id, event.headers]) + "\\n")
            assert os.path.exists("mended")
    """)
    headers = {"tenant": "ünï", "empty": ""} | {f"h{n}": "x" * 90 for n in range(40)}
    ids = await pipeline.emit("order.paid", {}, "x" * 2_000_000, headers=headers)
    insert = """
        INSERT INTO fanline.outbox (event_id, event_type, payload, headers)
        VALUES ('sql', 'order.paid', '1', %s)
    """
    await pipeline.rows(insert, [json.dumps(headers | {"fanline-journey": "", "CC": "shop"})])
    await pipeline.run("shop")
    await app.dead(3)
    (pipeline.directory / "mended").touch()
    await pipeline.cli("dlq", "replay", "--all")
    await pipeline.cli("rewind", "shop", "--since", "1h", "--reprocess", "--yes")
    await eventually(lambda: len(lines(pipeline, "seen")), 12)
    assert sorted(lines(pipeline, "seen")) == sorted([id_, headers] for id_ in [*ids, "sql"] * 4)


FAILING = """
@shop.transactional("order.paid", retry=["50ms", "50ms"])
def record(events, db):
    for event in events:
        if not event.data["n"]:
            raise ZeroDivisionError(event.data["token"])
"""


@pytest.mark.slow
@pytest.mark.parametrize("setup", [BY_THE_LOG, SENTRY], ids=["log", "middleware"])
async def test_sentry_gets_one_event_for_a_failure(app, pipeline, setup):
    await app.declare(FAILING)
    source = pipeline.directory / "app.py"
    source.write_text(f"{source.read_text()}\n{setup}")
    bad, *good = await app.queue_up("order.paid", *({"n": n, "token": "t0k3n"} for n in range(21)))
    with sentry_collector() as (dsn, events):
        worker = pipeline.start("consume", "shop", SENTRY_DSN=dsn)
        await app.dead(1)
        await app.until_done(good)
        await worker.terminate()
    [event] = events
    error = event["exception"]["values"][-1]
    assert error["type"] == "ZeroDivisionError"
    assert error["value"] == ("t0k3n" if setup == SENTRY else "[masked]")
    assert error["stacktrace"]["frames"][-1]["function"] == "record"
    assert (event.get("tags", {}) | event["extra"])["event_id"] == bad
    assert urlsplit(pipeline.settings.database_url).password not in json.dumps(event)


@pytest.mark.slow
async def test_the_request_id_reaches_the_apps_own_structlog(app, pipeline):
    await app.declare("""
        @shop.external("order.paid")
        def tell(event):
            structlog.get_logger().info("told", number=event.data)
    """)
    own = """structlog.configure(
        [structlog.contextvars.merge_contextvars, structlog.processors.JSONRenderer()],
        logger_factory=structlog.WriteLoggerFactory(open("own.log", "a")))"""
    source = pipeline.directory / "app.py"
    source.write_text(f"{source.read_text()}\n{REQUEST_ID}\n{own}")
    ids = [(await app.queue_up("order.paid", n, headers={"request_id": f"r{n}"}))[0] for n in "123"]
    app.work()
    await app.until_done(ids)
    logged = {(line["number"], line["request_id"]) for line in lines(pipeline, "own.log")}
    assert logged == {("1", "r1"), ("2", "r2"), ("3", "r3")}


@pytest.mark.slow
async def test_each_tenants_rows_go_to_its_schema(app, pipeline):
    await app.declare(f"""{TENANT}
@shop.transactional("order.paid", batch_size=1)
def record(events, db):
    db.execute("INSERT INTO effects VALUES (%s)", [events[0].event_id])
""")
    ids = {}
    for tenant in ("acme", "Big Co"):
        await pipeline.rows(f'CREATE SCHEMA "{tenant}" CREATE TABLE effects (event_id text)')
        ids[tenant] = await app.queue_up("order.paid", 1, 2, headers={"tenant": tenant})
    app.work()
    for tenant, own in ids.items():
        await pipeline.until(f'SELECT array_agg(event_id) FROM "{tenant}".effects', own)
