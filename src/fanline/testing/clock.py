"""A test's clock. Time passes in that whatever waits for it is moved that much closer."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta
from typing import TypeVar

import psycopg
from psycopg import sql

from fanline.app import load_consumers
from fanline.jobs.graph import Graph, job_graph
from fanline.jobs.schedule import Schedule
from fanline.jobs.scheduler import plan_due, register_app
from fanline.postgres import database
from fanline.settings import Settings
from fanline.store import held, outbox

Result = TypeVar("Result")

MOST_TICKS = 100
"""A job with more ticks in one move runs as it would after a pause of the scheduler."""
_NEXT = """
    SELECT least((SELECT min(available_at) FROM fanline.outbox WHERE available_at > now()),
                 (SELECT min(open_at) FROM fanline.gates WHERE NOT for_key AND open_at > now()))
           - now()
"""
_HAS_JOBS = "SELECT FROM fanline.subscriptions WHERE starts_with(event_type, 'fanline.job.')"
# It stands still between moves, so that the number of ticks does not depend on the real time.
_SET_JOB_CLOCK = sql.SQL("""
    CREATE OR REPLACE FUNCTION fanline.job_clock(OUT now timestamptz, OUT speed float8)
    LANGUAGE sql AS $$ SELECT {}, 1::float8 $$
""")


class Clock:
    def __init__(self, db: psycopg.Connection, settings: Settings) -> None:
        self._db, self._settings = db, settings
        self._jobs: Graph = {}
        [(self._now,)] = db.execute("SELECT now()")
        if db.execute(_HAS_JOBS).rowcount:
            db.execute(_SET_JOB_CLOCK.format(self._now))
            graph = job_graph(load_consumers(settings.app).values())
            self._jobs = self._run(lambda own: register_app(own, graph))

    def advance(self, by: timedelta, drain: Callable[[], None]) -> None:
        """In steps from one due time to the next, so that what each causes can come due too."""
        end = self._now + by
        ticks = {t for job in self._jobs.values() for t in _ticks(job.schedule, self._now, end)}
        drain()
        while self._now < end:
            [(next_due,)] = self._db.execute(_NEXT)
            later = [tick for tick in ticks if tick > self._now]
            self._move_to(min([end, *later, *([self._now + next_due] if next_due else [])]))
            drain()
            while self._jobs and self._run(lambda own: plan_due(own, self._jobs)).planned:
                drain()

    def _move_to(self, moment: datetime) -> None:
        by, self._now = {"by": moment - self._now}, moment
        with self._db.transaction():
            self._db.execute(outbox.AGE, by)
            self._db.execute(held.AGE, by)
            if self._jobs:
                self._db.execute(_SET_JOB_CLOCK.format(moment))
            self._db.execute(f"NOTIFY {database.OUTBOX_CHANNEL}")

    def _run(self, work: Callable[[database.Connection], Awaitable[Result]]) -> Result:
        async def connected() -> Result:
            async with database.connection(self._settings) as own:
                return await work(own)

        with ThreadPoolExecutor(1) as thread:  # The test may have an event loop of its own.
            return thread.submit(asyncio.run, connected()).result()


def _ticks(schedule: Schedule, after: datetime, until: datetime) -> list[datetime]:
    ticks: list[datetime] = []
    while (after := schedule.after(after)) <= until:
        if len(ticks) == MOST_TICKS:
            return []
        ticks.append(after)
    return ticks
