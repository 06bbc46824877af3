"""Failures at their real length, with default settings."""

import asyncio
import logging
import time
from contextlib import ExitStack

import psycopg
import pytest

from fanline.settings import Settings
from tests.support.dependency import Dependency, closed_port

pytestmark = [pytest.mark.soak, pytest.mark.timeout(1200)]
log = logging.getLogger(__name__)

OUTAGE_SECONDS = 300
SHAPES = """
    import smtplib, socket, urllib.request
    import aiohttp, httpx

    client = httpx.AsyncClient(timeout=2, verify=False)
    system_resolver = socket.getaddrinfo

    def resolve(host, *arguments, **options):
        if host == "rates.test" and not os.path.exists("mended"):
            raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")
        return system_resolver("127.0.0.1" if host == "rates.test" else host, *arguments, **options)

    socket.getaddrinfo = resolve

    def status_503(event):
        requests.get(f"http://127.0.0.1:{event.data}", timeout=5).raise_for_status()

    async def read_timeout(event):
        await client.get(f"http://127.0.0.1:{event.data}")

    async def dropped(event):
        async with aiohttp.request("POST", f"http://127.0.0.1:{event.data}"):
            pass

    def smtp_421(event):
        with smtplib.SMTP("127.0.0.1", event.data, "shop", timeout=5) as smtp:
            smtp.sendmail("shop@example.com", "ada@example.com", "Shipped")

    def eai_again(event):
        urllib.request.urlopen(f"http://rates.test:{event.data}", timeout=5).close()

    def lock_timeout(events, db):
        db.execute("SET LOCAL lock_timeout = '2s'")
        db.execute("INSERT INTO effects SELECT unnest(%s::text[])", [[e.event_id for e in events]])

    del shop
    for handler in (status_503, read_timeout, dropped, smtp_421, eai_again, lock_timeout):
        consumer = globals()[f"for_{handler.__name__}"] = Consumer(handler.__name__)
        kind = consumer.transactional if handler is lock_timeout else consumer.external
        kind(handler.__name__)(handler)
"""
FAULTS = {"status_503": 503, "read_timeout": "hang", "dropped": "drop", "smtp_421": 421}
FAULTS |= {"eai_again": None, "lock_timeout": None}


@pytest.fixture(autouse=True)
def _defaults(app, pipeline, caplog):
    caplog.set_level(logging.INFO, __name__)
    pipeline.configure(retry_delays=Settings.model_construct().retry_delays)


async def seconds_from_now(step, count):
    """Paces traffic: it yields `count` times, `step` seconds apart."""
    began = time.monotonic()
    for number in range(count):
        yield number
        await asyncio.sleep(began + (number + 1) * step - time.monotonic())


@pytest.mark.parametrize(
    ("step", "events"), [(1, 100), (60, 1)], ids=["100 a second", "1 a minute"]
)
async def test_an_outage_in_each_shape(app, pipeline, step, events):
    await app.declare(SHAPES)
    with ExitStack() as stack:
        servers = {}
        for name, fault in FAULTS.items():
            servers[name] = stack.enter_context(Dependency("smtp" if fault == 421 else "http"))
            servers[name].fault = fault
        blocker = stack.enter_context(psycopg.connect(pipeline.settings.database_url))
        blocker.execute("LOCK effects")
        for worker in await pipeline.run(*FAULTS):
            await worker.logged("Consuming")

        ids = {name: [] for name in FAULTS}
        async for number in seconds_from_now(step, OUTAGE_SECONDS // step):
            # Thinner after a minute, or the loopback servers would take longer than the outage.
            count = events if number * step < 60 else 1
            for name, server in servers.items():
                ids[name] += await pipeline.emit(name, *[server.port] * count)
        rows = await pipeline.value("SELECT count(*) FROM fanline.attempts")
        for server in servers.values():
            server.fault = None
        blocker.rollback()
        (pipeline.directory / "mended").touch()

        mended = time.monotonic()
        for name, own in ids.items():
            done = "SELECT count(*) FROM fanline.inbox WHERE consumer = %s"
            await pipeline.until(done, len(own), [name], timeout=600)
    assert await pipeline.depth("posts.dlq") == 0
    assert await pipeline.value("SELECT count(*) FROM effects") == len(ids["lock_timeout"])
    assert all(process.running for process in pipeline.processes)
    total, seconds = sum(map(len, ids.values())), time.monotonic() - mended
    log.info("%d events, %d rows of attempts, all done %.0f s after the end", total, rows, seconds)


WEBHOOKS = """
    @shop.external("order.paid")
    def tell(event):
        reply = requests.get(event.data, timeout=2)
        if reply.status_code == 429 and not reply.headers.get("Retry-After"):
            raise RetryAfter(1)
        reply.raise_for_status()
"""
SLOWEST = """
    SELECT extract(epoch FROM max(done_at - occurred_at))::float
    FROM fanline.inbox JOIN fanline.event_log USING (event_id) WHERE event_id = ANY(%s)
"""


async def test_dead_destinations_and_rate_limits(app, pipeline, web):
    await app.declare(WEBHOOKS)
    (worker,) = await pipeline.run("shop")
    await worker.logged("Consuming")
    gone, good = f"http://127.0.0.1:{closed_port()}", []

    bad = await pipeline.emit("order.paid", f"{web.url}/as/500", f"{web.url}/as/hang")
    async for number in seconds_from_now(0.2, 500):
        ids = await pipeline.emit("order.paid", web.url if number % 5 else gone)
        good += ids if number % 5 else []
    await app.until_done(good)
    assert await pipeline.value("SELECT breaker_error FROM fanline.consumers") is None
    assert await app.dead(2) == dict.fromkeys(bad, ("exhausted", 7))
    log.info("One in five refused: the slowest took %.1f s", await pipeline.value(SLOWEST, [good]))

    await pipeline.emit("order.paid", *[gone] * 200)
    good = await pipeline.emit("order.paid", *[web.url] * 300)
    await app.until_done(good, timeout=120)
    log.info("300 behind 200 refused: %.0f s", await pipeline.value(SLOWEST, [good]))

    for web.retry_after in (None, "1"):
        limited = await pipeline.emit("order.paid", *[f"{web.url}/as/limit"] * 100)
        await app.until_done(limited, timeout=300)
        log.info("100 at 2 a second: %.0f s", await pipeline.value(SLOWEST, [limited]))
    assert await pipeline.depth("posts.dlq") == 0
