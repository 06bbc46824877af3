from pika.spec import BasicProperties

from fanline import dead_letters as dlq
from fanline.amqp.subscription import Received
from fanline.dead_letters import Selection
from fanline.dead_letters.foreign import set_aside
from fanline.store import dead_letter_actions, erasing
from fanline.store import dead_letters as store

INTAKE = {"queue": "in", "exchange": "door", "source": "exchange warehouse", "error": "No JSON."}


async def test_twins_are_two_letters_unless_an_id_says_that_they_are_one(archive, db):
    nameless = Received(1, "stock.low", BasicProperties(headers={"a\0": b"\xff"}), b"\xff")
    named = Received(1, "stock.low", BasicProperties(message_id="m"), b"one")
    await set_aside(db, nameless, **INTAKE)
    async with db.transaction():
        await db.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        again = BasicProperties(message_id="m", headers={"x-delivery-count": 1})
        others = named._replace(properties=again), named._replace(body=b"two")
        for message in (nameless, named, *others):
            await set_aside(db, message, **INTAKE)

    letters = await archive.all()
    assert [letter.head for letter in letters] == [b"\xff", b"\xff", b"one", b"two"]
    assert {(x.event_type, x.consumer, x.reason) for x in letters} == {
        ("stock.low from exchange warehouse", None, "malformed")
    }


async def test_a_copy_of_an_erased_event_is_not_set_aside(archive, db):
    await erasing.mark(db, ["gone from exchange warehouse"], "ada")

    for name in ("gone", "other"):
        await set_aside(db, Received(1, "k", BasicProperties(message_id=name), b"{"), **INTAKE)

    assert await archive.states() == {"other": "open"}


async def test_erasing_leaves_nothing_of_a_letter_in_the_history(archive, db):
    await archive.arrive("ada-1", "ada-2", "bob")
    await dlq.discard(db, Selection(event_ids=("ada-1",)), actor="me", note="for ada@example.com")
    await dlq.discard(db, Selection(event_ids=("bob",), error="pric"), actor="me", note="kept")

    async with db.transaction():
        assert await store.erase(db, ["ada-1", "ada-2", "unknown"]) == 2

    assert await archive.states() == {"bob": "discarded"}
    history = [(x["selection"], x["note"]) for x in await dead_letter_actions.recent(db, 9)]
    assert history == [("error=… bob", "kept"), ("[erased]", "[erased]")]
    assert await archive.rows("SELECT count(*) FROM fanline.inbox WHERE discarded") == [(3,)]
