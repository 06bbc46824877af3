"""Runs an hour at half of the top rate, with expiry all the while, and looks for growth.

make soak [ARGS="--minutes 2 --rate 500 --burst 20000"]

The retention is a twelfth of the time, so the scheduler starts expiry every minute. Another session
holds a snapshot for the last sixth.
"""

import argparse
import asyncio
import json
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median
from typing import TextIO

import psutil
import redis

from benchmarks import tally_app
from benchmarks.figures import Figure, conclude, positive
from benchmarks.ledger import Ledger
from benchmarks.stage import Stage, new_stage
from fanline.cli.output import note
from fanline.lifecycle import task_group
from fanline.maintenance.monitoring.watching import Watcher
from fanline.postgres import database
from fanline.postgres.queries import fetch
from fanline.processes.children import Child

SAMPLES_FILE = Path(__file__).parents[1] / "build/soak.jsonl"
_PROCESSES = {
    "relay": ("relay",),
    "worker 1": ("consume", "tally"),
    "worker 2": ("consume", "tally"),
    "scheduler": ("scheduler",),
    "archiver": ("dlq", "archive"),
}
_COMMITS_PER_SECOND = 20
_SAMPLE_SECONDS = 5
_BURSTS = 3
# What counts as no growth. The sizes rise and fall with each expiry and vacuum.
_MOST_GROWTH, _MOST_ADDED_LAG_SECONDS = 1.1, 0.25
_SMALL_TABLE_MEGABYTES = 10
_TABLES = """
    SELECT coalesce(pg_partition_root(relid), relid::regclass)::text,
           sum(pg_total_relation_size(relid))::float / 1e6
    FROM pg_stat_user_tables WHERE schemaname = 'fanline' GROUP BY 1
"""


@dataclass(frozen=True)
class Sample:
    seconds: float
    emitted: int
    lag: float
    """The longest time from emit to effect since the last sample."""
    memory: dict[str, float]
    servers: dict[str, float]
    tables: dict[str, float]
    """These three are in megabytes."""
    concerns: list[str]


@dataclass
class Soak:
    stage: Stage
    processes: dict[str, Child]
    log: TextIO
    ledger: Ledger = field(default_factory=Ledger)
    samples: list[Sample] = field(default_factory=list)

    async def top_rate(self, when: str, events: int) -> float:
        rates = []
        for _ in range(_BURSTS):
            await self.ledger.emit(self.stage.db, events)
            rates.append(await self.ledger.drain_rate(self.stage.db, events))
        note(f"The top rate {when}: {', '.join(f'{rate:,.0f}' for rate in rates)} events/s")
        return median(rates)

    async def write(self, rate: float, began: float, seconds: float) -> None:
        """A writer that falls behind catches up, with at most a second's events in a commit."""
        first = self.ledger.emitted
        async with database.connection(self.stage.settings) as db:
            while (elapsed := time.monotonic() - began) < seconds:
                if (due := round(first + rate * elapsed) - self.ledger.emitted) > 0:
                    await self.ledger.emit(db, min(due, round(rate) + 1))
                await asyncio.sleep(began + elapsed + 1 / _COMMITS_PER_SECOND - time.monotonic())

    async def watch(self, began: float, seconds: float) -> None:
        watcher, db = Watcher(self.stage.settings), self.stage.db
        broker = psutil.Process(self.stage.servers.rabbitmq.pid)
        members = {name: psutil.Process(child.pid) for name, child in self.processes.items()}
        with redis.Redis.from_url(self.stage.settings.redis_url) as cache:
            while time.monotonic() - began + _SAMPLE_SECONDS < seconds:
                await asyncio.sleep(_SAMPLE_SECONDS)
                self.require_running()
                lag = await self.ledger.collect(db)
                sample = Sample(
                    time.monotonic() - began,
                    self.ledger.emitted,
                    time.time() - self.ledger.last_effect if lag is None else lag,
                    {name: each.memory_info().rss / 1e6 for name, each in members.items()},
                    {
                        "RabbitMQ": broker.memory_info().rss / 1e6,
                        "Redis": cache.info("memory")["used_memory"] / 1e6,
                    },
                    dict(await fetch(db, _TABLES)),
                    [concern.kind for concern in (await watcher.verdict()).concerns],
                )
                self.keep(sample)

    def keep(self, sample: Sample) -> None:
        if not self.samples or sample.seconds // 60 > self.samples[-1].seconds // 60:
            note(
                f"Minute {sample.seconds // 60:.0f}: lag {sample.lag:.2f} s, tables "
                f"{sum(sample.tables.values()):,.0f} MB {' '.join(sample.concerns)}"
            )
        self.samples.append(sample)
        print(json.dumps(asdict(sample)), file=self.log, flush=True)

    def require_running(self) -> None:
        for name, child in self.processes.items():
            if not child.running:
                raise RuntimeError(f"The {name} has exited: {child.last_words}")


