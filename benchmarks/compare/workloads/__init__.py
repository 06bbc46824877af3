"""Each workload takes a run and a size, verifies the effects, and returns what it measured."""

from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass

from benchmarks.compare.contender import Contender, Job
from benchmarks.compare.contenders import LIBRARIES, ON_POSTGRES
from benchmarks.compare.measured import Measured
from benchmarks.compare.run import Run
from benchmarks.compare.workloads import commits, drains, http, keys, posts, services


@dataclass(frozen=True)
class Workload:
    job: Job
    measure: Callable[[Run, int], Awaitable[Measured]]
    sizes: tuple[int, int, int]
    """The events in a run, for a small, a medium and a large `Load`."""
    quick_sizes: tuple[int, int, int] | None = None
    """The headline workloads have none, so that a quick run is one round of a full one."""
    rounds: int = 3
    held_against: Collection[str] = ()
    """The rivals that a target names. They run in every round, and the others in the first."""
    has_rivals: bool = True
    baseline: str | None = None
    """The workload whose figure for fanline gives this one's a meaning."""

    def size_for(self, contender: Contender, *, quick: bool) -> int:
        small, medium, large = (quick and self.quick_sizes) or self.sizes
        sizes = {"tiny": small // 2, "small": small, "medium": medium, "large": large}
        return sizes[contender.load]


def _all(events: int) -> tuple[int, int, int]:
    return events, events, events


HEADLINE = ("pipeline", "end_to_end", "light", "latency", "external")
_END_TO_END = (8000, 30_000, 300_000)
WORKLOADS = {
    "pipeline": Workload(
        "pipeline",
        posts.pipeline,
        (2500, 8000, 40_000),
        held_against=(*LIBRARIES, "faststream_batched", "ceiling"),
    ),
    "end_to_end": Workload(
        "end_to_end", services.throughput, _END_TO_END, held_against=(*LIBRARIES, *ON_POSTGRES)
    ),
    "bystanders": Workload("bystanders", services.throughput, _END_TO_END, baseline="end_to_end"),
    "light": Workload("light", drains.counted, (10_000, 30_000, 300_000), held_against=LIBRARIES),
    "latency": Workload("pipeline", posts.latency, _all(800), held_against=LIBRARIES),
    "external": Workload("external", drains.called, (5000, 15_000, 20_000), held_against=LIBRARIES),
    "writers": Workload("light", commits.waking, _all(9600), _all(3200), 1, has_rivals=False),
    # Runs of about one length, so that the wait for the last retry weighs the same in each.
    "retry": Workload("retry", drains.counted, (15_000, 48_000, 100_000), (2500, 15_000, 30_000)),
    "http": Workload(
        "http",
        http.posts_per_second,
        (6000, 6000, 15_000),
        (1500, 1500, 4000),
        held_against=("fastapi",),
    ),
    "ordered": Workload("ordered", keys.ordered, _all(150_000), _all(60_000), baseline="light"),
    "one_key": Workload("ordered", keys.one_key, _all(100_000), _all(20_000), rounds=1),
    "keyed_emit": Workload("ordered", commits.keyed, _all(9600), _all(3200), rounds=1),
    "held": Workload("ordered", keys.held, _all(1_000_000), _all(30_000), rounds=1),
    "timers": Workload("ordered", keys.timers, _all(1_000_000), _all(30_000), rounds=1),
    "rate": Workload("limited", keys.rate, _all(40_000), _all(11_000), rounds=1),
    "between_services": Workload(
        "between",
        services.throughput,
        (8000, 30_000, 150_000),
        (3000, 8000, 40_000),
        held_against=LIBRARIES,
        baseline="end_to_end",
    ),
    "end_to_end_latency": Workload(
        "end_to_end", services.latency, _all(800), _all(200), has_rivals=False
    ),
    "between_latency": Workload(
        "between", services.latency, _all(800), _all(200), has_rivals=False
    ),
}
