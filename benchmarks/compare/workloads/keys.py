"""Order, held keys, rates and timers. No rival has them, so each is held against fanline itself."""

import asyncio
import tempfile
import time
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from itertools import count
from pathlib import Path
from statistics import median

import psycopg

from benchmarks.compare.measured import Measured
from benchmarks.compare.run import Disqualified, Run
from benchmarks.compare.workloads import drains
from fanline import cancel, emit

MANY_KEYS = "'k' || abs(hashint4(n) %% 10000)"
"""At random, so that a key's next event is often in the other worker's batch."""
_ONE_KEY = "'k'"
_RATE, _RATE_WINDOW_SECONDS = 1000, 10
_PASSING_EVENTS = 150_000
_TIMED_CALLS, _DUE_TIMERS = 1000, 200

_TABLES = """
    CREATE TABLE applied (batch serial, numbers int[], at timestamptz DEFAULT clock_timestamp());
    CREATE TABLE broken AS SELECT
"""
_FILL = """
    INSERT INTO fanline.outbox (event_type, payload, key)
    SELECT 'counted', json_build_object('n', n), {key} FROM generate_series(%s::int, %s) n
"""
_OUT_OF_ORDER = """
    SELECT count(*) FROM (
        SELECT n <= lag(n) OVER (PARTITION BY {key} ORDER BY batch, place) AS is_late
        FROM applied, unnest(numbers) WITH ORDINALITY AS each (n, place)) seen
    WHERE is_late AND %s
"""
_APPLIED = "SELECT sum(cardinality(numbers)) FROM applied"
_RATE_SINCE = """
    SELECT (sum(cardinality(numbers)) / extract(epoch FROM max(at) - min(at)))::float
    FROM applied WHERE batch > %s
"""
_HELD = "SELECT sum(events) FROM fanline.gates"
_PENDING = """
    INSERT INTO fanline.outbox (event_type, timer, available_at)
    SELECT 'counted', 'pending:' || md5(n::text), now() + interval '1 day' + n * interval '1 second'
    FROM generate_series(1, %s) n
"""
_LATEST_START = """
    SELECT extract(epoch FROM max(at - occurred_at))::float - %s
    FROM applied, unnest(numbers) n JOIN fanline.event_log ON (payload ->> 'n')::int = n
"""


async def ordered(run: Run, events: int, key: str = MANY_KEYS, name: str = "ordered") -> Measured:
    await run.db.execute(_TABLES)
    await run.db.execute(_FILL.format(key=key), [1, events])
    measured = await drains.counted(run, events, is_filled=True)
    await run.require_none("events overtook another", _OUT_OF_ORDER.format(key=key), True)
    return replace(measured, figures={name: measured.figures[run.job]})


async def one_key(run: Run, events: int) -> Measured:
    return await ordered(run, events, _ONE_KEY, "one_key")


