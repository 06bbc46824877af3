"""Installations with a database each, on one broker and one Redis database."""

import asyncio
from contextlib import ExitStack

import pytest
import redis

from fanline import emit_async
from fanline.postgres import database
from tests.support import sandbox
from tests.support.pipeline import Pipeline
from tests.support.waiting import eventually

APP = """
import asyncio, pathlib
from fanline import Consumer

shop = Consumer("shop")

@shop.external("order.paid")
async def paid(event):
    if event.data["bad"]:
        raise RuntimeError("It is retried, and dies.")
    pathlib.Path("seen.txt").write_text(event.data["from"])
    while not pathlib.Path("../go").exists():
        await asyncio.sleep(0.05)
"""


@pytest.fixture
def neighbour(pipeline, servers, template_for, tmp_path):
    with ExitStack() as stack:

        def install(name, **settings):
            (tmp_path / name).mkdir()
            template = template_for(servers.urls)
            url = stack.enter_context(sandbox.new_database(servers.urls, template))
            other = Pipeline(pipeline.settings, tmp_path / name)
            stack.callback(other.close)
            other.configure(database_url=url, **settings)
            other.write_app(APP)
            return other

        yield install


async def names_on_broker(pipeline):
    async with pipeline.management() as api:
        lists = [await api.get(f"/api/{kind}/{pipeline.vhost}") for kind in ("queues", "exchanges")]
    names = {row["name"] for answer in lists for row in answer.json()}
    return {name for name in names if name and not name.startswith("amq.")}


def keys_in_redis(pipeline):
    with redis.Redis.from_url(pipeline.settings.redis_url, decode_responses=True) as client:
        return set(client.keys())


async def start_with_the_same_ids(installation):
    name = installation.directory.name
    await installation.declare()
    installation.start("consume", "shop")
    async with database.connection(installation.settings) as db, db.transaction():
        await emit_async(db, "order.paid", {"from": name, "bad": False}, event_id="good")
        await emit_async(db, "order.paid", {"from": name, "bad": True}, event_id="bad")
    await installation.relay_once()


async def assert_kept_to_itself(installation):
    await eventually(lambda: installation.counts("shop"), {"done": 1, "retried": 3, "dead": 1})
    assert (installation.directory / "seen.txt").read_text() == installation.directory.name
    await eventually(lambda: installation.depth(f"{installation.settings.prefix}posts.dlq"), 1)


async def test_a_namespace_is_on_every_exchange_queue_and_key(pipeline, neighbour, tmp_path):
    plain, blue = neighbour("plain"), neighbour("blue", namespace="blue")
    await start_with_the_same_ids(plain)
    usual = await names_on_broker(pipeline)
    await start_with_the_same_ids(blue)
    assert await names_on_broker(pipeline) == usual | {f"blue.{name}" for name in usual}
    await eventually(lambda: keys_in_redis(pipeline), {"lease:shop:good", "blue.lease:shop:good"})

    (tmp_path / "go").touch()
    for each in (plain, blue):
        await assert_kept_to_itself(each)
    done = {"processed:shop:good", "blue.processed:shop:good"}
    await eventually(lambda: keys_in_redis(pipeline), done)
    # Neither takes the other's queues for something of its own that is left over.
    plans = await asyncio.gather(*(e.cli("topology", "plan", "--json") for e in (plain, blue)))
    assert [plan.json for plan in plans] == [[], []]


@pytest.mark.compatibility
async def test_two_virtual_hosts_hide_no_event_from_each_other(neighbour, servers, tmp_path):
    (tmp_path / "go").touch()
    with sandbox.new_vhost(servers.urls) as amqp_url:
        # One after the other, so that the second meets the first one's key in Redis.
        for each in (neighbour("first"), neighbour("second", amqp_url=amqp_url)):
            await start_with_the_same_ids(each)
            await assert_kept_to_itself(each)
