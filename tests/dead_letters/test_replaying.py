import asyncio
import time
from datetime import UTC, datetime, timedelta

import pytest

from fanline.dead_letters import ReplayOptions, Selection, replay, replaying
from fanline.dead_letters.replaying import SMALL_SELECTION, TRIAL
from fanline.lifecycle import in_background
from tests.dead_letters.morgue import Morgue, death, envelope


@pytest.fixture
def send(pipeline):
    async def sending(*, progress=None, cancel=None, **options):
        chosen = ReplayOptions(**options)
        return await replay(
            pipeline.settings, Selection(), chosen, actor="ada", progress=progress, cancel=cancel
        )

    return sending


def numbered(count):
    return [f"e{n:04}" for n in range(count)]


async def handle(pool, fails=lambda _: False, hangs=lambda _: False):
    """Plays relay and worker, so that a test decides each event's fate."""
    async with pool.connection() as db:
        morgue = Morgue(db)
        while True:
            sent = await morgue.take_outbox()
            await morgue.complete(*(name for name in sent if not (fails(name) or hangs(name))))
            for name in filter(fails, sent):
                await morgue.arrive(name, headers=death() | sent[name])
            await asyncio.sleep(0.005)


async def test_a_replay_is_the_same_event_for_that_consumer_alone(morgue, send):
    await morgue.subscribe()
    data = b'{"price": 1.10, "nul": "\\u0000", "name": "\xc3\xa9"}'
    body = b'{"data":%s,"event_id":"a","event_type":"order.paid",' % data
    body += b'"occurred_at":"2026-01-02T03:04:05Z"}'
    await morgue.arrive(body, headers=death() | {"traceparent": "00-ab", "x": "y"}, key="shop.vip")

    assert (await send(wait=False)).replayed == 1

    assert await morgue.rows(
        "SELECT event_id, target, vip, occurred_at, payload::text, headers FROM fanline.outbox"
    ) == [
        ("a", "shop", True, datetime(2026, 1, 2, 3, 4, 5, tzinfo=UTC), data.decode(),
         {"traceparent": "00-ab", "fanline-replay": "1"})
    ]  # fmt: skip
    assert await morgue.states() == {"a": "replayed"}


@pytest.mark.parametrize("skew", [timedelta(hours=-1), timedelta(0), timedelta(hours=1)])
async def test_only_a_new_death_reopens_whatever_the_workers_clock(morgue, send, skew):
    await morgue.subscribe()
    deaths = [death(at=datetime.now(UTC) + skew)]
    await morgue.arrive("a", headers=deaths[0])
    for error in ("second", "third"):
        await send(wait=False)
        carried = (await morgue.take_outbox())["a"]
        for stale in deaths:
            await morgue.arrive("a", headers=stale)
        assert await morgue.states() == {"a": "replayed"}

        deaths.append(death(error=error, at=datetime.now(UTC) + skew) | carried)
        await morgue.arrive("a", headers=deaths[-1])
        (letter,) = await morgue.all()
        assert (letter.state, letter.error, letter.replays) == ("open", error, len(deaths) - 1)


async def test_what_cannot_be_replayed_is_skipped_and_named(morgue, send):
    await morgue.subscribe()
    await morgue.arrive(b"junk", envelope("b", event_type="other"), "good", "done")
    await morgue.complete("done")

    preview = await send(dry_run=True)
    assert (preview.replayed, preview.skipped, await morgue.take_outbox()) == (1, 2, {})
    result = await send(wait=False)

    assert list(await morgue.take_outbox()) == ["good"]
    assert [skip.ids for skip in result.skips] == [[1], [2]]
    assert "dlq edit" in result.skips[0].why and "subscribes to other" in result.skips[1].why


async def test_an_unsendable_row_replays_once_its_consumer_exists(morgue, send):
    await morgue.rows(
        "INSERT INTO fanline.outbox (event_id, event_type, target, payload) "
        """VALUES ('a', 'order.paid', 'shop', '{"n":  "é"}')"""
    )
    set_aside = """WITH gone AS (DELETE FROM fanline.outbox RETURNING outbox)
                   SELECT fanline.set_aside(outbox, 'no such consumer') FROM gone"""
    await morgue.rows(set_aside)
    assert (await send()).skipped == 1

    await morgue.subscribe()
    await send(wait=False)
    assert await morgue.rows("SELECT payload::text FROM fanline.outbox") == [('{"n":  "é"}',)]
    await morgue.rows(set_aside)
    assert await morgue.states() == {"a": "open"}


