import asyncio
import json
import struct
from datetime import UTC, datetime
from decimal import Decimal

import pika.data
from hypothesis import given, settings
from hypothesis import strategies as st
from pika.spec import BasicProperties

from fanline.dead_letters import Selection, archiver, catch_up, count, run_archiver
from fanline.dead_letters.arrivals import Arrival, arrival_of
from fanline.dead_letters.browse import body_chunks
from fanline.dead_letters.resolving import mark_done
from fanline.event import MAX_INLINE_BYTES
from fanline.lifecycle import in_background
from fanline.topology.layout import Layout
from tests.dead_letters.archive import death, envelope
from tests.support.waiting import eventually

APP = """
    from fanline import Consumer
    shop = Consumer("shop")

    @shop.transactional("order.paid")
    async def pay(events, db): ...
"""
TOTAL = "SELECT count(*) FROM fanline.dead_letters"


async def declared(pipeline):
    pipeline.write_app(APP)
    await pipeline.declare()


async def whole_body(db, letter):
    return b"".join([chunk async for chunk in body_chunks(db, letter)])


async def test_copies_make_one_row_for_each_consumer(archive):
    headers = death()
    for _ in range(2):
        await archive.arrive("a", "a", b"junk", b"junk", headers=headers, key="shop.vip")
    await archive.arrive("a", headers=death("mail"), key="mail.worker")
    await archive.arrive(b"junk")  # It died at another time, so it is another message.

    assert [(x.consumer, x.event_id, x.vip, x.attempts) for x in await archive.all()] == [
        ("shop", "a", True, 7),
        ("shop", None, True, 7),
        ("mail", "a", False, 7),
        ("shop", None, False, 7),
    ]


async def test_done_outranks_dead_whichever_comes_first(archive, db):
    await archive.complete("early")
    await archive.arrive("early", "late", "dead", "newest")
    await archive.complete("late")
    await archive.complete("dead", consumer="another")
    expected = {"early": "done", "late": "done", "dead": "open", "newest": "open"}

    assert await archive.states() == expected
    assert await count(db, Selection()) == 2
    assert await mark_done(db, await mark_done(db, limit=2), limit=2) is None
    assert dict(await archive.rows("SELECT event_id, state FROM fanline.dead_letters")) == expected


async def test_a_row_that_postgresql_refuses_holds_up_no_other(archive, db):
    await archiver.archive(db, [(Arrival(error="\0"), b"bad"), (Arrival(event_id="a"), b"good")])

    assert [(x.head, x.event_id) for x in await archive.all()] == [(b"good", "a"), (b"bad", None)]


values = st.recursive(
    st.none() | st.text() | st.binary() | st.integers(-(2**63), 2**63 - 1) | st.floats()
    | st.datetimes() | st.decimals(),
    lambda inner: st.lists(inner) | st.dictionaries(
        st.sampled_from(["queue", "time", "reason"]) | st.text() | st.binary(), inner
    ),
    max_leaves=8,
)  # fmt: skip
names = st.sampled_from(["x-death", "fanline-death", "fanline-journey", "fanline-replay"])


@settings(max_examples=40)
@given(st.dictionaries(names | st.binary(), values, max_size=4), st.binary() | st.text())
def test_any_headers_make_a_row_without_nul(headers, key):
    arrival = arrival_of(Layout(), key, BasicProperties(headers=headers), b"junk")

    assert arrival.fingerprint
    assert "\\x00" not in repr(arrival).replace("\\\\", "")


