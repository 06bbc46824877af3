"""`silence`: the latency of one post that follows a minute without any.

The contenders stand side by side, each with its own database, virtual host and processes, so that
one silence gives each of them one sample. They take turns at going first.
"""

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack

from benchmarks.compare.arena import Arena
from benchmarks.compare.contenders import CONTENDERS, LIBRARIES
from benchmarks.compare.measured import Measured
from benchmarks.compare.results import Results
from benchmarks.compare.run import Disqualified
from benchmarks.compare.workloads import posts
from fanline.cli.output import note

NAME = "silence"
SECONDS = 60
_TAKING_PART = ("fanline", *LIBRARIES)
# Long enough for one contender's post to be done before the next one's is written.
_APART_SECONDS = 0.5


async def measure(
    arena: Arena, results: Results, contenders: Sequence[str], rounds: int | None
) -> None:
    names = [name for name in _TAKING_PART if name in contenders]
    if not names:
        return
    rounds = rounds or len(_TAKING_PART)
    async with AsyncExitStack() as stack:
        runs = [
            await stack.enter_async_context(arena.run(CONTENDERS[name], "pipeline", f"of_{name}"))
            for name in names
        ]
        authors = [await posts.warm_up(run, rounds) for run in runs]
        written: list[list[int]] = [[] for _ in runs]
        for number in range(rounds):
            note(f"Silence {number + 1} of {rounds}")
            await asyncio.sleep(SECONDS)
            for turn in range(number, number + len(runs)):
                own = turn % len(runs)
                run, author = runs[own], authors[own][number]
                written[own].append(await posts.post_with_emit(run, run.db, author))
                await asyncio.sleep(_APART_SECONDS)
        for name, run, ids in zip(names, runs, written, strict=True):
            try:
                for milliseconds in await posts.latencies(run, ids):
                    results.add(name, Measured({"latency_silence": milliseconds}))
            except Disqualified as fault:
                results.faults.append(f"{NAME}, {name}: {fault}")
