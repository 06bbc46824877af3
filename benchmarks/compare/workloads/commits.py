"""`writers` and `keyed_emit`: what a feature costs 32 writers that commit one event at a time."""

import asyncio
import sys
from asyncio.subprocess import PIPE
from collections.abc import Awaitable, Callable
from statistics import median

from benchmarks.compare.measured import Measured
from benchmarks.compare.run import ROOT, Disqualified, Run
from benchmarks.compare.writers import WRITERS

_PROCESSES, _PAIRS = 2, 6
_LOGGED = "SELECT count(*) FROM fanline.event_log"


async def waking(run: Run, commits: int) -> Measured:
    """With a relay running: the trigger that wakes it in force, against the trigger disabled."""
    await run.start_relay()
    await run.until_quiet()
    written = 0

    async def rate(wakes: bool) -> float:
        nonlocal written
        await run.set_wake_up(wakes)
        per_second = await _commits_per_second(run, "plain", commits)
        written += _each(commits) * WRITERS * _PROCESSES
        if await run.until("Relayed events", _LOGGED, written) != written:
            raise Disqualified("more events were relayed than committed")
        return per_second

    ratio, per_second = await _in_pairs(rate)
    return Measured({"writers": ratio, "writers_commits": per_second})


async def keyed(run: Run, commits: int) -> Measured:
    """Each event on a new key, against none."""

    async def rate(has_key: bool) -> float:
        return await _commits_per_second(run, "keyed" if has_key else "plain", commits)

    ratio, _ = await _in_pairs(rate)
    return Measured({"keyed_emit": ratio})


async def _in_pairs(rate: Callable[[bool], Awaitable[float]]) -> tuple[float, float]:
    """The median of with against without, and the median rate with. Each goes first in turn."""
    pairs = []
    for number in range(_PAIRS):
        first = number % 2 == 0
        pairs.append({first: await rate(first), not first: await rate(not first)})
    return median(pair[True] / pair[False] for pair in pairs), median(pair[True] for pair in pairs)


def _each(commits: int) -> int:
    return max(1, commits // WRITERS // _PROCESSES)


async def _commits_per_second(run: Run, mode: str, commits: int) -> float:
    command = [sys.executable, "-m", "benchmarks.compare.writers", mode, str(_each(commits))]
    writers = [
        await asyncio.create_subprocess_exec(
            *command, run.settings.database_url, cwd=ROOT, stdin=PIPE, stdout=PIPE
        )
        for _ in range(_PROCESSES)
    ]
    for writer in writers:
        assert writer.stdout
        await writer.stdout.readline()
    answers = await asyncio.gather(*(writer.communicate(b"\n") for writer in writers))
    if any(writer.returncode for writer in writers):
        raise Disqualified("its writers failed")
    return _each(commits) * WRITERS * _PROCESSES / max(float(seconds) for seconds, _ in answers)