async def test_anything_at_all_is_archived_with_its_bytes(pipeline, archive, db):
    await declared(pipeline)
    lying = death("a\0" * 400, "\0", "\0" * 10_000, at=datetime.min.replace(tzinfo=UTC))
    messages = [
        (b"", None),
        (bytes(range(256)), {b"\xff\0": b"\xfe", "nul": "a\0b", "money": Decimal("1.5")}),
        (b"[" * 100_000, {"x-death": "no list", "fanline-death": 7, "fanline-journey": "{"}),
        (envelope("lying"), lying),
        (envelope("x" * 129), {"x-death": [{"queue": 5, "time": "never"}], "fanline-replay": "²"}),
        (b'{"event_id":"latin","event_type":"t","data":"\xe9"}', None),
        (
            b'{"event_id":"old","event_type":"t","data":1,"occurred_at":"0001-01-01T00:00:00Z"}',
            None,
        ),
        (b'{"event_id":"ref","event_type":"t","data_ref":{"row":1,"bytes":9}}', None),
        (b"x" * 6_000_000, None),
    ]
    for body, headers in messages:
        await pipeline.publish(body, exchange="posts.dlq", headers=headers)

    assert await catch_up(pipeline.settings, db, drain=True) == len(messages)
    letters = await archive.all()
    assert [await whole_body(db, x) for x in letters] == [body for body, _ in messages]
    assert [x.event_id for x in letters if not x.flaw] == ["lying"]
    assert json.loads(bytes(letters[1].headers)) == {
        "\\xff\\x00": {"base64": "/g=="},
        "nul": {"base64": "YQBi"},
        "money": "1.5",
    }
    assert not any("PostgreSQL refused" in x.error for x in letters)
    assert await pipeline.depth("posts.dlq") == 0


async def test_headers_that_pika_cannot_decode_stall_nothing(pipeline, faults, db, monkeypatch):
    await declared(pipeline)
    nested = b"V"
    for _ in range(40):
        nested = b"A" + struct.pack(">I", len(nested)) + nested
    for value in (nested, b"T" + b"\x7f" * 8, b"D\xff" + b"\x7f" * 4):
        with monkeypatch.context() as patched:
            table = struct.pack(">I", len(value) + 2) + b"\x01k" + value
            encode = pika.data.encode_table
            patched.setattr(
                pika.data,
                "encode_table",
                lambda pieces, given, table=table, encode=encode: (
                    pieces.append(table) if given == {"k": 1} else encode(pieces, given)
                ),
            )
            await pipeline.publish(value, exchange="posts.dlq", headers={"k": 1})
    await pipeline.publish(envelope("good"), exchange="posts.dlq")

    archived = await catch_up(pipeline.settings, db, drain=True)

    assert await count(db, Selection(event_ids=("good",))) == 1
    assert archived < 4
    await eventually(lambda: pipeline.depth("posts.dlq.undecodable"), 4 - archived)


async def test_what_the_broker_dead_letters_keeps_its_consumer_and_lane(pipeline, archive, db):
    await declared(pipeline)
    await pipeline.publish(envelope("a"), key="vip")
    async with pipeline.channel() as channel:
        await (await (await channel.get_queue("shop.vip")).get()).reject()
        await eventually(lambda: catch_up(pipeline.settings, db))

    (letter,) = await archive.all()
    assert (letter.consumer, letter.vip, letter.reason) == ("shop", True, "broker")
    assert letter.error == "RabbitMQ dead-lettered it from shop.vip: rejected."


async def test_a_referenced_payload_is_stored_in_the_body(pipeline, archive, db):
    await declared(pipeline)
    data = "é" * MAX_INLINE_BYTES
    await pipeline.emit("order.paid", data)
    await pipeline.relay_once()
    async with pipeline.channel() as channel:
        sent = await (await channel.get_queue("shop.worker")).get(no_ack=True)
    assert b"data_ref" in sent.body

    await archive.arrive(sent.body)

    (letter,) = await archive.all()
    assert letter.flaw is None
    assert json.loads(await whole_body(db, letter))["data"] == data


async def test_the_archiver_shares_with_commands_and_outlives_its_queue(pipeline, db):
    await declared(pipeline)

    async def consumers():
        return (await pipeline.queue("posts.dlq")).consumer_count

    async with in_background(run_archiver(pipeline.settings, asyncio.Event())):
        await eventually(consumers)
        bodies = [envelope(f"e{n}") for n in range(1500)]
        await pipeline.publish(*bodies, exchange="posts.dlq", key="shop.worker", headers=death())
        await catch_up(pipeline.settings, db)
        assert await count(db, Selection()) == 1500

        async with pipeline.channel() as channel:
            await channel.queue_delete("posts.dlq")
        repair = "SELECT repair_until FROM fanline.consumers"
        before = await pipeline.value(repair + " WHERE repair_until < 'infinity'")
        await pipeline.until(
            "SELECT repair_until > %s AND repair_until < 'infinity' FROM fanline.consumers",
            True,
            [before],
        )
        await pipeline.publish(envelope("after"), exchange="posts.dlq")
        await pipeline.until(TOTAL, 1501)
