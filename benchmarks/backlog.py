"""Measures a large backlog's drain, the relay under adverse conditions, and racing schedulers.

make backlog [ARGS="--events 10000000"] [ARGS="--only drain relay"]
"""

import argparse
import asyncio
import time
from collections import Counter
from contextlib import suppress
from statistics import median

import psutil

from benchmarks import light_app, schedulers
from benchmarks.figures import Figure, conclude
from benchmarks.stage import Stage, new_stage
from fanline import emit_async
from fanline.cli.output import note
from fanline.lifecycle import in_background
from fanline.postgres import database
from fanline.processes.children import peak_memory

SMALL, LARGE, RELAYED = 100_000, 1_000_000, 500_000
_STEP = 100_000
_VIP_SAMPLES = 5
_FILL = """
    INSERT INTO fanline.outbox (event_type, payload, available_at)
    SELECT 'counted', json_build_object('n', n), clock_timestamp() + %s::interval
    FROM generate_series(%s::integer, %s::integer) n
"""
_LOGGED = "SELECT n_tup_ins FROM pg_stat_user_tables WHERE relname = 'event_log'"
DONE = "SELECT sum(count)::bigint FROM fanline.outcome_counts WHERE outcome = 'done'"
# From the first batch's end to the last one's, so that no process's start is in it.
DRAIN_RATE = """
    SELECT (sum(cardinality(numbers)) - min(cardinality(numbers)) FILTER (WHERE at = first))
           / extract(epoch FROM max(at) - min(at))::float
    FROM applied, (SELECT min(at) AS first FROM applied) began
"""
_RELAY_RATE = """
    SELECT count(*) FILTER (WHERE published_at < last)
           / extract(epoch FROM max(published_at) - min(published_at))::float
    FROM fanline.event_log, (SELECT max(published_at) AS last FROM fanline.event_log) ended
"""
_NOT_ONCE = """
    SELECT count(*) FROM generate_series(1, %s) n
    FULL JOIN (SELECT n, count(*) AS times FROM applied, unnest(numbers) n WHERE n > 0 GROUP BY n) t
    USING (n) WHERE times IS DISTINCT FROM 1
"""


async def fill(stage: Stage, events: int, delay: str = "0") -> None:
    for first in range(1, events + 1, _STEP):
        await stage.db.execute(_FILL, [delay, first, min(first + _STEP - 1, events)])


async def watch_memory(peaks: Counter[str]) -> None:
    """Of every fanline process below this one, the autoscaler's workers included."""
    while True:
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error, ValueError):
                command = process.cmdline()
                name = command[command.index("fanline") + 1]
                peaks[name] = max(peaks[name], peak_memory(process.pid))
        await asyncio.sleep(1)


async def vip_latency(stage: Stage, number: int) -> float:
    """From the commit until the effect can be read."""
    since = await stage.value("SELECT clock_timestamp()")
    async with stage.db.transaction():
        await emit_async(stage.db, "counted", {"n": -number}, vip=True)
    began = time.perf_counter()
    async with asyncio.timeout(60):
        found = "SELECT count(*) FROM applied WHERE at > %s AND %s = ANY(numbers)"
        while not await stage.value(found, since, -number):
            await asyncio.sleep(0.02)
    return time.perf_counter() - began


async def drain(events: int) -> tuple[float, list[Figure]]:
    """Queues the events with no worker running, then lets `fanline autoscale` drain them."""
    peaks: Counter[str] = Counter()
    async with new_stage(light_app.__file__) as stage, in_background(watch_memory(peaks)):
        await stage.db.execute(light_app.SCHEMA)
        stage.start("relay")
        note(f"Writing {events:,} events")
        await fill(stage, events)
        await stage.until("Queued", _LOGGED, events)
        await stage.settle()
        stage.start("autoscale")
        await stage.until("Started", DONE, 1)
        vips = _VIP_SAMPLES if events >= LARGE else 0
        latencies = [await vip_latency(stage, number + 1) for number in range(vips)]
        workers = await stage.value("SELECT count(*) FROM fanline.workers")
        await stage.until("Applied", DONE, events + vips)
        rate = await stage.value(DRAIN_RATE)
        figures = [
            Figure(f"drain of {events:,} by {workers} workers", rate, "events/s"),
            Figure("  not applied exactly once", await stage.value(_NOT_ONCE, events), at_most=0),
        ]
    if latencies:
        figures.append(Figure("  a vip event meanwhile, slowest", max(latencies), "s", at_most=1))
    for name, peak in sorted(peaks.items()):
        figures.append(Figure(f"  peak memory of {name}", peak / 1e6, "MB", at_most=150))
    return rate, figures


async def drains(events: int) -> list[Figure]:
    # The small one lasts under a second, and the host's speed drifts, so it runs before and after.
    small = [await drain(SMALL) for _ in range(3)]
    large = {size: await drain(size) for size in sorted({LARGE, events} - {SMALL})}
    small += [await drain(SMALL) for _ in range(2)]
    base = median(rate for rate, _ in small)
    figures = [f for rate, own in small for f in own if rate == base or f.missed]
    for size, (rate, own) in large.items():
        target = 0.85 if size >= LARGE else None
        figures += [*own, Figure(f"  against {SMALL:,}", rate / base, "times", at_least=target)]
    return figures


async def relay_rate(*, snapshot: bool = False, deferred: bool = False) -> float:
    async with new_stage(light_app.__file__) as stage, database.connection(stage.settings) as old:
        await fill(stage, RELAYED * deferred, delay="1 day")
        await fill(stage, RELAYED)
        await stage.settle()
        if snapshot:
            await old.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; TABLE fanline.consumers")
        stage.start("relay")
        await stage.until("Relayed", _LOGGED, RELAYED)
        return float(await stage.value(_RELAY_RATE))


async def relay() -> list[Figure]:
    base = await relay_rate()
    held, deferred = await relay_rate(snapshot=True), await relay_rate(deferred=True)
    return [
        Figure(f"relay of {RELAYED:,} to one queue", base, "events/s"),
        Figure("  under an open snapshot", held / base, "times", at_least=0.5),
        Figure(f"  beside {RELAYED:,} deferred rows", deferred / base, "times", at_least=0.5),
    ]


def racing_schedulers() -> list[Figure]:
    result = schedulers.measure(report=note)
    name = f"{result.ticks} ticks under {result.kills} kills: not run exactly once"
    return [Figure(name, len(result.problems), at_most=0)]


def main() -> None:
    parts = {
        "drain": lambda: asyncio.run(drains(arguments.events)),
        "relay": lambda: asyncio.run(relay()),
        "schedulers": racing_schedulers,
    }
    parser = argparse.ArgumentParser(prog="make backlog", description=__doc__)
    parser.add_argument("--events", type=int, default=LARGE, help="the largest backlog")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    arguments = parser.parse_args()
    conclude([figure for part in arguments.only for figure in parts[part]()])


if __name__ == "__main__":
    main()
