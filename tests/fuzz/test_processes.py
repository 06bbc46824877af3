"""Running processes get every variant of each message. None ends, and good events still flow."""

from functools import partial

from fanline.amqp.publisher import Message, Publisher
from fanline.retry_state import RETRY_STATE_HEADER
from fanline.services import messages
from fanline.store.parcels import Parcel
from tests.fuzz import samples
from tests.fuzz.mutations import variants
from tests.services.conftest import service  # noqa: F401
from tests.services.estate import TAKES_ORDERS
from tests.support.waiting import eventually

_FAILS = """
@app.transactional("bad.event", retry=["100ms"])
async def fail(events, db):
    raise ValueError("It always fails.")
"""


def distinct(*documents):
    bodies = [body for document in documents for body in variants(document, damaged=20)]
    return [body.replace(b'"ID"', b'"id-%d"' % n) for n, body in enumerate(bodies)]


async def until_alive_and(condition, *services):
    async def holds():
        assert all(process.running for each in services for process in each.pipeline.processes)
        return await condition()

    await eventually(holds, timeout=45)


async def until_handled(writer, event_type, reader):
    ids = await writer.emit(event_type, {}, key="good")
    seen = partial(reader.rows, "SELECT id FROM seen WHERE id = %s", ids)
    await until_alive_and(seen, writer, reader)


async def until_consumed(own, *queues):
    async def are_empty():
        return not any([await own.pipeline.depth(queue) for queue in queues])

    await until_alive_and(are_empty, own)


async def test_a_worker_and_the_archiver_take_any_envelope_pack_or_retry_state(service):  # noqa: F811
    shop = await service("shop", _FAILS)
    await shop.start("app")
    shop.pipeline.start("dlq", "archive")
    bad = samples.ENVELOPE | {"event_type": "bad.event"}
    bodies = distinct(samples.ENVELOPE, samples.BY_REFERENCE, bad, samples.PACK | {"events": [bad]})
    await shop.pipeline.publish(*bodies, exchange="shop.posts")
    async with Publisher(shop.pipeline.settings) as publisher:
        body = b'{"event_id": "retried-%d", "event_type": "bad.event", "data": 1}'
        states = enumerate(variants(samples.RETRY_STATE))
        await publisher.publish(
            [
                Message("shop.posts", "", body % n, {RETRY_STATE_HEADER: s.decode()})
                for n, s in states
            ]
        )

    await until_handled(shop, "own.event", shop)
    await until_consumed(shop, "shop.app.worker", "shop.app.retry.100ms", "shop.posts.dlq")
    await until_handled(shop, "own.event", shop)
    for command in (
        ["status"],
        ["failing", "list"],
        ["dlq", "groups"],
        ["dlq", "export"],
        ["keys"],
    ):
        await shop.cli(*command)


async def test_a_source_takes_any_knock_or_receipt(service):  # noqa: F811
    shop, billing = await service("shop"), await service("billing", TAKES_ORDERS)
    await shop.start()
    await billing.start("app")
    await shop.until_subscribed()
    await until_handled(shop, "order.paid", billing)
    await shop.pipeline.publish(*distinct(samples.KNOCK), exchange="shop.posts.knock", key="knock")
    receipts = distinct(samples.RECEIPT, samples.RECEIPT | {"now": "2999-01-01T00:00:00Z"})
    await shop.pipeline.publish(*receipts, exchange="billing.posts.to.shop", key="receipt")

    await until_consumed(shop, "shop.posts.subscribers")
    await until_handled(shop, "order.paid", billing)
    await shop.cli("status")


async def test_a_subscriber_takes_any_answer_or_parcel(service):  # noqa: F811
    shop, billing = await service("shop"), await service("billing", TAKES_ORDERS)
    await shop.start()
    await billing.start("app")
    await shop.until_subscribed()
    await until_handled(shop, "order.paid", billing)
    await shop.relay.terminate()
    shop.pipeline.processes.remove(shop.relay)
    exchange, last = "shop.posts.to.billing", "SELECT stored FROM fanline.sources"
    after = await billing.pipeline.value(last)
    async with Publisher(shop.pipeline.settings) as publisher:
        for number, body in enumerate(distinct(samples.PARCEL)):
            await publisher.publish(messages.parts_of(Parcel(str(number), after, body), exchange))
            try:
                messages.read_events(body)
            except messages.Unreadable:
                continue
            after = str(number)

            async def is_stored(after=after):
                return await billing.pipeline.value(last) == after

            await until_alive_and(is_stored, billing)

    await billing.pipeline.publish(*distinct(samples.ANSWER), exchange=exchange, key="answer")
    shop.start_relay()
    await until_handled(shop, "order.paid", billing)
    for command in (["status"], ["events", "list", "--type", "order.paid"], ["dlq", "list"]):
        await billing.cli(*command)
