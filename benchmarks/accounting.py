"""Measures what the relay's running check costs, at several sizes of the event log.

python -m benchmarks.accounting [--events 1000000 10000000] [--idle 60] [--lost 1000000]
"""

import argparse
import asyncio
import time
from contextlib import suppress
from statistics import median

import psutil

from benchmarks import light_app
from benchmarks.figures import Figure, conclude
from benchmarks.stage import Stage, new_stage
from fanline.cli.output import note
from fanline.lifecycle import in_background
from fanline.maintenance.accounting import audit
from fanline.outbox_relay.accounting.check import Check
from fanline.postgres import database

_STEP = 500_000
_ROUNDS = 9
_SUBSCRIBE_LONG_AGO = "UPDATE fanline.subscriptions SET since = 'epoch'"
# Passes of a thousand rows, a millisecond apart, from a minute ago on.
_FILL = """
    WITH logged AS (
        INSERT INTO fanline.event_log
            (id, published_at, occurred_at, bytes, vip, event_id, event_type, payload)
        SELECT n, %(start)s + n / 1000 * interval '1 millisecond', now(), 8, false,
               fanline.uuid7(), 'counted', '{"n": 0}'
        FROM generate_series(%(first)s::bigint, %(last)s) n RETURNING event_id, event_type
    )
    INSERT INTO fanline.inbox (consumer, event_id, event_type)
    SELECT name, event_id, event_type FROM logged, fanline.consumers WHERE %(done)s
"""
_ACCOUNTED_FOR = "SELECT min(id) FROM fanline.watermarks"


async def fill(stage: Stage, kept: int, events: int, *, done: bool) -> None:
    start = await stage.value("SELECT now() - interval '1 minute'")
    for first in range(kept + 1, events + 1, _STEP):
        last = min(first + _STEP - 1, events)
        await stage.db.execute(_FILL, {"start": start, "first": first, "last": last, "done": done})


def cpu_seconds(backend: int) -> float:
    """Of this process, which stands for the relay, and of its connection's server process."""
    return time.process_time() + sum(psutil.Process(backend).cpu_times()[:2])


def cpu_of_all(stage: Stage) -> float:
    """Of this process and of the servers, which all run in the stage's home."""
    total = time.process_time()
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.cwd().startswith(str(stage.servers.home)):
                total += sum(process.cpu_times()[:4])
    return total


async def idle_share(stage: Stage, seconds: float) -> float:
    before = cpu_of_all(stage)
    await asyncio.sleep(seconds)
    return 100 * (cpu_of_all(stage) - before) / seconds


async def at_size(stage: Stage, kept: int, events: int, idle: float) -> list[Figure]:
    note(f"Filling the log to {events:,} events")
    await fill(stage, kept, events, done=True)
    await stage.settle()
    check, label = Check(stage.settings), f"{events:,} kept"
    async with database.connection(stage.settings) as db:
        began = cpu_seconds(db.info.backend_pid)
        while await stage.value(_ACCOUNTED_FOR) != events:
            await check.round(db)
        each = (cpu_seconds(db.info.backend_pid) - began) / (events - kept)
        rounds = []
        for _ in range(_ROUNDS):
            began = time.monotonic()
            await check.round(db)
            rounds.append(time.monotonic() - began)
    began = time.monotonic()
    await audit(stage.settings)
    whole_audit = time.monotonic() - began
    without = await idle_share(stage, idle)
    async with in_background(check.run()):
        running = await idle_share(stage, idle)
    return [
        Figure(f"{label}: CPU to pass a done event", each * 1e6, "µs"),
        Figure(f"{label}: an idle round", median(rounds) * 1000, "ms"),
        Figure(f"{label}: an audit of all", whole_audit, "s"),
        Figure(f"{label}: idle CPU without the check", without, "% of a core"),
        Figure(f"{label}: idle CPU that it adds", running - without, "% of a core", at_most=2),
    ]


async def mass_loss(stage: Stage, kept: int, lost: int) -> Figure:
    """The events are in the log and in no queue."""
    await fill(stage, kept, kept + lost, done=False)
    check = Check(stage.settings)
    await check.round(stage.db)
    began = time.monotonic()
    assert await check.round(stage.db) == lost
    return Figure(f"{lost:,} lost: resent", lost / (time.monotonic() - began), "events/s")


async def measure(sizes: list[int], idle: float, lost: int) -> list[Figure]:
    figures, kept = [], 0
    async with new_stage(light_app.__file__) as stage:
        await stage.db.execute(_SUBSCRIBE_LONG_AGO)
        for events in sorted(sizes):
            figures += await at_size(stage, kept, events, idle)
            kept = events
        return [*figures, await mass_loss(stage, kept, lost)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, nargs="+", default=[1_000_000, 10_000_000])
    parser.add_argument("--idle", type=float, default=60, help="seconds of each idle period")
    parser.add_argument("--lost", type=int, default=1_000_000)
    given = parser.parse_args()
    conclude(asyncio.run(measure(given.events, given.idle, given.lost)))