async def held(run: Run, events: int) -> Measured:
    """Other keys' rate before and while one dead event holds that many, and then the replay."""
    await run.db.execute(_TABLES)
    await run.start_relay()
    passing, sent = min(events, _PASSING_EVENTS), 0

    async def rate_of_others() -> float:
        nonlocal sent
        await _queue_up(run, MANY_KEYS, events + sent + 1, events + sent + passing)
        last_batch, sent = await run.value("SELECT count(*) FROM applied"), sent + passing
        run.start_workers()
        await run.until("Events", _APPLIED, sent, every=0.2)
        return float(await run.value(_RATE_SINCE, last_batch + passing // 10_000 + 1))

    before, megabytes = await rate_of_others(), _workers_megabytes(run)
    await _queue_up(run, "'held'", 0, events, stop_workers=False)
    await run.until("Held events", _HELD, events, every=0.5)
    most_megabytes = _workers_megabytes(run)
    meanwhile = await rate_of_others()
    await run.db.execute("DELETE FROM broken")
    replaying = run.start("replay", ("-m", "fanline", "dlq", "replay", "--all", "--yes"))
    await asyncio.to_thread(replaying.wait)
    del run.processes["replay"]
    last_batch = await run.value("SELECT max(batch) FROM applied")
    await run.until("Events", _APPLIED, sent + events + 1, every=0.5)
    key = f"CASE WHEN n <= {events} THEN 'held' ELSE {MANY_KEYS} END"
    await run.require_none("events overtook another", _OUT_OF_ORDER.format(key=key), True)
    return Measured(
        {
            "beside_held": meanwhile / before,
            "held_memory": max(most_megabytes, _workers_megabytes(run)) / megabytes,
            "held_drain": await run.value(_RATE_SINCE, last_batch),
        }
    )


async def rate(run: Run, events: int) -> Measured:
    """The fewest and the most starts in any ten seconds, as a share of the rate."""
    with tempfile.NamedTemporaryFile() as file:
        environment = {**run.commands.environment, "BENCH_STARTS": file.name}
        run.commands = replace(run.commands, environment=environment)
        await run.db.execute(drains.FILL, ["called", events])
        await run.start_relay()
        run.start_workers()
        await run.until("Events", "SELECT count(*) FROM fanline.inbox", events, every=1)
        starts = sorted(map(float, Path(file.name).read_text().split()))
    if len(starts) != events or starts[-1] - starts[0] <= _RATE_WINDOW_SECONDS:
        raise Disqualified(f"{len(starts):,} calls of {events:,} fill no window. Raise --size.")
    shares = [
        (bisect_left(starts, start + _RATE_WINDOW_SECONDS) - n) / _RATE / _RATE_WINDOW_SECONDS
        for n, start in enumerate(starts)
        if start + _RATE_WINDOW_SECONDS <= starts[-1]
    ]
    return Measured({"rate_least": 100 * min(shares), "rate_most": 100 * max(shares)})


async def timers(run: Run, pending: int) -> Measured:
    """The cost of a transaction that sets or cancels a timer, with none pending and with many."""
    await run.db.execute(_TABLES)
    await run.start_relay()
    run.start_workers()
    with psycopg.connect(run.settings.database_url) as db:
        names = count()

        def median_seconds(call: Callable[[str], object], timers: list[str]) -> float:
            took = []
            for name in timers:
                began = time.perf_counter()
                call(name)
                db.commit()
                took.append(time.perf_counter() - began)
            return median(took)

        def costs() -> tuple[float, float]:
            fresh = [f"pending:{next(names) * 2654435761 % 2**32:08x}" for _ in range(_TIMED_CALLS)]
            return (
                median_seconds(lambda name: emit(db, "counted", {}, delay="1h", timer=name), fresh),
                median_seconds(lambda name: cancel(db, name), fresh),
            )

        await run.until("Workers", "SELECT count(*) FROM fanline.workers", 2)
        with_none = costs()
        await run.db.execute(_PENDING, [pending])
        await run.db.execute("CHECKPOINT")
        emitting, cancelling = (a / b for a, b in zip(costs(), with_none, strict=True))
        for n in range(1, _DUE_TIMERS + 1):
            emit(db, "counted", {"n": n}, delay=1, timer=f"due:{n}")
            db.commit()
            time.sleep(0.015)
    await run.until("Timers", _APPLIED, _DUE_TIMERS)
    late = await run.value(_LATEST_START, 1)
    return Measured({"timer_emit": emitting, "timer_cancel": cancelling, "timer_late": 1000 * late})


async def _queue_up(run: Run, key: str, first: int, last: int, stop_workers: bool = True) -> None:
    if stop_workers and (workers := run.processes.keys() - {"relay"}):
        run.kill(*workers)
    await run.db.execute(_FILL.format(key=key), [first, last])
    await run.until("Relayed events", f"SELECT {last} - count(*) FROM fanline.outbox", last, 0.5)
    await run.db.execute("VACUUM fanline.outbox")


def _workers_megabytes(run: Run) -> float:
    return max(size for name, size in run.peak_megabytes().items() if name != "relay")
