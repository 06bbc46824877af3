"""An erasure changes no more than it showed, and says when it may have left something."""

import json

import pytest

from fanline.maintenance import events
from fanline.maintenance.events import Search, erasing
from fanline.postgres import database
from fanline.retry_state import RETRY_STATE_HEADER, RetryState, as_header, read_retry_state
from tests.maintenance.events.test_erasing import ADA, traces_in_dump

RESULT = """
    INSERT INTO fanline.task_results (id, request, enqueued_at, return_value)
    VALUES (%s, '{}', now(), %s)
"""
NOTE = "INSERT INTO fanline.dead_letter_actions VALUES (%s, 'discard', 'me', now(), 1, '', %s)"


def quietly(done, total):
    pass


async def erase(pipeline, db, **filters):
    given = {"event_ids": (), "key": None, "event_type": None, "where": ()} | filters
    search = Search.parse(**given, since=None, until=None)
    plan = await events.plan_erasure(pipeline.settings, db, search, quietly)
    return await events.erase(db, plan, actor="me", report=quietly)


async def test_only_a_value_that_names_the_whole_selection_leaves_other_texts(pipeline, db):
    await pipeline.declare()
    result = {"paid": "paid", "order:7": ["order:7"]}
    await db.execute(RESULT, ["task", json.dumps(result)])
    await db.execute(NOTE, [1, "order:7 is paid"])

    async def texts():
        query = "SELECT return_value, note FROM fanline.task_results, fanline.dead_letter_actions"
        return (await pipeline.rows(query))[0]

    await pipeline.emit("order.paid", {"status": "paid"}, key="order:7")
    erased = await erase(pipeline, db, key="order:7", where=["status=paid"])
    assert (erased.events, erased.mentions, erased.incomplete) == (1, {}, [])
    assert "one key or field alone" in erased.out_of_reach[0]
    await erase(pipeline, db, event_ids=["some"], where=["status=paid"])
    assert await texts() == (result, "order:7 is paid")

    await erase(pipeline, db, key="order:7", event_type="order.paid")
    assert await texts() == (result, "[erased] is paid")
    assert (await erase(pipeline, db, key="order:7")).mentions == {"task results": 1}
    assert await texts() == ({"paid": "paid", "order:7": ["[erased]"]}, "[erased] is paid")


async def test_a_text_that_was_not_counted_waits_for_the_next_run(pipeline, db):
    await pipeline.declare()
    await db.execute(NOTE, [1, ADA])
    plan = await events.plan_erasure(pipeline.settings, db, Search(key=ADA), quietly)
    await db.execute(NOTE, [2, ADA])
    [reason] = (await events.erase(db, plan, actor="me", report=quietly)).incomplete
    assert "not counted" in reason
    notes = "SELECT array_agg(note ORDER BY id) FROM fanline.dead_letter_actions"
    assert await pipeline.value(notes) == ["[erased]", ADA]
    assert (await erase(pipeline, db, key=ADA)).incomplete == []
    assert await pipeline.value(notes) == ["[erased]"] * 2


@pytest.mark.embedded
async def test_a_value_leaves_other_events_retry_histories(pipeline, db):
    await pipeline.declare()
    journey = as_header(RetryState(2, history=RetryState().history_with(f'Taken by "{ADA}"')))
    headers = json.dumps({RETRY_STATE_HEADER: journey, "tenant": "acme"})
    for statement in (
        "expected VALUES ('shop', 'a', false, now(), %(journey)s)",
        "outbox (event_type, headers) VALUES ('b', %(headers)s)",
        "event_log (id, event_id, event_type, occurred_at, vip, payload, bytes, headers) "
        "VALUES (99, 'c', 'c', now(), false, '{}', 2, %(headers)s)",
        "held (gate, rank, vip, consumer, event_type, event_id, headers, body) "
        "VALUES (1, 1, false, 'shop', 'd', 'd', %(headers)s, '{}')",
    ):
        await db.execute(
            f"INSERT INTO fanline.{statement}", {"journey": journey, "headers": headers}
        )
    erased = await erase(pipeline, db, where=[f"email={ADA}"])
    assert (erased.mentions, erased.incomplete) == ({"retry histories": 4}, [])
    assert traces_in_dump(pipeline, ADA) == set()
    for table in ("outbox", "event_log", "held"):
        left = await pipeline.value(f"SELECT headers FROM fanline.{table}")
        state = read_retry_state(left)
        assert (state.attempt, state.history[0].error) == (2, 'Taken by "[erased]"')
        assert left["tenant"] == "acme"


async def test_without_the_broker_it_erases_what_it_can_and_fails(pipeline, db):
    await pipeline.declare()
    await pipeline.emit("user.joined", {}, key=ADA)
    no_such_vhost = pipeline.settings.amqp_url + "-missing"
    command = "events", "erase", "--key", ADA, "--yes"
    printed = (await pipeline.cli(*command, code=1, FANLINE_AMQP_URL=no_such_vhost)).out
    assert "Erased 1 event" in printed and "run it again. Dead letters that are" in printed
    assert await pipeline.value("SELECT count(*) FROM fanline.outbox") == 0


async def test_a_copy_that_a_slow_writer_commits_goes_with_the_next_run(pipeline, db, monkeypatch):
    monkeypatch.setattr(erasing, "_SETTLING_SECONDS", 0.2)
    await pipeline.declare()
    [event_id] = await pipeline.emit("user.joined", {"email": ADA}, key="user:1")
    async with database.connection(pipeline.settings) as writer, writer.transaction():
        await writer.execute(
            "INSERT INTO fanline.outbox (event_id, event_type, payload) VALUES (%s, 'a', %s)",
            [event_id, json.dumps({"email": ADA})],
        )
        [reason] = (await erase(pipeline, db, key="user:1")).incomplete
    assert "open transaction" in reason
    again = await erase(pipeline, db, key="user:1")
    assert (again.events, again.resumed, again.incomplete) == (0, 1, [])
    assert await pipeline.value("SELECT count(*) FROM fanline.outbox") == 0
    assert (await erase(pipeline, db, key="user:1")).resumed == 0
