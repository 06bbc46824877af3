import asyncio
import logging
from urllib.parse import urlsplit

import pytest

from fanline.amqp import transport
from fanline.amqp.connection import connected
from fanline.amqp.entities import Binding, Exchange, Queue
from fanline.amqp.subscription import subscribed
from fanline.errors import ServerAway
from fanline.settings import Settings
from tests.support.waiting import eventually


async def test_any_name_works_and_a_refusal_fails_only_its_own_call(pipeline):
    exchange, queue = Exchange("größe" * 30), Queue("ü*" * 80, {"x-message-ttl": 70_000})
    async with connected(pipeline.settings) as broker:
        assert [await broker.declare(each) for each in (exchange, queue)] == [None, None]
        await broker.bind(Binding(exchange.name, queue.name))
        found = await asyncio.gather(*map(broker.inspect, ["absent", queue.name] * 10))
        assert found == [None, (0, 0)] * 10
        assert await broker.inspect(queue.name, wait_for_leader=True) == (0, 0)


@pytest.mark.parametrize(
    ("fault", "cause"), [("password", "ACCESS_REFUSED"), ("vhost", "virtual host 'absent'")]
)
async def test_a_refused_login_is_explained_without_the_password(pipeline, caplog, fault, cause):
    caplog.set_level(logging.DEBUG)
    url = urlsplit(pipeline.settings.amqp_urls[0])
    if fault == "password":
        url = url._replace(netloc=url.netloc.replace(f":{url.password}@", ":hunter2@"))
    else:
        url = url._replace(path="/absent")
    with pytest.raises(ServerAway, match=f"Cannot reach RabbitMQ.*{cause}") as refused:
        async with connected(Settings.model_construct(amqp_url=url.geturl())):
            pass
    assert url.password not in str(refused.value) + caplog.text


async def test_a_silent_node_is_passed_over_and_a_silent_call_ends(pipeline, monkeypatch):
    for deadline in ("CONNECT_SECONDS", "ANSWER_SECONDS", "CLOSE_SECONDS"):
        monkeypatch.setattr(transport, deadline, 1)
    real, answering, writers = urlsplit(pipeline.settings.amqp_urls[0]), False, []

    async def pump(reader, writer):
        while data := await reader.read(65536):
            if answering:
                writer.write(data)

    async def forward(reader, writer):
        upstream = await asyncio.open_connection(real.hostname, real.port)
        writers.extend([writer, upstream[1]])
        await asyncio.gather(
            pump(reader, upstream[1]), pump(upstream[0], writer), return_exceptions=True
        )

    proxy = await asyncio.start_server(forward, "127.0.0.1", 0)
    login, port = real.netloc.rpartition("@")[0], proxy.sockets[0].getsockname()[1]
    proxied = real._replace(netloc=f"{login}@127.0.0.1:{port}").geturl()
    try:
        both = Settings.model_construct(amqp_url=f"{proxied},{real.geturl()}")
        async with connected(both) as broker:
            assert broker.node.port == real.port
        answering = True
        async with connected(Settings.model_construct(amqp_url=proxied)) as broker:
            assert await broker.inspect("absent") is None
            answering = False
            with pytest.raises(ServerAway, match="no answer in 1 s"):
                await broker.inspect("absent")
    finally:
        for each in (proxy, *writers):
            each.close()


async def test_every_call_on_a_connection_that_the_broker_closed_says_so(installation, pipeline):
    async with connected(pipeline.settings) as broker:
        await broker.declare(Queue("q"))
        await installation.http("DELETE", "vhosts")
        await installation.http("PUT", "vhosts")
        for _ in range(2):
            with pytest.raises(ServerAway, match="Cannot reach RabbitMQ"):
                await broker.inspect("q")


async def test_a_subscription_returns_what_it_did_not_ack_and_notices_a_deletion(pipeline):
    async with connected(pipeline.settings) as broker:
        await broker.declare(Queue("q"))
        await pipeline.publish(b"1", b"2", exchange="", key="q")
        async with subscribed(broker, "q", prefetch=10) as source:
            await eventually(lambda: len(source.received), 2)
            source.ack(source.received[0].tag)
        with pytest.raises(ServerAway, match="cancelled the consumer of q"):
            async with subscribed(broker, "q", prefetch=10) as source:
                assert await source.wait(20) and source.received.popleft().body == b"2"
                await broker.delete(Queue("q"))
                await source.wait(20)


async def test_the_clients_integer_types_differ_but_the_broker_takes_them_as_equal(pipeline):
    """Earlier releases declared their queues through pika."""
    async with connected(pipeline.settings) as broker:
        channel = await broker.channel()
        for ttl in (100, 200, 32_000, 60_000, 3_000_000_000, 315_360_000_000):
            queue = Queue(str(ttl), {"x-message-ttl": ttl})
            options = {"durable": True, "arguments": queue.arguments}
            await channel.call(channel.raw.queue_declare, queue.name, **options)
            assert await broker.declare(queue) is None
