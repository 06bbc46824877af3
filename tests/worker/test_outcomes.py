"""Each row of the outcome table, through a real worker."""

import json
from itertools import pairwise

import pika.spec
import pytest
import redis

from fanline.retry_state import read_death, read_retry_state
from tests.support.waiting import eventually
from tests.worker.apps import BOTH_KINDS


def by_event(letters):
    return {json.loads(letter.body)["event_id"]: letter for letter in letters}


@pytest.mark.parametrize("kind", BOTH_KINDS)
async def test_a_bad_event_takes_no_good_one_with_it(shop, pipeline, kind):
    await shop.declare()
    good = await shop.queue_up(kind, *[{}] * 40)
    flaky, hopeless, permanent, quitter = await shop.queue_up(
        kind,
        {"do": "raise ValueError('not yet')", "times": 2},
        {"do": "raise KeyError('never')"},
        {"do": "raise Permanent('no such order')"},
        {"do": "sys.exit(3)"},
    )
    good += await shop.queue_up(kind, *[{}] * 40)
    worker = pipeline.start("consume", "shop")

    dead = by_event(await shop.dead_letters(3))
    await shop.has_effects([*good, flaky])
    assert {call.attempt for event_id in good for call in shop.calls(event_id)} == {1}
    assert {call.attempt for call in shop.calls(flaky)} == {1, 2, 3}
    deaths = {event_id: read_death(letter.headers) for event_id, letter in dead.items()}
    assert {event_id: (d.reason, d.error_type) for event_id, d in deaths.items()} == {
        hopeless: ("exhausted", "KeyError"),
        permanent: ("permanent", "Permanent"),
        quitter: ("exhausted", "SystemExit"),
    }
    assert [f.attempt for f in read_retry_state(dead[hopeless].headers).history] == [1, 2, 3, 4]
    assert read_retry_state(dead[permanent].headers).attempt == 1
    assert "in obey" in deaths[hopeless].traceback
    assert await worker.terminate() == 0
    assert await pipeline.value("SELECT count(*) FROM fanline.inbox") == 81


@pytest.mark.parametrize("kind", BOTH_KINDS)
async def test_a_repeat_is_applied_once_with_or_without_its_redis_key(shop, pipeline, kind):
    await shop.declare()
    await shop.queue_up(kind, {}, {}, event_ids=["same", "same"])
    pipeline.start("consume", "shop")
    await shop.has_effects(["same"])
    with redis.Redis.from_url(pipeline.settings.redis_url) as client:
        await eventually(lambda: 0 < client.ttl("processed:shop:same") <= 3600)
        await shop.queue_up(kind, {}, event_ids=["same"])
        await eventually(lambda: pipeline.counts("shop"), {"done": 1, "duplicate": 2})
        client.flushdb()
        await shop.queue_up(kind, {}, event_ids=["same"])
        await eventually(lambda: pipeline.counts("shop"), {"done": 1, "duplicate": 3})
        # A key that some other database left here hides nothing.
        client.set("processed:shop:other", "1")
    await shop.queue_up(kind, {}, event_ids=["other"])
    await shop.has_effects(["same", "other"])


async def test_poison_messages_are_dead_letters_with_their_bytes(shop, pipeline):
    await shop.declare()
    lane = {"exchange": "", "key": "shop.worker"}
    event = {"event_type": "order.paid", "data": {}}
    odd_headers = {"note": b"\xff\xfe", b"\xff": 1, "fanline-journey": '{"attempt": -1}'}
    await pipeline.publish(event | {"event_id": "odd"}, headers=odd_headers, **lane)
    bodies = [b"\xff\x00not json", b"", b"[" * 100_000, json.dumps(event).encode()]
    await pipeline.publish(*bodies, event | {"event_id": "good"}, **lane)
    worker = pipeline.start("consume", "shop")

    await shop.has_effects(["odd", "good"])
    letters = await shop.dead_letters(4)
    assert sorted(letter.body for letter in letters) == sorted(bodies)
    assert {read_death(letter.headers).reason for letter in letters} == {"malformed"}
    assert await worker.terminate() == 0
    assert worker.log.count("Consuming") == 1
    assert await pipeline.depth("shop.worker") == 0


