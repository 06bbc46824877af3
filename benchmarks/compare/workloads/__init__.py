"""Each workload takes a run and a size, verifies the effects, and returns what it measured."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import get_args

from benchmarks.compare.contender import Contender, Job, Load
from benchmarks.compare.measured import Measured
from benchmarks.compare.run import Run
from benchmarks.compare.workloads import drains, http, keys, posts, services


@dataclass(frozen=True)
class Workload:
    job: Job
    measure: Callable[[Run, int], Awaitable[Measured]]
    sizes: tuple[int, int, int]
    """The events in a run, for each `Load`."""
    quick_sizes: tuple[int, int, int]
    rounds: int = 3
    has_rivals: bool = True

    def size_for(self, contender: Contender, *, quick: bool) -> int:
        return (self.quick_sizes if quick else self.sizes)[get_args(Load).index(contender.load)]


_END_TO_END_SIZES = (12_000, 30_000, 150_000), (3000, 8000, 40_000)
WORKLOADS = {
    "pipeline": Workload(
        "pipeline", posts.pipeline, (4000, 10_000, 40_000), (700, 2000, 12_000), rounds=5
    ),
    "light": Workload(
        "light", drains.counted, (12_000, 30_000, 150_000), (8000, 20_000, 60_000), rounds=5
    ),
    "latency": Workload("pipeline", posts.latency, (800, 800, 800), (100, 100, 100)),
    "external": Workload("external", drains.called, (6000, 15_000, 20_000), (1500, 3000, 5000)),
    # Runs of about one length, so that the wait for the last retry weighs the same in each.
    "retry": Workload("retry", drains.counted, (15_000, 48_000, 100_000), (2500, 15_000, 30_000)),
    "http": Workload("http", http.posts_per_second, (6000, 6000, 15_000), (1500, 1500, 4000)),
    "ordered": Workload("ordered", keys.ordered, (150_000,) * 3, (60_000,) * 3, rounds=5),
    "one_key": Workload("ordered", keys.one_key, (100_000,) * 3, (20_000,) * 3),
    "keyed_emit": Workload("ordered", keys.keyed_emit, (16_000,) * 3, (3200,) * 3),
    "held": Workload("ordered", keys.held, (1_000_000,) * 3, (30_000,) * 3, rounds=1),
    "timers": Workload("ordered", keys.timers, (1_000_000,) * 3, (30_000,) * 3, rounds=1),
    "rate": Workload("limited", keys.rate, (40_000,) * 3, (11_000,) * 3),
    "end_to_end": Workload("light", services.throughput, *_END_TO_END_SIZES),
    "between_services": Workload("between", services.throughput, *_END_TO_END_SIZES),
    "end_to_end_latency": Workload(
        "light", services.latency, (800,) * 3, (200,) * 3, has_rivals=False
    ),
    "between_latency": Workload(
        "between", services.latency, (800,) * 3, (200,) * 3, has_rivals=False
    ),
}
