"""One use of everything, to be told on each kind of installation."""

import os
import re
import shutil
from contextlib import contextmanager
from urllib.parse import urlsplit

import httpx
import psycopg
import pytest

from fanline.embedded.state import new_secret
from tests.support import sandbox
from tests.support.waiting import eventually

TRANSACTIONAL_APP = """
from fanline import Consumer, Permanent, emit

shop = Consumer("shop", ordered=True)
RECORD = "INSERT INTO ledger VALUES (%s, %s)"

@shop.transactional("order.paid")
async def paid(events, db):
    for event in events:
        await db.execute(RECORD, ["paid", event.data["order"]])

@shop.transactional("order.packed")
def packed(events, db):
    for event in events:
        db.execute(RECORD, ["packed", event.data["order"]])

@shop.transactional("order.refunded")
async def refunded(events, db):
    if not (await db.execute("SELECT FROM ledger WHERE step = 'allowed'")).rowcount:
        raise Permanent("Refunds are not allowed.")
    await db.execute(RECORD, ["refunded", 0])

@shop.on_dead("order.refunded")
def refused(event, error, db):
    emit(db, "order.refused", {}, key=event.key, delay="50ms", timer="refusal")

@shop.transactional("order.refused", rate="100/s", max_running=1)
def apologise(events, db):
    db.execute(RECORD, ["apologised", 0])

@shop.cron("0 0 1 1 *")
async def stocktaking(run, db):
    await db.execute(RECORD, ["counted", 0])
"""
EXTERNAL_HANDLER = """
@shop.external("order.shipped")
async def shipped(event):
    if event.attempt == 1:
        raise RuntimeError("The first attempt fails.")
    with open("shipped.txt", "a") as file:
        print(event.data["order"], file=file)
"""
LEDGER = "CREATE TABLE public.ledger (step text, order_id integer)"
COUNT = "SELECT count(*) FROM ledger WHERE step = %s"
# psycopg prepares a statement after five runs.
ORDERS = 12


def program(name, remedy):
    found = shutil.which(name) or shutil.which(name, path=f"/usr/sbin{os.pathsep}/usr/local/sbin")
    return found or pytest.fail(f"This test needs {name}. {remedy}", pytrace=False)


@contextmanager
def new_role(urls):
    """Yields the login, as `name:password`, of a role that can do nothing else."""
    name, password = sandbox.fresh_name(), new_secret()
    with psycopg.connect(urls.database, autocommit=True) as admin:
        admin.execute(f"CREATE ROLE {name} LOGIN PASSWORD '{password}'")
        try:
            yield f"{name}:{password}"
        finally:
            admin.execute(f"DROP ROLE {name}")


def with_login(url, login):
    parts = urlsplit(url)
    return parts._replace(netloc=f"{login}@{parts.netloc.rpartition('@')[2]}").geturl()


async def tell(pipeline):
    """Needs the table `ledger`. Returns the process of `fanline up`, which has ended."""
    external = pipeline.settings.has_redis
    pipeline.write_app(TRANSACTIONAL_APP + (EXTERNAL_HANDLER if external else ""))
    pipeline.configure(app=(*pipeline.settings.app, "timeline"))
    up = pipeline.start("up", "--port", "0")
    await up.logged("Servers    those of the URL settings")

    for order in range(ORDERS):
        for step in ("paid", "packed"):
            await pipeline.emit(f"order.{step}", {"order": order})
        for step in ("paid", "packed"):
            await pipeline.until(COUNT, order + 1, [step])
    if external:
        shipped = pipeline.directory / "shipped.txt"
        shipped.touch()
        await pipeline.emit("order.shipped", *({"order": order} for order in range(ORDERS)))
        await eventually(lambda: sorted(map(int, shipped.read_text().split())), [*range(ORDERS)])

    await pipeline.emit("order.refunded", {}, key="order:0")
    await pipeline.until("SELECT state FROM fanline.dead_letters", "open")
    await pipeline.until("SELECT count(blocker) FROM fanline.gates", 1)
    await pipeline.rows("INSERT INTO ledger VALUES ('allowed', 0)")
    await pipeline.cli("dlq", "replay", "--all", "--yes")
    for step in ("refunded", "apologised"):
        await pipeline.until(COUNT, 1, [step])

    await pipeline.cli("jobs", "run", "stocktaking", "--wait")
    assert await pipeline.value(COUNT, ["counted"]) == 1

    (pipeline.directory / "follows.csv").write_text("follower_id,followee_id\n2,1\n3,1\n")
    assert (await pipeline.cli("import", "follows", "follows.csv", "--json")).json["imported"] == 2
    url = re.search(r"API +(\S+)", up.log)[1]
    async with httpx.AsyncClient(base_url=url, trust_env=False, timeout=60) as api:
        for _ in range(ORDERS):
            (await api.post("/posts", json={"author_id": 1, "body": "hello"})).raise_for_status()
        await pipeline.until("SELECT count(*) FROM fanline.timeline_entries", 3 * ORDERS)
        assert len((await api.get("/users/3/timeline")).json()["posts"]) == ORDERS
        (await api.get("/readyz")).raise_for_status()

    findings = (await pipeline.cli("doctor", "--json")).json
    # The room on a server that the tests share is not this installation's.
    worries = [f for f in findings if f["status"] != "ok" and f["check"] != "postgres.connections"]
    assert worries == []
    assert "shop" in (await pipeline.cli("status")).out
    await pipeline.cli("audit")

    assert await up.terminate() == 0
    trouble = "prepared statement|permission denied|certificate|without Redis|Traceback|exited"
    assert re.findall(f".*(?:{trouble}).*", up.log) == []
    return up