async def test_data_of_the_wrong_type_is_dead_at_once(shop, pipeline):
    await shop.declare("data=dict[str, int]")
    good, bad = await shop.queue_up("order.paid", {"n": 1}, {"n": "one"})
    pipeline.start("consume", "shop")
    (letter,) = await shop.dead_letters(1)
    await shop.has_effects([good])
    assert read_death(letter.headers).reason == "invalid_data"
    assert shop.calls(bad) == []


async def test_a_transaction_left_aborted_or_ended_is_a_failure(shop, pipeline):
    await shop.declare("retry=Retry.never()")
    write = "await db.execute('INSERT INTO effects VALUES (1)')"
    swallow = "try: await db.execute('SELECT 1/0')\n except Exception: pass"
    good, *bad = await shop.queue_up(
        "order.paid",
        {},
        {"do": swallow},
        {"do": "await db.commit()"},
        {"do": "await db.execute('COMMIT')"},
        {"do": "await db.rollback()"},
        {"do": "await db.execute('ROLLBACK; BEGIN')"},
        {"do": "await db.close()"},
        {"do": f"await db.rollback(); {write}; await db.commit()"},
        {"do": f"await db.execute('ROLLBACK'); {write}"},
        {"do": f"await db.execute('ROLLBACK')\n async with db.transaction(): {write}"},
    )
    pipeline.start("consume", "shop")
    assert by_event(await shop.dead_letters(9)).keys() == set(bad)
    await shop.has_effects([good])
    assert await pipeline.rows("SELECT event_id FROM fanline.inbox") == [(good,)]


@pytest.mark.parametrize("kind", BOTH_KINDS)
async def test_the_time_limit_ends_a_handler_that_hangs_or_blocks(shop, pipeline, kind):
    await shop.declare("timeout=1, retry=Retry.never()")
    good = await shop.queue_up(kind, {"do": "await asyncio.sleep(0.2)"})
    stuck = ["await asyncio.sleep(999)", "time.sleep(999)", "while True: pass"]
    if kind == "order.paid":
        stuck[2] = "await db.execute('SELECT pg_sleep(999)')"
    bad = await shop.queue_up(kind, *({"do": code} for code in stuck))
    worker = pipeline.start("consume", "shop")

    dead = by_event(await shop.dead_letters(3))
    await shop.has_effects(good)
    assert dead.keys() == set(bad)
    assert {read_death(dead[each].headers).error_type for each in bad} == {"TimeLimitExceeded"}
    assert "in act" in read_death(dead[bad[1]].headers).place
    assert await worker.terminate() == 0


async def test_retries_wait_by_rule_keep_their_lane_and_keep_small_headers(shop, pipeline):
    pipeline.configure(retry_delays=("50ms", "100ms", "150ms", "200ms", "250ms", "300ms"))
    await shop.declare("retry={KeyError: ['60ms'], LookupError: Retry.never()}")
    huge, own_rule, never = await shop.queue_up(
        "order.shipped",
        {"do": "raise ValueError(os.urandom(4).hex() + '\\x00\"é\\U0001f600' * 250_000)"},
        {"do": "raise KeyError"},
        {"do": "raise IndexError"},
        vip=True,
    )
    worker = pipeline.start("consume", "shop")

    letter = by_event(await shop.dead_letters(3))[huge]
    calls = shop.calls(huge)
    assert [(call.attempt, call.vip) for call in calls] == [(n, True) for n in range(1, 8)]
    assert all(b.at - a.at >= 0.05 * a.attempt for a, b in pairwise(calls))
    assert (len(shop.calls(own_rule)), len(shop.calls(never))) == (2, 1)
    assert len(b"".join(pika.spec.BasicProperties(headers=letter.headers).encode())) < 8192
    assert read_death(letter.headers).error.endswith("[cut]")
    assert worker.log.count("Consuming") == 1