def growth(samples: Sequence[Sample]) -> list[Figure]:
    """The last third of these samples against the first."""
    third = max(1, len(samples) // 3)
    early, late = samples[:third], samples[-third:]

    def peaks(name: str, size: Callable[[Sample], float], most: float | None) -> Figure:
        before, after = max(map(size, early)), max(map(size, late))
        ratio = after / max(before, _SMALL_TABLE_MEGABYTES)
        return Figure(f"{name}: {before:,.0f} MB, then {after:,.0f}", ratio, "times", most)

    before, after = (median(sample.lag for sample in part) for part in (early, late))
    name = f"lag: {before:.2f} s, then {after:.2f}"
    figures = [Figure(name, after - before, "s more", _MOST_ADDED_LAG_SECONDS)]
    last = samples[-1]
    figures += [peaks(n, lambda s, n=n: s.memory[n], _MOST_GROWTH) for n in last.memory]
    figures += [peaks(n, lambda s, n=n: s.servers[n], None) for n in last.servers]
    figures += [
        peaks(table, lambda s, table=table: s.tables.get(table, 0), _MOST_GROWTH)
        for table, megabytes in sorted(last.tables.items())
        if megabytes > _SMALL_TABLE_MEGABYTES
    ]
    return figures


def findings(soak: Soak, steady_from: float, snapshot_at: float) -> list[Figure]:
    """No vacuum can free what an open snapshot may see, so growth is judged before it opens."""
    steady = [each for each in soak.samples if steady_from <= each.seconds <= snapshot_at]
    held = [each for each in soak.samples if each.seconds > snapshot_at] or soak.samples[-1:]
    figures = [
        *growth(steady),
        Figure("longest lag before the snapshot", max(each.lag for each in steady), "s"),
        Figure("longest lag under it", max(each.lag for each in held), "s"),
        Figure("all tables before it", sum(steady[-1].tables.values()), "MB"),
        Figure("all tables at its end", sum(held[-1].tables.values()), "MB"),
    ]
    for kind in sorted({kind for each in soak.samples for kind in each.concerns}):
        times = [each.seconds for each in soak.samples if kind in each.concerns]
        name = f"concern {kind}, first at {times[0]:.0f} s"
        figures.append(Figure(name, len(times), f"of {len(soak.samples)} samples"))
    return figures


async def measure(seconds: int, rate: float | None, burst: int, log: TextIO) -> list[Figure]:
    retention, snapshot_at = seconds // 12, seconds * 5 / 6
    setting = os.environ["FANLINE_RETENTION"] = f"{retention}s"  # `Watcher` reads it too.
    async with new_stage(tally_app.__file__) as stage, database.connection(stage.settings) as old:
        await stage.db.execute(tally_app.SCHEMA)
        processes = {n: stage.start(*c, FANLINE_RETENTION=setting) for n, c in _PROCESSES.items()}
        soak = Soak(stage, processes, log)
        # The two workers, and the scheduler as housekeeping's.
        await stage.until("Workers", "SELECT count(*) FROM fanline.workers", 3)
        await soak.ledger.emit(stage.db, burst // 10 + 1)
        await soak.ledger.until_applied(stage.db)
        first = await soak.top_rate("at first", burst)
        rate = rate or first / 2
        note(f"{rate:,.0f} events/s for {seconds // 60} minutes, with a retention of {setting}")
        began, emitted = time.monotonic(), soak.ledger.emitted
        async with task_group() as tasks:
            tasks.create_task(soak.write(rate, began, seconds))
            tasks.create_task(soak.watch(began, seconds))
            await asyncio.sleep(snapshot_at)
            await old.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        written = (soak.ledger.emitted - emitted) / seconds
        await soak.ledger.until_applied(stage.db)
        held = await soak.top_rate("under the snapshot", burst)
        await old.execute("ROLLBACK")
        after = await soak.top_rate("afterwards", burst)
        soak.require_running()
        await asyncio.gather(*(child.stop() for child in processes.values()))
        await soak.ledger.collect(stage.db)
    return [
        Figure("the first top rate", first, "events/s"),
        Figure(f"the steady rate, {written:,.0f} events/s", written / rate, "of plan", None, 0.98),
        *findings(soak, 3 * retention, snapshot_at),
        Figure("the top rate under the snapshot", held / first, "times", at_least=0.85),
        Figure("the top rate afterwards", after / first, "times", at_least=0.85),
        Figure(f"all {soak.ledger.emitted:,} effects once", soak.ledger.balances, at_least=1),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="make soak", description=__doc__)
    add = parser.add_argument
    add("--minutes", type=positive, default=60)
    add("--rate", type=positive, help="events a second; by default half of the top rate")
    add("--burst", type=positive, default=300_000, help="events in each run of the top rate")
    options = parser.parse_args()
    SAMPLES_FILE.parent.mkdir(exist_ok=True)
    with SAMPLES_FILE.open("w") as log:
        figures = asyncio.run(measure(60 * options.minutes, options.rate, options.burst, log))
    note(f"The samples are in {SAMPLES_FILE}.")
    conclude(figures)


if __name__ == "__main__":
    main()
