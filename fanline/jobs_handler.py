"""Makes a job an ordinary handler, which keeps the run's row in `job_runs` true as it goes."""

import asyncio
import os
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from datetime import UTC
from functools import partial
from typing import TYPE_CHECKING, Any

from fanline.errors import Permanent
from fanline.event import Event
from fanline.jobs import Job, JobRun, checkpoint_json
from fanline.journey import summary
from fanline.outcome import NotNow

if TYPE_CHECKING:
    from fanline.database import Connection, Pool

# Well within the time that the worker gives a cancelled handler to end.
_REPORT_SECONDS = 3

_START = "SELECT * FROM fanline.start_job_step(%s, %s, %s)"
# `attempts` fences off a call that was given up on and is still running.
_SAVE = """
    UPDATE fanline.job_runs SET checkpoint = %s::json, changed_at = now()
    WHERE event_id = %s AND attempts = %s
"""
_FAIL = """
    UPDATE fanline.job_runs SET status = 'retrying', error = %s, changed_at = now()
    WHERE event_id = %s AND attempts = %s AND status = 'running'
"""
_FINISH = "SELECT fanline.finish_job_step(%s, %s::json, %s)"


class JobHandler:
    _pool: "Pool"

    def __init__(self, job: Job, timeout: float) -> None:
        self._job = job
        self._timeout = timeout

    @asynccontextmanager
    async def lifespan(self, pool: "Pool") -> AsyncIterator[None]:
        self._pool = pool
        yield

    @property
    def function(self) -> Callable[..., Awaitable[None]]:
        """What the worker calls. It has the job's name, for messages."""

        async def external(event: Event) -> None:
            await self._run_step(event, None)

        async def transactional(events: list[Event], db: "Connection") -> None:
            for event in events:
                await self._run_step(event, db)

        handler = transactional if self._job.transactional else external
        handler.__qualname__ = self._job.name
        return handler

    async def _run_step(self, event: Event, db: "Connection | None") -> None:
        # Not through `db`: others must see that it runs, and a rollback must not undo its error.
        async with self._pool.connection() as own:
            cursor = await own.execute(_START, [event.event_id, socket.gethostname(), os.getpid()])
            [(verdict, tick, step, attempts, checkpoint)] = await cursor.fetchall()
        if verdict == "over":
            return
        if verdict == "busy":
            raise NotNow(f"Another run of {self._job.name} is unfinished.")
        this_call = [event.event_id, attempts]
        store = _refuse_save if db else partial(self._save, this_call)
        run = JobRun(self._job.name, tick.astimezone(UTC), checkpoint, event.attempt, step, store)
        began = time.monotonic()
        try:
            if db:
                await self._job.function(run, db)
                await _check_commit(db)
                await _finish(db, event, run)
            else:
                await self._job.function(run)
                await self._finish_external(event, run)
        except BaseException as error:
            await self._report(this_call, self._explain(error, time.monotonic() - began))
            raise

    async def _save(self, this_call: list[Any], checkpoint: str) -> None:
        async with self._pool.connection() as own:
            await own.execute(_SAVE, [checkpoint, *this_call])

    async def _finish_external(self, event: Event, run: JobRun) -> None:
        from fanline.database import hint_relay

        async with self._pool.connection() as own:
            await _finish(own, event, run)
            await hint_relay(own)

    async def _report(self, this_call: list[Any], error: str) -> None:
        import psycopg

        # The job's own error decides the outcome, and the next attempt mends the row.
        with suppress(psycopg.Error, TimeoutError):
            async with asyncio.timeout(_REPORT_SECONDS), self._pool.connection() as own:
                await own.execute(_FAIL, [error, *this_call])

    def _explain(self, error: BaseException, seconds: float) -> str:
        """The worker ends an overdue handler with something that is no Exception."""
        if not isinstance(error, Exception) and seconds > self._timeout / 2:
            return f"It was stopped after {seconds:.1f} s; its time limit is {self._timeout:g} s."
        return summary(error)


async def _finish(db: "Connection", event: Event, run: JobRun) -> None:
    checkpoint = None if run.checkpoint is None else checkpoint_json(run.checkpoint)
    await db.execute(_FINISH, [event.event_id, checkpoint, run.continues])


async def _check_commit(db: "Connection") -> None:
    """Fails now where the worker's commit would, so that the run gets the error."""
    from psycopg.pq import TransactionStatus

    if not db.broken and db.info.transaction_status != TransactionStatus.INTRANS:
        raise RuntimeError(
            "The job left its transaction aborted or ended. Let database errors propagate, or "
            "catch them outside `async with db.transaction():`."
        )
    await db.execute("SET CONSTRAINTS ALL IMMEDIATE")


async def _refuse_save(_checkpoint: str) -> None:
    raise Permanent(
        "A transactional job cannot `save`: a crash would undo the work and keep the checkpoint. "
        "Call `run.continue_with(checkpoint)` and return, which commits both."
    )
