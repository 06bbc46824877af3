import pytest

from fanline import dead_letters
from fanline.errors import UsageError
from fanline.maintenance.accounting import Account, UnknownEvent, audit, trace
from fanline.maintenance.accounting.tracing import Standing
from tests.support.waiting import eventually

APP = """
from fanline import Consumer

books, mail, stock, other = map(Consumer, ["books", "mail", "stock", "other"])

async def fine(events, db): ...

async def broken(events, db):
    raise ValueError("no \\x1b[2J address")

books.transactional("order.paid")(fine)
stock.transactional("order.paid")(fine)
other.transactional("order.shipped")(fine)
mail.transactional("order.paid")(broken)
"""


async def test_one_event_is_followed_into_every_consumer(pipeline, db):
    pipeline.write_app(APP)
    await pipeline.declare()
    [event_id] = await pipeline.emit("order.paid", {})
    assert (await trace(db, event_id)).consumers == [
        Standing(name, "waiting", "in the outbox") for name in ("books", "mail", "stock")
    ]

    await pipeline.relay_once()
    pipeline.start("consume", "books")
    pipeline.start("consume", "mail")
    await pipeline.until("SELECT count(*) FROM fanline.attempts WHERE outcome = 'dead'", 1)
    unarchived = Standing("mail", "dead", "no archiver has stored its letter yet")
    assert unarchived in (await trace(db, event_id)).consumers
    await eventually(lambda: dead_letters.catch_up(pipeline.settings, db))
    await pipeline.until("SELECT count(*) FROM fanline.inbox", 1)
    printed = (await pipeline.cli("trace", event_id)).out
    rows = [line.split()[:2] for line in printed.splitlines()]
    assert rows[3:6] == [["books", "done"], ["mail", "dead"], ["stock", "waiting"]]
    assert "attempt 4: ValueError" in printed and "\x1b" not in printed

    await dead_letters.discard(db, dead_letters.Selection(consumer="mail"), actor="ada")
    traced = await trace(db, event_id)
    steps = [step for step in traced.steps if step.consumer != "books"]
    whats = ["emitted", "published", *["failed"] * 4, "dead", "discard"]
    assert ([step.what for step in steps], steps[-1].detail) == (whats, "by ada")
    assert traced.consumers[1] == Standing("mail", "discarded")
    [mail] = await audit(pipeline.settings, consumers=["mail"])
    assert (mail.done, mail.dead, mail.discarded) == (0, 0, 1)


async def test_two_types_that_share_an_id_are_told_apart(shop, pipeline, db):
    await shop.declare()
    for event_type in ("order.paid", "order.shipped"):
        await pipeline.emit(event_type, {}, event_ids=["shared"])
    await pipeline.relay_once()
    await db.execute(
        "INSERT INTO fanline.inbox (consumer, event_id, event_type) "
        "VALUES ('shop', 'shared', 'order.paid')"
    )
    traced = await trace(db, "shared")
    assert set(traced.consumers) == {
        Standing("shop", "done", "order.paid"),
        Standing("shop", "waiting", "order.shipped: no worker runs"),
    }
    emitted = [step.detail for step in traced.steps if step.what == "emitted"]
    assert emitted == ["order.paid", "order.shipped"]

    await db.execute(
        "INSERT INTO fanline.withdrawn VALUES (now(), 'shop', 'shared', 'order.shipped')"
    )
    assert Standing("shop", "discarded", "order.shipped") in (await trace(db, "shared")).consumers
    assert await audit(pipeline.settings) == [Account("shop", 1, 0, 0, 1, 0)]


@pytest.mark.parametrize(
    ("event_id", "error"), [("nope", UnknownEvent), ("", UsageError), ("\udcff", UsageError)]
)
async def test_an_unknown_or_impossible_id_is_explained(db, event_id, error):
    with pytest.raises(error):
        await trace(db, event_id)
