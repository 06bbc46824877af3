"""Other programs' dead letters: archived, grouped, edited and returned."""

import base64
import json
from datetime import UTC, datetime
from decimal import Decimal

import pytest
from pika.spec import BasicProperties

from fanline import dead_letters as dlq
from fanline.amqp.pika_internals import Verbatim
from fanline.amqp.subscription import Received
from fanline.dead_letters import ReplayOptions, Selection
from fanline.dead_letters.foreign import foreign_arrival, set_aside
from fanline.errors import UsageError
from fanline.sources import Source
from fanline.topology.layout import Layout
from fanline.topology.neighbours import Neighbours
from tests.dead_letters.archive import envelope
from tests.support.waiting import eventually

pytestmark = pytest.mark.filterwarnings("ignore:BlockingConnection")

APP = """
    from fanline import Consumer
    shop = Consumer("shop")

    @shop.transactional("order.paid")
    def pay(events, db): ...

    @shop.on_dead("order.paid")
    def give_up(event, error, db): ...
"""
JAVA = """org.springframework.ListenerExecutionFailedException: Listener threw exception
\tat org.springframework.Container.run(Container.java:1)
Caused by: java.lang.IllegalStateException: no stock
\tat com.acme.Stock.take(Stock.java:7)"""
DOTNET = "1/1/2027: System.TimeoutException: too slow\r\n   at Acme.Pay.Handle() in Pay.cs:line 9"


async def archived(pipeline, db, number):
    await eventually(lambda: pipeline.depth("parked"), number)
    assert await dlq.archive_queue(pipeline.settings, db, "parked") == number


async def replay(pipeline, selection=None, **options):
    how = ReplayOptions(**{"watch": 0.3} | options)
    return await dlq.replay(pipeline.settings, selection or Selection(), how, actor="ada")


async def test_a_letter_returns_as_it_was_to_its_own_queue_alone(pipeline, outside, db):
    pipeline.write_app(APP)
    await pipeline.declare()
    outside.declare("mail", "bystander")
    outside.declare("bills", **{"x-queue-type": "quorum"})
    odd = {"n": Decimal("1.50"), "raw": b"\xff\0", "deep": {"a": [1, None]}, "CC": ["bystander"]}
    user = pipeline.settings.amqp_urls[0].split("//")[1].split(":")[0]
    outside.send("mail", b"\xff\0", headers=odd, user_id=user, priority=3, reply_to="me")
    outside.take("bystander")
    outside.send("bills", b"twin", b"twin")
    outside.send("bills", b"one", b"two", message_id="m-1", type="bill")
    outside.send("bills", envelope("a"), headers={"note": "password=hunter22"})
    [(sent, _)] = outside.take("mail", reject=True)
    outside.take("bills", reject=True)
    await eventually(lambda: pipeline.depth("parked"), 6)

    cli = pipeline.cli
    assert (await cli("dlq", "archive", "--queue", "parked", "--once", "--json")).json == {
        "archived": 6
    }
    named = (await cli("dlq", "list", "m-1", "--type", "bill", "--json")).json
    assert [(x["event_id"], x["event_type"], x["source"], x["reason"]) for x in named] == [
        ("m-1", "bill", "queue bills", "rejected")
    ] * 2
    groups = await dlq.groups(db, Selection())
    assert [(x.count, x.event_type, x.source) for x in groups] == [
        (3, "message", "queue bills"), (2, "bill", "queue bills"), (1, "message", "queue mail"),
    ]  # fmt: skip
    shown = (await cli("dlq", "show", "--source", "queue bills")).out
    assert "died in    bills" in shown and "hunter22" not in shown
    exported = json.loads((await cli("dlq", "export", "--source", "mail")).out)
    assert Verbatim().decode(base64.b64decode(exported["properties_base64"])).priority == 3
    await dlq.edit(db, named[0]["id"], b"no JSON", actor="ada")

    replayed = await cli("dlq", "replay", "--all")

    assert replayed.out == "Replayed 6 letters: 6 returned, 0 died again, 0 waiting.\n"
    assert "No consumer reads" in replayed.err
    [(back, body)] = outside.take("mail")
    del sent.headers["CC"]
    own = {name: value for name, value in back.headers.items() if "death" not in name}
    assert (body, vars(back) | {"headers": own}) == (b"\xff\0", vars(sent) | {"user_id": None})
    bodies = [body for _, body in outside.take("bills")]
    assert bodies == [b"twin", b"twin", b"one", b"no JSON", envelope("a")]
    assert outside.take("bystander") == []
    touched = "SELECT (SELECT count(*) FROM fanline.outbox) + (SELECT count(*) FROM fanline.inbox)"
    assert await pipeline.value(touched) == 0


