"""What fanline costs: CPU and memory in the pipeline, ten times the posts, and standing idle."""

import asyncio
import time
from statistics import mean, median

from benchmarks.compare.arena import Arena
from benchmarks.compare.contenders import CONTENDERS
from benchmarks.compare.measured import STOLEN
from benchmarks.compare.results import Results
from benchmarks.compare.run import SERVERS
from benchmarks.compare.workloads import WORKLOADS
from benchmarks.figures import Figure
from fanline.cli.output import note

_FANLINE = CONTENDERS["fanline"]
_SETTLING_SECONDS = 3
# The ten consumers, and the scheduler as housekeeping's worker.
_STARTED = "SELECT count(*) FROM fanline.workers"
_HEARTBEATS = 11


async def figures(arena: Arena, results: Results, *, quick: bool) -> list[Figure]:
    found = []
    if runs := results.runs["pipeline", "fanline"]:
        for name in (name for name in runs[0].cpu_per_thousand if name != STOLEN):
            seconds = median(run.cpu_per_thousand.get(name, 0) for run in runs)
            whose = name if name in SERVERS.values() else f"fanline {name}"
            found.append(Figure(f"CPU for 1,000 posts: {whose}", seconds, "s"))
        for name in runs[0].megabytes:
            most = max(run.megabytes[name] for run in runs)
            found.append(Figure(f"peak memory: fanline {name}", round(most), "MB"))
        if not quick:
            found.append(await _tenfold(arena))
    return [*found, await _idle(arena, 15 if quick else 60)]


async def _tenfold(arena: Arena) -> Figure:
    """Against usual runs just before and after, since a shared host's speed drifts."""
    workload = WORKLOADS["pipeline"]
    usual = workload.size_for(_FANLINE, quick=False)

    async def rate(posts: int) -> float:
        async with arena.run(_FANLINE, workload.job) as run:
            measured = await workload.measure(run, posts)
        note(f"{posts:,} posts: {measured}")
        return measured.figures["pipeline"]

    before, tenfold, after = [await rate(posts) for posts in (usual, 10 * usual, usual)]
    ratio = tenfold / mean((before, after))
    return Figure(f"pipeline at {10 * usual:,} posts", ratio, "times the rate", at_least=0.8)


async def _idle(arena: Arena, seconds: float) -> Figure:
    note(f"Watching an idle `fanline up` for {seconds} s")
    async with arena.run(_FANLINE, "bystanders") as run:
        run.start("up", ("-m", "fanline", "up", "--port", "{port}"))
        await run.until("Heartbeats", _STARTED, _HEARTBEATS)
        await run.until_quiet()
        await asyncio.sleep(_SETTLING_SECONDS)
        before, began = run.cpu_seconds(), time.monotonic()
        await asyncio.sleep(seconds)
        share = (run.cpu_seconds() - before)["up"] / (time.monotonic() - began)
    return Figure("an idle `fanline up`, ten consumers", 100 * share, "% of a core", at_most=3)
