"""Plain RabbitMQ in and out, with the clients that other teams use."""

import asyncio
import subprocess
from datetime import UTC, datetime

import aio_pika
import kombu
import pytest
from cloudevents.core.bindings import amqp, rabbitmq
from cloudevents.core.v1.event import CloudEvent
from faststream.rabbit import ExchangeType, RabbitBroker, RabbitExchange, RabbitQueue

from tests.compatibility import story
from tests.compatibility.test_other_languages import AMQPLIB, NEEDS_NODE
from tests.support.waiting import eventually

READS = 'app.transactional("stock.low", source=Exchange("warehouse", keys=["cloud.#"]))(note)'
FORWARDS = 'app.forward("order.paid", "order.lost", to=Exchange("shop"))'
WAREHOUSE = RabbitExchange("warehouse", ExchangeType.TOPIC, durable=True)
AT = datetime(2026, 3, 1, 12, tzinfo=UTC)
NODE = """
import { connect } from "amqplib";

const connection = await connect(process.env.FANLINE_AMQP_URL);
const channel = await connection.createConfirmChannel();
const got = await channel.get("theirs", { noAck: true });
const options = { messageId: got.properties.messageId, timestamp: Date.now() };
channel.publish("warehouse", "stock.low", got.content, options);
await channel.waitForConfirms();
await connection.close();
"""


async def declare(service, exchange, queue=None):
    async with service.pipeline.channel() as channel:
        await channel.declare_exchange(exchange, "topic", durable=True)
        if queue:
            await (await channel.declare_queue(queue, durable=True)).bind(exchange, "order.paid")


async def publish(service, body, key="stock.low", **properties):
    async with service.pipeline.channel() as channel:
        exchange = await channel.get_exchange("warehouse")
        await exchange.publish(aio_pika.Message(body, **properties), key)


async def test_any_publisher_is_read_once_for_each_id(service):
    stock = await service("", READS)
    await declare(stock, "warehouse")
    await stock.pipeline.declare()
    url = stock.pipeline.settings.amqp_url

    with kombu.Connection(url, transport_options={"confirm_publish": True}) as connection:
        for options in ({"message_id": "k", "headers": {"n": 7}},) * 2 + ({},) * 2:
            connection.Producer().publish(
                {"by": "kombu"}, exchange="warehouse", routing_key="stock.low", **options
            )
    async with RabbitBroker(url, logger=None) as broker:
        await broker.publish(
            {"by": "fs"}, exchange=WAREHOUSE, routing_key="stock.low", message_id="f"
        )
    modes = (rabbitmq.to_binary_event, rabbitmq.to_structured_event, amqp.to_binary_event)
    for number, convert in enumerate(modes * 2):
        attributes = {"id": "1", "source": f"/depot/{number % 3}", "type": "stock.low", "time": AT}
        attributes |= {"datacontenttype": "application/json", "partitionkey": "sku:1"}
        sent = convert(CloudEvent(attributes, {"by": "sdk"}))
        if convert is amqp.to_binary_event:
            body, headers, kind = (
                sent.application_data,
                sent.application_properties,
                sent.properties["content-type"],
            )
        else:
            body, headers, kind = sent.body, sent.headers, sent.content_type
        await publish(stock, body, "cloud.events", headers=headers, content_type=kind)
    await publish(stock, b'"last"')
    await stock.start("app")

    await stock.pipeline.until("SELECT count(*) FROM seen WHERE data::text = '\"last\"'", 1)
    await stock.pipeline.until("SELECT sum(count) FROM fanline.outcome_counts", 12)
    seen = await stock.seen(8, "data, id, headers, key, at, source, type")
    assert len(seen) == 8 and {row[5:] for row in seen} == {("warehouse", "stock.low")}
    by = {
        name: [row[1:5] for row in seen if row[0] == {"by": name}]
        for name in ("kombu", "fs", "sdk")
    }
    assert [row[:2] for row in by["kombu"] if row[0] == "k"] == [("k", {"n": "7"})]
    assert len(by["kombu"]) == 3 and by["fs"][0][0] == "f"
    assert by["sdk"] == [("1", {"ce-source": f"/depot/{n}"}, "sku:1", AT) for n in range(3)]


