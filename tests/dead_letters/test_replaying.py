import asyncio
import time
from datetime import UTC, datetime, timedelta

import pytest

from fanline.dead_letters import ReplayOptions, Selection, replay, replay_run
from fanline.dead_letters.replay_run import SMALL_SELECTION, TRIAL
from fanline.lifecycle import in_background
from tests.dead_letters.archive import Archive, death, envelope


@pytest.fixture
def send(pipeline):
    async def sending(*, progress=lambda _: None, cancel=None, **options):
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
        archive = Archive(db)
        while True:
            sent = await archive.take_outbox()
            await archive.complete(*(name for name in sent if not (fails(name) or hangs(name))))
            for name in filter(fails, sent):
                await archive.arrive(name, headers=death() | sent[name])
            await asyncio.sleep(0.005)


async def test_a_replay_is_the_same_event_for_that_consumer_alone(archive, send):
    await archive.subscribe()
    data = b'{"price": 1.10, "nul": "\\u0000", "name": "\xc3\xa9"}'
    body = b'{"data":%s,"event_id":"a","event_type":"order.paid",' % data
    body += b'"occurred_at":"2026-01-02T03:04:05Z"}'
    await archive.arrive(body, headers=death() | {"traceparent": "00-ab", "x": "y"}, key="shop.vip")

    assert (await send(wait=False)).replayed == 1

    assert await archive.rows(
        "SELECT event_id, target, vip, occurred_at, payload::text, headers FROM fanline.outbox"
    ) == [
        ("a", "shop", True, datetime(2026, 1, 2, 3, 4, 5, tzinfo=UTC), data.decode(),
         {"traceparent": "00-ab", "x": "y", "fanline-replay": "1"})
    ]  # fmt: skip
    assert await archive.states() == {"a": "replayed"}


@pytest.mark.parametrize("skew", [timedelta(hours=-1), timedelta(0), timedelta(hours=1)])
async def test_only_a_new_death_reopens_whatever_the_workers_clock(archive, send, skew):
    await archive.subscribe()
    deaths = [death(at=datetime.now(UTC) + skew)]
    await archive.arrive("a", headers=deaths[0])
    for error in ("second", "third"):
        await send(wait=False)
        carried = (await archive.take_outbox())["a"]
        for stale in deaths:
            await archive.arrive("a", headers=stale)
        assert await archive.states() == {"a": "replayed"}

        deaths.append(death(error=error, at=datetime.now(UTC) + skew) | carried)
        await archive.arrive("a", headers=deaths[-1])
        (letter,) = await archive.all()
        assert (letter.state, letter.error, letter.replays) == ("open", error, len(deaths) - 1)


async def test_what_cannot_be_replayed_is_skipped_and_named(archive, send):
    await archive.subscribe()
    await archive.arrive(b"junk", envelope("b", event_type="other"), "good", "done")
    await archive.complete("done")

    preview = await send(dry_run=True)
    assert (preview.replayed, preview.skipped, await archive.take_outbox()) == (1, 2, {})
    result = await send(wait=False)

    assert list(await archive.take_outbox()) == ["good"]
    assert [skip.ids for skip in result.skips] == [[1], [2]]
    assert "dlq edit" in result.skips[0].why and "subscribes to other" in result.skips[1].why


async def test_an_unsendable_row_replays_once_its_consumer_exists(archive, send):
    await archive.rows(
        "INSERT INTO fanline.outbox (event_id, event_type, target, payload) "
        """VALUES ('a', 'order.paid', 'shop', '{"n":  "é"}')"""
    )
    set_aside = """WITH gone AS (DELETE FROM fanline.outbox RETURNING outbox)
                   SELECT fanline.set_aside(outbox, 'no such consumer') FROM gone"""
    await archive.rows(set_aside)
    assert (await send()).skipped == 1

    await archive.subscribe()
    await send(wait=False)
    assert await archive.rows("SELECT payload::text FROM fanline.outbox") == [('{"n":  "é"}',)]
    await archive.rows(set_aside)
    assert await archive.states() == {"a": "open"}


async def test_a_letter_without_a_consumer_goes_to_all(archive, send, pool):
    await archive.subscribe(working=True)
    await archive.arrive("a", headers={}, key="")
    async with in_background(handle(pool)):
        assert (await send()).done == 1


async def test_it_halts_after_the_trial_and_tries_the_others_first_next_time(archive, send, pool):
    await archive.subscribe(working=True)
    names = numbered(60)
    await archive.arrive(*names)
    async with in_background(handle(pool, fails=lambda name: name in names[:TRIAL])):
        first = await send()
        assert (first.outcome, first.replayed, first.done) == ("halted", TRIAL, 0)
        while (await archive.states())[names[TRIAL - 1]] != "open":
            await asyncio.sleep(0.01)

        second = await send(max_deaths=TRIAL, limit=55)
        assert (second.outcome, second.done, second.died) == ("finished", 55, 0)
        third = await send(max_deaths=TRIAL)
        assert (third.outcome, third.died) == ("finished", TRIAL)


async def test_it_halts_in_mid_run(archive, send, pool):
    await archive.subscribe(working=True)
    await archive.arrive(*numbered(1000))
    async with in_background(handle(pool, fails=lambda name: name >= "e0040")):
        result = await send()

    assert (result.outcome, result.done) == ("halted", 40)
    assert result.replayed <= 80


async def test_events_that_are_slow_to_die_stop_it_before_any_death(archive, send, pool):
    await archive.subscribe(working=True)
    await archive.arrive(*numbered(1000))
    async with in_background(handle(pool, hangs=lambda name: name >= "e0040")):
        result = await send(patience=0.1)

    assert (result.outcome, result.done, result.replayed) == ("stalled", 40, 80)


async def test_without_a_worker_few_are_queued_and_many_are_not(archive, send, monkeypatch):
    monkeypatch.setattr(replay_run, "IDLE_SECONDS", 0.05)
    monkeypatch.setattr(replay_run, "_OBSTACLE_SECONDS", 0.1)
    await archive.subscribe()
    await archive.arrive(*numbered(SMALL_SELECTION + TRIAL))

    many, few = await send(), await send()

    assert (many.outcome, many.replayed) == ("stalled", TRIAL)
    assert (few.outcome, few.replayed) == ("queued", SMALL_SELECTION)
    assert "No worker of shop" in few.why


async def test_without_a_relay_a_letter_is_queued(archive, send):
    await archive.subscribe(working=True)
    await archive.arrive("a")

    result = await send()

    assert (result.outcome, result.why) == ("queued", "No relay is publishing (`fanline relay`).")


async def test_interrupted_and_concurrent_runs_replay_nothing_twice(archive, send):
    await archive.subscribe()
    await archive.arrive(*numbered(4500))
    cancel = asyncio.Event()

    first = await send(wait=False, cancel=cancel, progress=lambda _: cancel.set())
    others = await asyncio.gather(*(send(wait=False) for _ in range(3)))

    assert (first.outcome, first.replayed) == ("cancelled", 1000)
    assert sum(result.replayed for result in others) == 3500
    counts = "SELECT count(*), count(DISTINCT event_id) FROM fanline.outbox"
    assert await archive.rows(counts) == [(4500, 4500)]
    assert await archive.rows("SELECT sum(letters) FROM fanline.dead_letter_actions") == [(4500,)]


async def test_the_rate_and_the_limit_hold(archive, send):
    await archive.subscribe()
    await archive.arrive(*numbered(100))
    began = time.monotonic()

    result = await send(wait=False, rate=100, limit=45)

    assert time.monotonic() - began >= 0.4
    assert result.replayed == len(await archive.take_outbox()) == 45
