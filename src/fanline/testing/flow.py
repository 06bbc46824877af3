"""Runs a project's consumers as real processes, for the fixtures of `fanline.testing_plugin`."""

import asyncio
import os
import subprocess
import sys
import time
from contextlib import chdir
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import psycopg

from fanline.durations import Duration, to_seconds
from fanline.errors import FanlineError, UsageError
from fanline.processes.children import Child
from fanline.settings import Settings
from fanline.store.dead_letters import IS_OPEN
from fanline.testing.clock import Clock

_STOP_SECONDS = 10
# One statement, so that an event which moves on meanwhile is seen in one place or the other. An
# event whose key is held is left out: its blocker counts by itself, unless that is dead or not due.
_UNFINISHED = """
    WITH waiting AS (
        SELECT held.consumer, event_id, rank, for_key, value, open_at
        FROM fanline.held JOIN fanline.gates ON gates.id = gate WHERE taken_by IS NULL
    ), not_due AS (
        SELECT consumer, event_id FROM waiting WHERE NOT for_key AND open_at > now() + '2 seconds'
        UNION ALL
        SELECT consumer, event_id FROM waiting JOIN (
            SELECT consumer, held_key AS value, blocker_seq FROM (
                SELECT consumer, array_agg(value) AS keys, array_agg(rank) AS ranks
                FROM waiting WHERE for_key GROUP BY consumer) asked,
            fanline.blockers(consumer, keys, ranks, ranks)) blocked USING (consumer, value)
        WHERE for_key AND rank > blocker_seq
    )
    SELECT 'the outbox', count(*) FROM fanline.outbox WHERE available_at <= now()
    HAVING count(*) > 0
    UNION ALL
    SELECT name, count(*) FROM fanline.consumers, fanline.outstanding(name)
    WHERE (name, event_id) NOT IN (SELECT * FROM not_due) GROUP BY name
"""
_DEAD_LETTERS = f"""
    SELECT id, event_id, event_type, consumer, reason, error_type, error, attempts
    FROM fanline.dead_letters letter WHERE {IS_OPEN} ORDER BY id
"""


@dataclass(frozen=True)
class DeadLetter:
    id: int
    event_id: str | None
    event_type: str | None
    consumer: str | None
    reason: str
    error_type: str
    error: str
    attempts: int


class Flow:
    """The relay, the archiver and a worker of each consumer, which the first `drain` starts."""

    def __init__(self, db: psycopg.Connection, project: Path, logs: Path) -> None:
        self._db, self._project, self._logs = db, project, logs
        self._children: list[Child] = []
        self._clock: Clock | None = None

    def drain(self, timeout: Duration = 60) -> None:
        """Returns when each event that is due, and all that follows from it, is done or dead.

        So it does not wait for an event that is held behind a dead one, or for long by a limit.
        """
        self._start()
        deadline = time.monotonic() + (seconds := to_seconds(timeout))
        while unfinished := self._db.execute(_UNFINISHED).fetchall():
            if ended := next((child for child in self._children if not child.running), None):
                raise FanlineError(f"`fanline {ended.name}` {ended.ending}: {ended.last_words}")
            if time.monotonic() > deadline:
                where = ", ".join(f"{count} for {place}" for place, count in unfinished)
                raise FanlineError(
                    f"Events still wait after {seconds:g} s: {where}. See the workers' logs in "
                    f"{self._logs}."
                )
            time.sleep(0.01)

    def advance(self, duration: Duration, timeout: Duration = 60) -> None:
        """Lets that much time pass for delays, timers, rates and jobs, and drains on the way."""
        self._start()
        with chdir(self._project):
            self._clock = self._clock or Clock(self._db, Settings.load())
        self._clock.advance(timedelta(seconds=to_seconds(duration)), lambda: self.drain(timeout))

    def dead_letters(self) -> list[DeadLetter]:
        """The open ones, as of the last `drain`."""
        return [DeadLetter(*row) for row in self._db.execute(_DEAD_LETTERS)]

    def replay(self, timeout: Duration = 60) -> None:
        """Replays the open dead letters, and drains."""
        self.command("dlq", "replay", "--all", "--yes")
        self.drain(timeout)

    def command(self, *arguments: str) -> str:
        """Runs `fanline` with these arguments, and returns its output."""
        self._start()
        return run_command(self._project, *arguments)

    def close(self) -> None:
        """Stops gently, so that lifespans end and coverage is written."""

        async def stop_all() -> None:
            await asyncio.gather(*(child.stop(_STOP_SECONDS) for child in self._children))

        # With a factory, the runner leaves the event loop of the user's tests alone.
        with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
            runner.run(stop_all())
        for log in sorted(self._logs.glob("*.log")):  # pytest shows this after a failure.
            print(f"--- {log}\n{log.read_text(errors='replace')[-4000:]}", file=sys.stderr)

    def _start(self) -> None:
        if self._children:
            return
        with chdir(self._project):  # For its `.env`.
            if "app" not in Settings.load().model_fields_set:
                raise UsageError(
                    "fanline_flow does not know your consumers. Set `fanline_app` in pytest's "
                    "configuration, or FANLINE_APP."
                )
        run_command(self._project, "topology", "declare")
        workers = self._db.execute("SELECT 'consume', name FROM fanline.consumers")
        for arguments in (("relay",), ("dlq", "archive"), *workers):
            log = self._logs / f"{'-'.join(arguments)}.log"
            child = Child(*arguments, environment=_environ(), directory=self._project, log_file=log)
            self._children.append(child.start())


def run_command(project: Path, *arguments: str) -> str:
    command = [sys.executable, "-P", "-m", "fanline", *arguments]
    ended = subprocess.run(
        command, cwd=project, env=_environ(), input="", capture_output=True, encoding="utf-8"
    )
    if ended.returncode:
        raise FanlineError(ended.stderr.strip() or ended.stdout.strip())
    return ended.stdout


def _environ() -> dict[str, str]:
    """Ours, with the test's import path."""
    path = [str(Path(entry).resolve()) for entry in sys.path]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(path)}
