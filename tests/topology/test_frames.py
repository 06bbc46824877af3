import asyncio
import random

from pika import frame, spec

from fanline.amqp.connection import connected
from fanline.amqp.publisher import Message, Publisher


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

        feed = broker.raw._on_data_available

        def in_pieces(data):
            while data:
                size = chance.choice([1, 3, 50, 900, 20_000])
                feed(data[:size])
                data = data[size:]

        broker.raw._on_data_available = in_pieces
        for redelivered in (False, True):
            arrived = asyncio.Queue()
            channel = await broker.channel()
            await channel.consume("shapes", lambda *each, to=arrived: to.put_nowait(each))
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
        await channel.consume("nested", lambda *each: arrived.put_nowait(each))
        await publisher.publish([Message("", "nested", body), Message("", "nested", b"last")])
        assert await asyncio.wait_for(arrived.get(), 20) == (1, False, None, body)
        assert await asyncio.wait_for(arrived.get(), 20) == (2, False, None, b"last")