async def test_a_replay_halts_when_they_come_back_and_goes_on_after_the_fix(pipeline, outside, db):
    outside.declare("work")
    bodies = [b"twin"] * 3 + [b"%d" % n for n in range(37)]
    outside.send("work", *bodies)
    outside.take("work", reject=True)
    await archived(pipeline, db, 40)

    with outside.consuming("work", lambda body: False):
        halted = await replay(pipeline, watch=30)
        await dlq.archive_queue(pipeline.settings, db, "parked")
        assert (halted.outcome, halted.replayed, halted.returned) == ("halted", 5, 0)
        assert await dlq.count(db, Selection()) == await dlq.count(db, Selection(state="any")) == 40
        allowed = await replay(pipeline, limit=7, max_deaths=7, watch=30)
        assert (allowed.verdict, allowed.summary) == (
            "failed",
            "Replayed 7 letters, and all died again.",
        )
    with outside.consuming("work", lambda body: True) as accepted:
        result = await replay(pipeline)
        await eventually(lambda: sorted(accepted), sorted(bodies))

    assert (result.verdict, result.returned, result.done) == ("returned", 40, 0)
    assert (await replay(pipeline)).verdict == "nothing"


async def test_what_cannot_be_archived_or_returned_says_why(pipeline, outside, db):
    pipeline.write_app(APP)
    await pipeline.declare()
    for queue, why in [("prked", "no queue 'prked'"), ("posts.dlq", "fanline's own")]:
        assert why in (await pipeline.cli("dlq", "archive", "--queue", queue, code=2)).err
    names = Neighbours(layout := Layout())
    parts = layout.shared(), layout.of("shop", [100]), names.for_subscribers()
    intakes = names.intake(Source("billing")), names.intake(Source("stock", is_exchange=True))
    for queue in (*intakes, *(queue.name for part in parts for queue in part.queues)):
        with pytest.raises(UsageError, match="fanline's own"):
            await dlq.archive_queue(pipeline.settings, db, queue)
    outside.declare("work")
    outside.declare("full", **{"x-max-length": 0, "x-overflow": "reject-publish"})
    archiver = pipeline.start("dlq", "archive", "--queue", "parked")
    outside.send("parked", b"nameless")
    for queue in ("gone", "shop.worker", "full"):
        outside.send("parked", envelope("a"), headers={"rbs2-source-queue": queue})
    await eventually(lambda: dlq.count(db, Selection()), 4)
    assert await archiver.terminate() == 0

    result = await replay(pipeline)

    assert (result.verdict, result.summary) == ("nothing", "Nothing was replayed: 4 of 4 skipped.")
    remedies = ["--to QUEUE", "no queue gone", "own queue shop.worker", "full is full"]
    assert all(part in skip.why for part, skip in zip(remedies, result.skips, strict=True))
    assert (await replay(pipeline, to="work")).returned == 1
    assert [body for _, body in outside.take("work")] == [b"nameless"]
    assert await dlq.discard(db, Selection(), actor="ada") == 3
    assert await pipeline.value("SELECT count(*) FROM fanline.inbox") == 0


