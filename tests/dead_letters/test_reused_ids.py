"""One id under two types is two events."""

import json
from datetime import UTC, datetime

import psycopg
import pytest

from fanline import dead_letters as dlq
from fanline.dead_letters import ReplayOptions, Selection
from fanline.dead_letters.storing import mark_all_done, mark_done
from fanline.errors import FanlineError
from fanline.maintenance.housekeeping import expiry
from fanline.outbox_relay.repair import resend_outstanding
from tests.dead_letters.morgue import ANY, death, envelope

PAID, PLACED = envelope("x"), envelope("x", event_type="order.placed")
TAKE_ID = "INSERT INTO fanline.inbox (consumer, event_id, event_type) VALUES ('shop', %s, %s)"
LOG = """INSERT INTO fanline.event_log (id, occurred_at, bytes, vip, event_id, event_type, payload)
         VALUES (1, now(), 2, false, 'x', 'order.paid', '{}')"""
OUTSTANDING = "SELECT event_id FROM fanline.outstanding('shop')"


async def states(db):
    await mark_done(db)
    await mark_all_done(db)
    return {letter.event_type: letter.state for letter in await dlq.page(db, ANY)}


async def replay(settings):
    return await dlq.replay(settings, Selection(), ReplayOptions(wait=False), actor="ada")


async def test_a_reused_id_stays_open_until_it_is_given_a_new_one(morgue, db, database_settings):
    await morgue.subscribe()
    await morgue.rows(LOG)
    await morgue.rows(TAKE_ID, "x", "order.placed")
    await morgue.complete("used")
    await morgue.arrive(PAID, headers=death(reason="id_reused"))
    assert await states(db) == {"order.paid": "open"}
    assert "Give it a new one" in (await replay(database_settings)).skips[0].why
    assert "Give it a new one" in (await morgue.all())[0].flaw

    with pytest.raises(FanlineError, match="never used"):
        await dlq.edit(db, 1, envelope("used"), actor="ada")
    await dlq.edit(db, 1, envelope("typo"), actor="ada")
    await dlq.restore(db, 1, actor="ada")
    assert (await replay(database_settings)).skipped == 1
    rename = json.dumps([{"op": "replace", "path": "/event_id", "value": "y"}]).encode()
    assert (await dlq.patch(db, Selection(), rename, actor="ada")).edited == 1
    await morgue.arrive(PAID, headers=death(reason="id_reused"))
    assert await morgue.states() == {"y": "open"}

    assert (await replay(database_settings)).replayed == 1
    assert list(await morgue.take_outbox()) == ["y"]
    assert await dlq.purge(db, ANY, actor="ada") == 1
    assert await morgue.rows(OUTSTANDING) == []


async def test_discarding_a_reused_id_leaves_the_id_to_its_owner(morgue, db):
    await morgue.subscribe()
    await morgue.rows(LOG)
    await morgue.arrive(PAID, headers=death(reason="id_reused"))

    assert await dlq.discard(db, Selection(), actor="ada") == 1
    await morgue.arrive(PAID, headers=death(reason="id_reused"))

    assert await states(db) == {"order.paid": "discarded"}
    assert await morgue.rows("SELECT FROM fanline.inbox") == []
    await dlq.purge(db, ANY, actor="ada")
    assert await morgue.rows(OUTSTANDING) == []


async def test_a_withdrawn_event_is_forgotten_after_its_log_row(morgue, db):
    await morgue.rows(LOG)
    await morgue.rows("INSERT INTO fanline.withdrawn VALUES ('2001-01-01', 'shop', 'x', 'a')")
    assert (await expiry.withdrawn(db, datetime.now(UTC), None)).removed == 0
    await morgue.rows("DELETE FROM fanline.event_log")
    assert (await expiry.withdrawn(db, datetime.now(UTC), None)).removed == 1


async def test_a_repair_resends_both_types_of_one_id(morgue, db):
    await morgue.subscribe()
    await morgue.rows("INSERT INTO fanline.subscriptions VALUES ('shop', 'order.placed')")
    await morgue.rows(LOG)
    await morgue.rows(LOG.replace("(1,", "(2,").replace("paid", "placed"))
    async with db.transaction():
        assert await resend_outstanding(db, "shop", datetime.now(UTC)) == 2


async def test_two_letters_of_one_id_have_fates_of_their_own(morgue, db, database_settings):
    await morgue.subscribe()
    await morgue.arrive(PLACED, PAID, PAID)
    assert await dlq.discard(db, Selection(event_type="order.placed"), actor="ada") == 1
    assert await states(db) == {"order.placed": "discarded", "order.paid": "open"}

    assert (await replay(database_settings)).replayed == 1
    await morgue.rows(TAKE_ID, "x", "order.paid")  # As the worker does, so the id must be free.
    await morgue.arrive(PLACED, headers=death(reason="id_reused"))

    assert await states(db) == {"order.placed": "discarded", "order.paid": "replayed"}


async def test_both_are_discarded_at_once_and_both_are_set_aside(morgue, db):
    await morgue.arrive(PLACED, PAID)
    assert await dlq.discard(db, Selection(), actor="ada") == 2
    await morgue.rows("""
        WITH added AS (
            INSERT INTO fanline.outbox (event_id, event_type)
            SELECT 'y', unnest('{a, b, b}'::text[]) RETURNING outbox)
        SELECT fanline.set_aside(outbox, 'It broke.') FROM added""")
    assert [letter.event_type for letter in await dlq.page(db, Selection())] == ["b", "a"]


async def test_no_writer_can_close_a_letter_by_another_types_inbox_row(morgue):
    """As release 1's archiver would. The error must be none that it takes for a bad message."""
    await morgue.rows(TAKE_ID, "x", "order.placed")
    await morgue.arrive(PAID)
    for statement in (
        "UPDATE fanline.dead_letters SET state = 'done'",
        """INSERT INTO fanline.dead_letters
               (consumer, event_id, event_type, state, reason, error, body)
           VALUES ('shop', 'x', 'order.paid', 'done', '', '', '') ON CONFLICT DO NOTHING""",
    ):
        with pytest.raises(psycopg.errors.RaiseException, match="older than the database"):
            await morgue.rows(statement)


APP = """
    from fanline import Consumer
    users = Consumer("users")

    @users.transactional("user.created", "user.deleted")
    async def record(events, db):
        for event in events:
            await db.execute("INSERT INTO seen (type) VALUES (%s)", [event.event_type])
"""


async def test_a_deletion_with_its_creations_id_is_applied_once_under_a_new_one(pipeline):
    seen = "SELECT array_agg(type ORDER BY type) FROM seen"
    pipeline.write_app(APP)
    await pipeline.rows("CREATE TABLE seen (type text)")
    await pipeline.run("users")
    pipeline.start("dlq", "archive")
    await pipeline.emit("user.created", {}, event_ids=["user-7"])
    await pipeline.until(seen, ["user.created"])
    await pipeline.emit("user.deleted", {}, event_ids=["user-7"])
    await pipeline.until(
        "SELECT reason FROM fanline.dead_letters WHERE state = 'open'", "id_reused"
    )

    assert "Give it a new one" in (await pipeline.cli("dlq", "replay", "user-7", code=1)).err
    await pipeline.cli("dlq", "edit", "user-7", VISUAL="sed -i s/user-7/user-7-deleted/")
    assert (await pipeline.cli("dlq", "replay", "--all", "--json")).json["done"] == 1

    assert await pipeline.value(seen) == ["user.created", "user.deleted"]
    assert await pipeline.rows("SELECT FROM fanline.outstanding('users')") == []
    await pipeline.cli("audit")
