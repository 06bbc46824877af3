"""The manual's two producers that are not Python."""

import asyncio
import re
import subprocess

import pytest

from tests.compatibility import story
from tests.compatibility.test_roles import MANUAL, psql

AMQPLIB = "amqplib@2.4.4"
NEEDS_NODE = "Install Node.js 18 or later, with npm."
APP = """
from psycopg.types.json import Jsonb
from fanline import Consumer

billing = Consumer("billing")

@billing.transactional("order.paid")
async def record(events, db):
    for event in events:
        await db.execute("INSERT INTO seen VALUES (%s, %s)", [event.event_id, Jsonb(event.data)])
"""


def example(language, start):
    [code] = re.findall(f"```{language}\n({start}.*?)```", MANUAL.read_text(), re.DOTALL)
    return code


@pytest.fixture
async def billing(pipeline):
    await pipeline.rows("CREATE TABLE seen (event_id text, data jsonb)")
    pipeline.write_app(APP)
    await pipeline.declare()
    pipeline.start("consume", "billing")


async def assert_handled_once(pipeline):
    await pipeline.until("SELECT sum(count) FROM fanline.outcome_counts", 2)
    assert await pipeline.counts("billing") == {"done": 1, "duplicate": 1}
    assert await pipeline.rows("SELECT * FROM seen") == [("order-7-paid", {"order_id": 7})]


async def test_the_sql_insert(pipeline, billing):
    insert = example("sql", "INSERT")
    rolled_back = f"BEGIN; {insert.replace('7', '8')} ROLLBACK;"
    psql(pipeline.settings.database_url, rolled_back + insert + insert)
    await pipeline.relay_once()
    await assert_handled_once(pipeline)


async def test_the_sql_timer(pipeline, db):
    setting, _, cancelling = example("sql", "--").rpartition("SELECT")
    await db.execute(setting)
    assert await pipeline.rows("SELECT key, timer FROM fanline.outbox") == [("order:7", "remind:7")]
    assert await pipeline.value(f"SELECT {cancelling}") is True


@pytest.mark.compatibility
async def test_node_straight_to_the_exchange(pipeline, billing, tmp_path):
    node, npm = (story.program(name, NEEDS_NODE) for name in ("node", "npm"))
    (tmp_path / "publish.mjs").write_text(example("js", "import"))
    install = [npm, "install", "--prefix", ".", "--ignore-scripts", "--no-audit", AMQPLIB]
    for command in (install, [node, "publish.mjs"], [node, "publish.mjs"]):
        await asyncio.to_thread(
            subprocess.run, command, cwd=tmp_path, env=pipeline.environment, check=True, timeout=120
        )
    await assert_handled_once(pipeline)
