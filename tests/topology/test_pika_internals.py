import asyncio
import inspect
import random

import pytest
from pika import frame, spec
from pika.adapters.asyncio_connection import AsyncioConnection

from fanline.amqp.connection import connected
from fanline.amqp.pika_internals import Verbatim, verbatim_properties
from fanline.amqp.publisher import Message, Publisher
from fanline.amqp.subscription import Subscription
from fanline.amqp.transport import open_connection
from fanline.errors import ServerAway


async def consume(channel, queue, arrived):
    subscription = Subscription(channel, queue, prefetch=1000)
    await subscription.start(on_delivery=lambda *each: arrived.put_nowait(each))


@pytest.mark.parametrize(
    ("method", "parameter"),
    [
        ("_on_data_available", "data_in"),
        ("_output_marshaled_frames", "marshaled_frames"),
        ("_terminate_stream", "error"),
    ],
)
def test_pika_still_has_the_private_methods(method, parameter):
    signature = inspect.signature(getattr(AsyncioConnection, method))
    assert list(signature.parameters) == ["self", parameter]


def test_pika_still_decodes_properties_with_the_class_in_its_table():
    sent = spec.BasicProperties(headers={"a": 1, "CC": ["x"]}, expiration="5", app_id="shop")
    wire = frame.Header(1, 0, sent).marshal()
    with verbatim_properties():
        received = frame.decode_frame(wire)[1].properties
    assert isinstance(received, Verbatim) and received.encode() == [b"".join(sent.encode())]
    kept = spec.BasicProperties(headers={"a": 1}, app_id="shop")
    assert received.for_republishing((b"CC",)).wire == b"".join(kept.encode())
    assert not isinstance(frame.decode_frame(wire)[1].properties, Verbatim)


async def test_a_plain_delivery_bypasses_pika_and_an_abort_ends_the_channel(pipeline):
    async with open_connection(pipeline.settings) as connection:
        channel, arrived, raw = await connection.channel(), asyncio.Queue(), connection.raw
        await channel.call(channel.raw.queue_declare, "plain", durable=True)
        await consume(channel, "plain", arrived)
        frames, size = raw.frames_received, raw.bytes_received
        channel.publish([("", "plain", b"body", None, None)])
        assert await asyncio.wait_for(arrived.get(), 20) == (1, False, None, b"body")
        assert raw.frames_received == frames and raw.bytes_received > size
        raw.abort()
        assert isinstance(await asyncio.wait_for(channel.ended, 20), ServerAway)


async def test_messages_of_every_shape_arrive_whole_however_the_reads_fall(pipeline):
    chance = random.Random(1)
    sizes = [0, 1, 7, 200, 131_063, 131_064, 131_065, 300_000] + [150] * 300
    chance.shuffle(sizes)
    sent = [
        (chance.choice([None, None, {"n": str(n)}]), chance.randbytes(size))
        for n, size in enumerate(sizes)
    ]
    async with connected(pipeline.settings) as broker, Publisher(pipeline.settings) as publisher:
        await broker.call("queue_declare", "shapes", durable=True)
        messages = [Message("", "shapes", body, headers) for headers, body in sent]
        assert all(await publisher.publish(messages))

        connection = (await broker.channel()).connection.raw
        feed = connection._on_data_available

        def in_pieces(data):
            while data:
                size = chance.choice([1, 3, 50, 900, 20_000])
                feed(data[:size])
                data = data[size:]

        connection._on_data_available = in_pieces
        for redelivered in (False, True):
            arrived = asyncio.Queue()
            channel = await broker.channel()
            await consume(channel, "shapes", arrived)
            got = [await asyncio.wait_for(arrived.get(), 20) for _ in sent]
            assert got == [(tag, redelivered, *each) for tag, each in enumerate(sent, 1)]
            channel.raw.close()
            await channel.ended


async def test_a_body_that_looks_like_a_delivery_stays_a_body(pipeline):
    async with connected(pipeline.settings) as broker, Publisher(pipeline.settings) as publisher:
        await broker.call("queue_declare", "nested", durable=True)
        channel, arrived = await broker.channel(), asyncio.Queue()
        number = channel.raw.channel_number
        inner = [
            frame.Method(number, spec.Basic.Deliver("tag", 99, False, "", "")),
            frame.Header(number, 1, spec.BasicProperties()),
            frame.Body(number, b"x"),
        ]
        body = b"".join(each.marshal() for each in inner) * 5000
        await consume(channel, "nested", arrived)
        await publisher.publish([Message("", "nested", body), Message("", "nested", b"last")])
        assert await asyncio.wait_for(arrived.get(), 20) == (1, False, None, body)
        assert await asyncio.wait_for(arrived.get(), 20) == (2, False, None, b"last")