async def test_a_missing_exchange_is_named_and_an_unreadable_message_can_be_mended(
    service, tmp_path
):
    stock = await service("stock", READS)
    await stock.start("app")
    assert "There is no exchange warehouse" in (await stock.cli("services", "list")).out
    await declare(stock, "warehouse")
    await stock.pipeline.until("SELECT problem IS NULL FROM fanline.sources", True)

    garbage, deep = b"\xff\x00not json", b"[" * 100_000 + b"]" * 100_000
    for body in (garbage, deep):
        await publish(stock, body, message_id=str(len(body)), headers={"tenant": "acme"})
    await publish(stock, b"1", message_id="good")
    assert await stock.seen(1) == ["good"]
    _, letter = (await stock.cli("dlq", "list", "--json")).json
    assert await stock.rows("SELECT body FROM fanline.dead_letters ORDER BY id") == [
        (garbage,),
        (deep,),
    ]

    (mended := tmp_path / "mended.json").write_text("2")
    await stock.cli("dlq", "edit", letter["id"], "--file", mended)
    await stock.cli("dlq", "replay", letter["id"])
    assert (await stock.seen(2, "id, data, headers"))[1] == ("10", 2, {"tenant": "acme"})

    await stock.cli("consumers", "retire", "app", "--yes")
    await stock.pipeline.until("SELECT count(*) FROM fanline.sources", 0)
    await declare(stock, "warehouse")  # It is as its owner made it.


async def test_forwarding_waits_for_its_exchange_and_an_unroutable_event_dies(service):
    shop = await service("", FORWARDS)
    await shop.start("app")
    data, headers = {"order": 7, "price": 1.10}, {"tenant": "acme"}
    ids = await shop.emit("order.paid", data, data, headers=headers)
    await shop.pipeline.until("SELECT bool_or(error ~ 'no exchange') FROM fanline.attempts", True)
    async with shop.pipeline.channel() as channel:
        queue = await channel.declare_queue("theirs", durable=True)
        await queue.bind(
            await channel.declare_exchange("shop", "topic", durable=True), "order.paid"
        )
    await eventually(lambda: shop.pipeline.depth("theirs"), 2, timeout=60)

    with kombu.Connection(shop.pipeline.settings.amqp_url) as connection:
        first = kombu.Queue("theirs")(connection.default_channel).get(no_ack=True)
    assert (first.payload, first.headers) == (data, headers)
    assert (first.delivery_info["routing_key"], first.properties["delivery_mode"]) == (
        "order.paid",
        2,
    )
    async with RabbitBroker(shop.pipeline.settings.amqp_url, logger=None) as broker:
        subscriber = broker.subscriber(RabbitQueue("theirs", durable=True))
        await broker.start()
        second = await subscriber.get_one(timeout=30)
        assert await second.decode() == data
    assert {first.properties["message_id"], second.message_id} == set(ids)

    await shop.emit("order.lost", {})
    await eventually(lambda: shop.pipeline.depth("posts.dlq"), 1, timeout=60)
    [letter] = (await shop.cli("dlq", "list", "--json")).json
    assert (letter["event_type"], letter["error_type"]) == ("order.lost", "Unroutable")


@pytest.mark.compatibility
async def test_node_reads_what_is_forwarded_and_publishes_what_is_read(service, tmp_path):
    both = await service("", f"{READS}\n{FORWARDS}")
    await declare(both, "warehouse")
    await declare(both, "shop", "theirs")
    await both.start("app")
    [event_id] = await both.emit("order.paid", {"text": "é"})
    await eventually(lambda: both.pipeline.depth("theirs"), 1)

    node, npm = (story.program(name, NEEDS_NODE) for name in ("node", "npm"))
    (tmp_path / "echo.mjs").write_text(NODE)
    install = [npm, "install", "--prefix", ".", "--ignore-scripts", "--no-audit", AMQPLIB]
    for command in (install, [node, "echo.mjs"]):
        options = {"cwd": tmp_path, "env": both.pipeline.environment, "check": True, "timeout": 120}
        await asyncio.to_thread(subprocess.run, command, **options)

    assert await both.seen(1, "id, data, at > now() - interval '1 hour'") == [
        (event_id, {"text": "é"}, True)
    ]
