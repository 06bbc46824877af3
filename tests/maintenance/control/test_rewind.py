import asyncio

import pytest

from fanline.errors import FanlineError, UsageError
from fanline.lifecycle import in_background
from fanline.maintenance.accounting import Account, audit
from fanline.maintenance.control import Progress, Rewind, plan_rewind, rewind, rewinding
from tests.support.waiting import eventually


async def history(pipeline, count, *, age="1 hour", event_type="order.paid", data="{}", to=None):
    """Events from before the consumer existed."""
    rows = await pipeline.rows(
        "INSERT INTO fanline.event_log "
        "(id, published_at, occurred_at, bytes, vip, event_id, event_type, payload, target) "
        "SELECT nextval('fanline.outbox_id_seq'), now() - %s::interval, now(), 2, true, "
        "fanline.uuid7(), %s, %s, %s FROM generate_series(1, %s) RETURNING event_id",
        [age, event_type, data, to, count],
    )
    return [event_id for (event_id,) in rows]


async def in_outbox(pipeline):
    return sorted(await pipeline.rows("SELECT event_id, target, vip FROM fanline.outbox"))


async def test_it_sends_only_what_was_asked_for_and_is_not_settled(shop, pipeline, db, monkeypatch):
    monkeypatch.setattr(rewinding, "_SCANNED_ROWS", 4)
    await shop.declare()
    done, discarded, dead, twice, *fresh = await history(pipeline, 9)
    await history(pipeline, 1, age="3 hours")
    await history(pipeline, 1, age="1 minute")
    await history(pipeline, 9, event_type="order.shipped")
    await history(pipeline, 1, to="somebody-else")
    await db.execute(
        "INSERT INTO fanline.inbox (consumer, event_id, discarded) "
        "VALUES ('shop', %s, false), ('shop', %s, true)",
        [done, discarded],
    )
    await db.execute(
        "INSERT INTO fanline.dead_letters (consumer, event_id, body, reason, error) "
        "VALUES ('shop', %s, '', 'permanent', '')",
        [dead],
    )
    [replay] = await history(pipeline, 1, age="50 minutes", data='"mended"', to="shop")
    await db.execute(
        "UPDATE fanline.event_log SET event_id = %s WHERE event_id = %s", [twice, replay]
    )
    request = Rewind("shop", "2h", "30m", ("order.paid",))

    assert await plan_rewind(db, request) == Progress("shop", 0, 6)
    assert await plan_rewind(db, Rewind("shop", "2h", "30m", reprocess=True)) == Progress(
        "shop", 0, 16
    )
    assert await in_outbox(pipeline) == []
    assert await rewind(pipeline.settings, db, request) == Progress("shop", 6, 0)

    assert await in_outbox(pipeline) == sorted((id, "shop", False) for id in [twice, *fresh])
    payload = "SELECT payload FROM fanline.outbox WHERE event_id = %s"
    assert await pipeline.value(payload, [twice]) == "mended"
    assert await audit(pipeline.settings) == [Account("shop", 1, 6, 1, 1, 0)]


async def test_after_a_kill_it_resumes_and_reprocessing_runs_each_event_once_more(
    shop, pipeline, db
):
    await shop.open()
    ids = await history(pipeline, 300)
    first = pipeline.start("rewind", "shop", "--since", "2h", "--rate", "30")
    await eventually(shop.effects)
    first.kill()
    assert 0 < (await plan_rewind(db, Rewind("shop", "2h"))).sent < 300

    assert (await rewind(pipeline.settings, db, Rewind("shop", "2h"))).sent == 300
    await shop.has_effects(ids)
    assert await pipeline.value("SELECT count(*) FROM fanline.event_log") == 600
    assert await audit(pipeline.settings) == [Account("shop", 300, 0, 0, 0, 0)]

    again = ("rewind", "shop", "--since", "2h", "--reprocess")
    assert "300 events" in (await pipeline.cli(*again, code=2)).err
    assert (await pipeline.cli(*again, "--yes", "--json")).json["sent"] == 300
    await shop.has_effects(ids * 2)


async def test_a_live_event_overtakes_a_rewind_and_failures_do_not_stall_it(shop, pipeline, db):
    await shop.open()
    failing = await history(pipeline, 25, age="90 minutes", data='{"do": "raise Permanent"}')
    slow = await history(pipeline, 2000, data='{"do": "await asyncio.sleep(0.02)"}')
    await pipeline.processes[-1].logged("Consuming")

    async def feed():
        await rewind(pipeline.settings, db, Rewind("shop", "2h"))

    async with in_background(feed()):
        await eventually(shop.effects)
        [live] = await pipeline.emit("order.paid", {})
        ahead = len(await shop.effects())
        await eventually(lambda: shop.calls(live))
    order = [call.event_id for batch in shop.batches() for call in batch]
    assert set(failing) <= set(order)
    assert len(set(slow).intersection(order[: order.index(live)])) - ahead < 100


async def test_without_a_worker_it_stops_at_a_short_queue(shop, pipeline, db, monkeypatch):
    monkeypatch.setattr(rewinding, "_AHEAD_OF_NO_WORKER", 30)
    monkeypatch.setattr(rewinding, "_STALLED_SECONDS", 0.1)
    await shop.declare()
    await history(pipeline, 100)
    stalled = asyncio.Event()

    async def feed():
        await rewind(pipeline.settings, db, Rewind("shop", "2h"), on_stall=stalled.set)

    async with in_background(feed()):
        await stalled.wait()
    assert len(await in_outbox(pipeline)) == 30


async def test_a_wrong_request_is_explained(shop, pipeline, db):
    await shop.declare()
    for request, error, words in [
        (Rewind("shop", "yesterday"), UsageError, "is no time"),
        (Rewind("shop", "1h", "2h"), UsageError, "before --until"),
        (Rewind("shop", "1h", event_types=("order.lost",)), FanlineError, "not subscribed"),
    ]:
        with pytest.raises(error, match=words):
            await plan_rewind(db, request)
    for rate in (0, float("nan")):
        with pytest.raises(UsageError, match="above 0"):
            await rewind(pipeline.settings, db, Rewind("shop", "1h"), rate=rate)


async def test_a_rewind_resumes_however_long_ago_it_was_interrupted(shop, pipeline, db):
    await shop.declare()
    await history(pipeline, 5, age="21 days")
    request = Rewind("shop", "30d")

    def interrupt(sent, total):
        raise InterruptedError

    with pytest.raises(InterruptedError):
        await rewind(pipeline.settings, db, request, report=interrupt)
    await db.execute("UPDATE fanline.rewinds SET started_at = now() - interval '20 days'")
    assert await rewind(pipeline.settings, db, request) == Progress("shop", 5, 0)
