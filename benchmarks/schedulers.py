"""Whether three schedulers, killed at random, run each of 100 ticks exactly once.

Run it as `python -m benchmarks.schedulers [--seed N]`. It starts servers of its own, and gives
their database a clock on which a minute takes half a second.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import psycopg
from psycopg import sql

from fanline.embedded import Embedded
from fanline.processes.environment import as_environment, on_embedded
from fanline.settings import Settings

FANLINE = [sys.executable, "-P", "-m", "fanline"]
SCHEDULERS = 3
SPEED = 120
START = datetime(2030, 1, 1, tzinfo=UTC)
SECONDS_BETWEEN_KILLS = (0.3, 3.0)
PATIENCE_SECONDS = 120
"""How long it waits while no run succeeds."""

APP = """
from fanline import Consumer

ticks = Consumer("ticks")

@ticks.cron("* * * * *", catch_up=True)
async def parent(run, db):
    await db.execute("INSERT INTO effects VALUES (%s, %s)", [run.job, run.tick])

ticks.cron("* * * * *", catch_up=True, name="child", after=["parent"])(parent)
"""
JOBS = ["parent", "child"]

_CLOCK = sql.SQL("""
    CREATE OR REPLACE FUNCTION fanline.job_clock(OUT now timestamptz, OUT speed float8)
    LANGUAGE sql AS $$
        SELECT least({start} + (clock_timestamp() - {began}) * {speed}, {end}), {speed}::float8
    $$
""")
_SUCCEEDED = "SELECT count(*) FROM fanline.job_runs WHERE job = ANY(%s) AND status = 'succeeded'"
# The inbox would hide a tick that was started twice, so the events are counted too.
_PER_TICK = """
    SELECT name, due,
           (SELECT count(*) FROM effects WHERE job = name AND tick = due),
           (SELECT count(*) FROM fanline.event_log
            WHERE event_id = fanline.job_event_id(name, due, 0))
    FROM unnest(%s::text[]) AS name, generate_series(%s, %s, interval '1 minute') AS due
"""


@dataclass(frozen=True)
class Result:
    ticks: int
    kills: int
    kills_while_scheduling: int
    """The others hit a process that was still starting."""
    seconds: float
    problems: list[str]

    def __str__(self) -> str:
        verdict = f"{len(self.problems)} problems" if self.problems else "each ran exactly once"
        return (
            f"{self.ticks} ticks of {len(JOBS)} jobs in {self.seconds:.0f} s, with {SCHEDULERS} "
            f"schedulers killed {self.kills} times ({self.kills_while_scheduling} of them while "
            f"scheduling): {verdict}"
        )


class _Process:
    def __init__(self, environment: dict[str, str], log: Path, *arguments: str) -> None:
        self.log = log
        with log.open("wb") as output:
            self.popen = subprocess.Popen(
                [*FANLINE, *arguments],
                env=environment,
                cwd=log.parent,
                stderr=output,
                stdout=output,
            )

    @property
    def scheduling(self) -> bool:
        return "Scheduling" in self.log.read_text()

    def kill(self) -> None:
        self.popen.kill()
        self.popen.wait()


def measure(seed: int = 1, ticks: int = 100, report: Callable[[str], None] = print) -> Result:
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        servers = stack.enter_context(Embedded.throwaway())
        (directory / "ticks.py").write_text(APP)
        settings = on_embedded(Settings.model_construct(app=("ticks.py",)), servers)
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("FANLINE_")}
        environment = inherited | as_environment(settings)
        for command in (["migrate"], ["topology", "declare"]):
            subprocess.run(
                [*FANLINE, *command],
                env=environment,
                cwd=directory,
                check=True,
                capture_output=True,
            )
        db = stack.enter_context(psycopg.connect(settings.database_url, autocommit=True))
        db.execute("CREATE TABLE effects (job text, tick timestamptz)")
        started: list[_Process] = []

        def start(*arguments: str) -> _Process:
            started.append(_Process(environment, directory / f"{len(started)}.log", *arguments))
            stack.callback(started[-1].kill)
            return started[-1]

        _set_clock(db, stop_at=START)
        start("relay")
        start("consume", "ticks")
        return _race(db, start, random.Random(seed), ticks, report)


def _race(
    db: psycopg.Connection[Any],
    start: Callable[[str], _Process],
    chance: random.Random,
    ticks: int,
    report: Callable[[str], None],
) -> Result:
    schedulers = [start("scheduler") for _ in range(SCHEDULERS)]
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not all(each.scheduling for each in schedulers):
        if time.monotonic() > deadline or any(each.popen.poll() for each in schedulers):
            return Result(ticks, 0, 0, 0, [each.log.read_text()[-1000:] for each in schedulers])
        time.sleep(0.1)

    last = START + timedelta(minutes=ticks)
    _set_clock(db, stop_at=last)
    began = time.monotonic()
    deadline = began + PATIENCE_SECONDS
    problems, kills, hits, done = [], 0, 0, 0
    while done < ticks * len(JOBS) and time.monotonic() < deadline:
        time.sleep(chance.uniform(*SECONDS_BETWEEN_KILLS))
        position = chance.randrange(SCHEDULERS)
        victim = schedulers[position]
        if victim.popen.poll() is not None:
            problems.append(f"A scheduler ended by itself: {victim.log.read_text()[-1000:]}")
        victim.kill()
        kills, hits = kills + 1, hits + victim.scheduling
        schedulers[position] = start("scheduler")
        [(succeeded,)] = db.execute(_SUCCEEDED, [JOBS]).fetchall()
        if succeeded > done:
            done, deadline = succeeded, time.monotonic() + PATIENCE_SECONDS
        if kills % 5 == 0:
            report(f"{done} of {ticks * len(JOBS)} runs, {kills} kills")

    seconds = time.monotonic() - began
    counts = db.execute(_PER_TICK, [JOBS, START + timedelta(minutes=1), last]).fetchall()
    problems += [
        f"{job} at {tick} has {effects} effects and {events} events."
        for job, tick, effects, events in counts
        if (effects, events) != (1, 1)
    ]
    [(effects,)] = db.execute("SELECT count(*) FROM effects").fetchall()
    if not done == effects == len(counts):
        problems.append(f"{len(counts)} runs were due; {done} succeeded, with {effects} effects.")
    return Result(ticks, kills, hits, seconds, problems)


def _set_clock(db: psycopg.Connection[Any], *, stop_at: datetime) -> None:
    [(began,)] = db.execute("SELECT clock_timestamp()").fetchall()
    db.execute(_CLOCK.format(start=START, began=began, speed=SPEED, end=stop_at))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1, help="picks the victims and the moments")
    result = measure(parser.parse_args().seed, report=lambda line: print(line, flush=True))
    print(result)
    if result.problems:
        sys.exit("\n".join(result.problems))


if __name__ == "__main__":
    main()