async def test_an_archiver_that_is_killed_loses_none_and_doubles_none(pipeline, outside, db):
    with outside.channel() as channel:
        channel.queue_declare("parked", durable=True, arguments={"x-queue-type": "quorum"})
    outside.send("parked", *(b"%d" % n for n in range(50)), message_id="m", delivery_mode=2)
    pipeline.shorten("fanline.amqp.subscription.Subscription.is_open", False)  # It never acks.
    archiver = pipeline.start("dlq", "archive", "--queue", "parked")
    await eventually(lambda: dlq.count(db, Selection()), 50)
    archiver.kill()

    await archived(pipeline, db, 50)

    assert await dlq.count(db, Selection()) == 50


async def test_what_an_intake_set_aside_returns_through_its_exchange(pipeline, outside, db):
    outside.declare("in")
    with outside.channel() as channel:
        channel.exchange_declare("door", "fanout")
        channel.queue_bind("in", "door")
    where = {"queue": "in", "exchange": "door", "source": "exchange warehouse"}
    message = Received(1, "stock.low", BasicProperties(message_id="m"), b"{")
    await set_aside(db, message, **where, error="No JSON.")
    await dlq.edit(db, 1, b"{{", actor="ada")

    assert (await replay(pipeline, Selection(event_type="stock.low"))).returned == 1

    with outside.channel() as channel:
        method, properties, body = channel.basic_get("in", auto_ack=True)
    assert (method.routing_key, properties, body) == ("stock.low", message.properties, b"{{")
    await set_aside(db, Received(1, "stock.low", properties, body), **where, error="Still none.")
    [letter] = await dlq.page(db, Selection(state="any"))
    assert (letter.state, letter.replays, letter.error) == ("open", 1, "Still none.")


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        (
            {"x-original-exchange": "", "x-original-routingKey": "stock", "__TypeId__": "Take",
             "x-exception-message": "no stock", "x-exception-stacktrace": JAVA},
            ("stock", "Take", "java.lang.IllegalStateException", "no stock"),
        ),
        (
            {"x-original-exchange": "shop", "x-original-routingKey": "stock.low"},
            (None, "message", "unknown", "It came to the dead-letter queue"),
        ),
        (
            {"MT-Fault-InputAddress": "rabbitmq://mq/shop/submit-order?bind=true",
             "MT-Fault-ExceptionType": "System.Exception", "MT-Fault-Message": "boom",
             "MT-Fault-MessageType": "Acme.Submit"},
            ("submit-order", "Acme.Submit", "System.Exception", "boom"),
        ),
        (
            {"NServiceBus.FailedQ": b"Sales", "NServiceBus.EnclosedMessageTypes": "Acme.Pay, Acme",
             "NServiceBus.ExceptionInfo.ExceptionType": "E",
             "NServiceBus.ExceptionInfo.Message": "m",
             "x-death": [{"queue": "nsb.delay-level-03", "time": datetime.now(UTC)}]},
            ("Sales", "Acme.Pay", "E", "m"),
        ),
        (
            {"rbs2-source-queue": "pay", "rbs2-msg-type": "Pay", "rbs2-error-details": DOTNET},
            ("pay", "Pay", "System.TimeoutException", "too slow"),
        ),
        (
            {"x-death": [{"queue": "a\0", "reason": 7}], "task": ["x"], "error": b"\xff"},
            (None, "message", "failed", "\\xff"),
        ),
    ],
    ids=["Spring", "Spring's own exchange", "MassTransit", "NServiceBus", "Rebus", "nonsense"],
)  # fmt: skip
def test_the_usual_headers_are_understood(headers, expected):
    letter = foreign_arrival("errors", Received(1, "", BasicProperties(headers=headers), b""))

    task = letter.event_type.partition(" from ")[0]
    assert (letter.queue, task, letter.error_type, letter.error[:32]) == expected