async def test_a_letter_without_a_consumer_goes_to_all(morgue, send, pool):
    await morgue.subscribe(working=True)
    await morgue.arrive("a", headers={}, key="")
    async with in_background(handle(pool)):
        assert (await send()).done == 1


async def test_it_halts_after_the_trial_and_tries_the_others_first_next_time(morgue, send, pool):
    await morgue.subscribe(working=True)
    names = numbered(60)
    await morgue.arrive(*names)
    async with in_background(handle(pool, fails=lambda name: name in names[:TRIAL])):
        first = await send()
        assert (first.outcome, first.replayed, first.done) == ("halted", TRIAL, 0)
        while (await morgue.states())[names[TRIAL - 1]] != "open":
            await asyncio.sleep(0.01)

        second = await send(max_deaths=TRIAL, limit=55)
        assert (second.outcome, second.done, second.died) == ("finished", 55, 0)
        third = await send(max_deaths=TRIAL)
        assert (third.outcome, third.died) == ("finished", TRIAL)


async def test_it_halts_in_mid_run(morgue, send, pool):
    await morgue.subscribe(working=True)
    await morgue.arrive(*numbered(1000))
    async with in_background(handle(pool, fails=lambda name: name >= "e0040")):
        result = await send()

    assert (result.outcome, result.done) == ("halted", 40)
    assert result.replayed <= 80


async def test_events_that_are_slow_to_die_stop_it_before_any_death(morgue, send, pool):
    await morgue.subscribe(working=True)
    await morgue.arrive(*numbered(1000))
    async with in_background(handle(pool, hangs=lambda name: name >= "e0040")):
        result = await send(patience=0.1)

    assert (result.outcome, result.done, result.replayed) == ("stalled", 40, 80)


async def test_without_a_worker_few_are_queued_and_many_are_not(morgue, send, monkeypatch):
    monkeypatch.setattr(replaying, "_STILL_SECONDS", 0.05)
    monkeypatch.setattr(replaying, "_OBSTACLE_SECONDS", 0.1)
    await morgue.subscribe()
    await morgue.arrive(*numbered(SMALL_SELECTION + TRIAL))

    many, few = await send(), await send()

    assert (many.outcome, many.replayed) == ("stalled", TRIAL)
    assert (few.outcome, few.replayed) == ("queued", SMALL_SELECTION)
    assert "No worker of shop" in few.why


async def test_without_a_relay_a_letter_is_queued(morgue, send):
    await morgue.subscribe(working=True)
    await morgue.arrive("a")

    result = await send()

    assert (result.outcome, result.why) == ("queued", "No relay is publishing (`fanline relay`).")


async def test_interrupted_and_concurrent_runs_replay_nothing_twice(morgue, send):
    await morgue.subscribe()
    await morgue.arrive(*numbered(4500))
    cancel = asyncio.Event()

    first = await send(wait=False, cancel=cancel, progress=lambda _: cancel.set())
    others = await asyncio.gather(*(send(wait=False) for _ in range(3)))

    assert (first.outcome, first.replayed) == ("cancelled", 1000)
    assert sum(result.replayed for result in others) == 3500
    counts = "SELECT count(*), count(DISTINCT event_id) FROM fanline.outbox"
    assert await morgue.rows(counts) == [(4500, 4500)]
    assert await morgue.rows("SELECT sum(letters) FROM fanline.dead_letter_actions") == [(4500,)]


async def test_the_rate_and_the_limit_hold(morgue, send):
    await morgue.subscribe()
    await morgue.arrive(*numbered(100))
    began = time.monotonic()

    result = await send(wait=False, rate=100, limit=45)

    assert time.monotonic() - began >= 0.4
    assert result.replayed == len(await morgue.take_outbox()) == 45