async def test_a_short_wait_overtakes_a_long_one(shop, pipeline):
    pipeline.configure(retry_delays=("100ms", "10m"))
    await shop.open()
    (slow,) = await pipeline.emit("order.paid", {"do": "raise ValueError"})
    await eventually(lambda: pipeline.depth("shop.retry.10m"), 1)
    quick = await pipeline.emit("order.paid", {"do": "raise ValueError", "times": 1})
    await shop.has_effects(quick)
    assert [call.attempt for call in shop.calls(slow)] == [1, 2]


async def test_retry_after_waits_in_a_queue_or_else_in_the_outbox(shop, pipeline):
    await shop.open()
    ids = await pipeline.emit(
        "order.shipped",
        {"do": "raise RetryAfter(0.15)", "once": True},
        {"do": "raise RetryAfter(1.5)", "once": True},
        vip=True,
    )
    await shop.has_effects(ids)
    for event_id, seconds in zip(ids, (0.15, 1.5), strict=True):
        first, second = shop.calls(event_id)
        assert (second.attempt, second.vip) == (1, True)
        assert second.at - first.at >= seconds
    deferred = await pipeline.rows("SELECT event_id FROM fanline.event_log WHERE target = 'shop'")
    assert deferred == [(ids[1],)]
    assert (ids[1],) not in await pipeline.rows("SELECT event_id FROM fanline.expected")


@pytest.mark.parametrize("kind", BOTH_KINDS)
async def test_large_payloads_arrive_whole(shop, pipeline, kind):
    await shop.declare()
    sizes = [5_000_000] + [900_000] * 14  # One by reference, and more than is kept in memory.
    check = "assert event.data['blob'] == 'é' * {}"
    data = [{"blob": "é" * (size // 2), "do": check.format(size // 2)} for size in sizes]
    ids = await shop.queue_up(kind, *data)
    pipeline.start("consume", "shop")
    await shop.has_effects(ids)


async def test_an_older_worker_parks_a_type_that_a_newer_one_has_subscribed(shop, pipeline):
    old = await shop.open()
    early = await pipeline.emit("order.returned", {})
    await pipeline.until("SELECT count(*) FROM fanline.event_log", 1)
    # Only what another publisher sends reaches a consumer that does not subscribe.
    await pipeline.publish({"event_id": "theirs", "event_type": "order.returned", "data": {}})
    await eventually(lambda: pipeline.counts("shop"), {"ignored": 1})

    app = pipeline.directory / "app.py"
    newer = app.read_text().replace('"order.paid"', '"order.paid", "order.returned"')
    pipeline.write_app(newer, "newer.py")
    await pipeline.declare()
    ids = early + await pipeline.emit("order.returned", *[{}] * 5)

    async def parked():
        return (await pipeline.counts("shop")).get("parked", 0) >= 25

    await eventually(parked)
    pipeline.start("consume", "shop")
    await shop.has_effects(ids)
    assert old.running
    assert {call.attempt for event_id in ids for call in shop.calls(event_id)} == {1}


async def test_an_event_emitted_by_a_handler_wakes_the_relay(shop, pipeline):
    pipeline.extra_environment["FANLINE_RELAY_POLL"] = "10m"
    await shop.declare()
    follow_up = "await emit_async(db, 'order.shipped', {}, event_id='next')"
    (first,) = await pipeline.emit("order.paid", {"do": follow_up})
    pipeline.start("relay")
    await pipeline.until("SELECT count(*) FROM fanline.event_log", 1)
    pipeline.start("consume", "shop")
    await shop.has_effects([first, "next"])
