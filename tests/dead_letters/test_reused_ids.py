"""One id under two types is two events."""

import json
from datetime import UTC, datetime

import psycopg
import pytest

from fanline import dead_letters as dlq
from fanline.dead_letters import ReplayOptions, Selection
from fanline.dead_letters.resolving import mark_done, pinned_for_purge
from fanline.errors import FanlineError
from fanline.store.dead_letters import expire_withdrawn
from tests.dead_letters.archive import ANY, death, envelope

PAID, PLACED = envelope("x"), envelope("x", event_type="order.placed")
TAKE_ID = "INSERT INTO fanline.inbox (consumer, event_id, event_type) VALUES ('shop', %s, %s)"
LOG = """INSERT INTO fanline.event_log (id, occurred_at, bytes, vip, event_id, event_type, payload)
         VALUES (1, now(), 2, false, 'x', 'order.paid', '{}')"""
OUTSTANDING = "SELECT event_id FROM fanline.outstanding('shop')"


async def states(db):
    await mark_done(db)
    await pinned_for_purge(db, ANY)
    return {letter.event_type: letter.state for letter in await dlq.page(db, ANY)}


async def replay(settings):
    return await dlq.replay(settings, Selection(), ReplayOptions(wait=False), actor="ada")


async def test_a_reused_id_stays_open_until_it_is_given_a_new_one(archive, db, database_settings):
    await archive.subscribe()
    await archive.rows(LOG)
    await archive.rows(TAKE_ID, "x", "order.placed")
    await archive.complete("used")
    await archive.arrive(PAID, headers=death(reason="id_reused"))
    assert await states(db) == {"order.paid": "open"}
    assert "Give it a new one" in (await replay(database_settings)).skips[0].why
    assert "Give it a new one" in (await archive.all())[0].flaw

    with pytest.raises(FanlineError, match="never used"):
        await dlq.edit(db, 1, envelope("used"), actor="ada")
    await dlq.edit(db, 1, envelope("typo"), actor="ada")
    await dlq.restore(db, 1, actor="ada")
    assert (await replay(database_settings)).skipped == 1
    rename = json.dumps([{"op": "replace", "path": "/event_id", "value": "y"}]).encode()
    assert (await dlq.patch(db, Selection(), rename, actor="ada")).edited == 1
    await archive.arrive(PAID, headers=death(reason="id_reused"))
    assert await archive.states() == {"y": "open"}

    assert (await replay(database_settings)).replayed == 1
    assert list(await archive.take_outbox()) == ["y"]
    assert await dlq.purge(db, ANY, actor="ada") == 1
    assert await archive.rows(OUTSTANDING) == []


async def test_discarding_a_reused_id_leaves_the_id_to_its_owner(archive, db):
    await archive.subscribe()
    await archive.rows(LOG)
    await archive.arrive(PAID, headers=death(reason="id_reused"))

    assert await dlq.discard(db, Selection(), actor="ada") == 1
    await archive.arrive(PAID, headers=death(reason="id_reused"))

    assert await states(db) == {"order.paid": "discarded"}
    assert await archive.rows("SELECT FROM fanline.inbox") == []
    await dlq.purge(db, ANY, actor="ada")
    assert await archive.rows(OUTSTANDING) == []


async def test_a_withdrawn_event_is_forgotten_after_its_log_row(archive, db):
    await archive.rows(LOG)
    await archive.rows("INSERT INTO fanline.withdrawn VALUES ('2001-01-01', 'shop', 'x', 'a')")
    assert (await expire_withdrawn(db, datetime.now(UTC), None)).removed == 0
    await archive.rows("DELETE FROM fanline.event_log")
    assert (await expire_withdrawn(db, datetime.now(UTC), None)).removed == 1


async def test_two_letters_of_one_id_have_fates_of_their_own(archive, db, database_settings):
    await archive.subscribe()
    await archive.arrive(PLACED, PAID, PAID)
    assert await dlq.discard(db, Selection(event_type="order.placed"), actor="ada") == 1
    assert await states(db) == {"order.placed": "discarded", "order.paid": "open"}

    assert (await replay(database_settings)).replayed == 1
    await archive.rows(TAKE_ID, "x", "order.paid")  # As the worker does, so the id must be free.
    await archive.arrive(PLACED, headers=death(reason="id_reused"))

    assert await states(db) == {"order.placed": "discarded", "order.paid": "replayed"}


async def test_both_are_discarded_at_once_and_both_are_set_aside(archive, db):
    await archive.arrive(PLACED, PAID)
    assert await dlq.discard(db, Selection(), actor="ada") == 2
    await archive.rows("""
        WITH added AS (
            INSERT INTO fanline.outbox (event_id, event_type)
            SELECT 'y', unnest('{a, b, b}'::text[]) RETURNING outbox)
        SELECT fanline.set_aside(outbox, 'It broke.') FROM added""")
    assert [letter.event_type for letter in await dlq.page(db, Selection())] == ["b", "a"]


async def test_no_writer_can_close_a_letter_by_another_types_inbox_row(archive):
    """As release 1's archiver would. The error must be none that it takes for a bad message."""
    await archive.rows(TAKE_ID, "x", "order.placed")
    await archive.arrive(PAID)
    for statement in (
        "UPDATE fanline.dead_letters SET state = 'done'",
        """INSERT INTO fanline.dead_letters
               (consumer, event_id, event_type, state, reason, error, body)
           VALUES ('shop', 'x', 'order.paid', 'done', '', '', '') ON CONFLICT DO NOTHING""",
    ):
        with pytest.raises(psycopg.errors.RaiseException, match="older than the database"):
            await archive.rows(statement)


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
