"""With the manual's permissions two services work together, and can do each other no harm."""

import secrets
import shlex
from urllib.parse import urlsplit

import aio_pika
import pytest

from tests.docs.manual import ROOT
from tests.services.estate import TAKES_ORDERS

MANUAL = (ROOT / "docs/how-to/services.md").read_text().splitlines()
[COMMAND] = [line for line in MANUAL if line.startswith("rabbitmqctl set_permissions shop")]
FAILS_ONCE = """
@app.transactional("order.paid", source="shop")
async def record(events, db):
    if events[0].attempt == 1:
        raise KeyError("once")
    await note(events, db)
"""


@pytest.fixture
async def confine(pipeline):
    users, password = [], secrets.token_hex(8)

    async def to_its_own(service):
        own = service.pipeline
        users.append(user := f"user_{secrets.token_hex(4)}")
        patterns = shlex.split(COMMAND.replace("shop", own.settings.namespace))[3:]
        rights = dict(zip(("configure", "write", "read"), patterns, strict=True))
        (
            await api.put(f"/api/users/{user}", json={"password": password, "tags": ""})
        ).raise_for_status()
        (await api.put(f"/api/permissions/{own.vhost}/{user}", json=rights)).raise_for_status()
        url = urlsplit(own.settings.amqp_url)
        login = url._replace(netloc=f"{user}:{password}@{url.netloc.rpartition('@')[2]}")
        own.configure(amqp_url=login.geturl(), management_url="")
        return service

    async with pipeline.management() as api:
        yield to_its_own
        for user in users:
            await api.delete(f"/api/users/{user}")


async def test_confined_services_work_and_cannot_read_or_forge(service, confine):
    shop = await confine(await service("shop"))
    billing = await confine(await service("billing", FAILS_ONCE))
    other = await confine(await service("other", TAKES_ORDERS))
    await shop.start("app")
    await billing.start("app")
    await other.pipeline.declare()
    await shop.until_subscribed()
    ids = await shop.emit("order.paid", 1, vip=True)

    assert await billing.seen(1, "id, vip") == [(ids[0], True)]
    await billing.cli("topology", "check")
    await billing.cli("doctor")

    async def bind(channel, exchange):
        await (await channel.get_queue("other.app.worker", ensure=False)).bind(exchange)

    async def read(channel, queue):
        await (await channel.get_queue(queue, ensure=False)).get(fail=False)

    async def write(channel, name):
        exchange = await channel.get_exchange(name, ensure=False)
        await exchange.publish(aio_pika.Message(b"{}"), "billing.posts.from.shop")

    forbidden = {
        bind: ("shop.posts", "shop.posts.to.billing", "billing.posts"),
        read: ("shop.app.worker", "billing.posts.from.shop", "shop.posts.subscribers"),
        write: ("", "shop.posts", "shop.posts.to.billing", "billing.posts.to.shop"),
    }
    for attempt, names in forbidden.items():
        for name in names:
            async with other.pipeline.channel() as channel:
                with pytest.raises(aio_pika.exceptions.ChannelClosed, match="ACCESS_REFUSED"):
                    await attempt(channel, name)

    # Anybody may knock, and a receipt that comes that way must not pass for a subscriber's.
    receipt = b"""{"version": 1, "now": "2026-01-01T00:00:00Z", "types": {}, "stored": "x",
                   "idle": true, "service": "billing"}"""
    await other.pipeline.publish(receipt, b"\xff", exchange="shop.posts.knock", key="receipt")
    await shop.relay.logged("A subscriber is not understood")
    assert await shop.rows("SELECT name FROM fanline.subscribers") == [("billing",)]
