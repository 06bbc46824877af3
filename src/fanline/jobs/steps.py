"""Makes a job an ordinary handler, which keeps the run's row in `job_runs` true as it goes."""

import asyncio
import os
import socket
import time
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager, suppress
from datetime import UTC
from typing import Any

import psycopg

from fanline.errors import NotNow, Permanent
from fanline.event import Event
from fanline.handler import Handler, is_async, name_of, runner
from fanline.jobs import Job, JobRun, checkpoint_json
from fanline.middleware import Around
from fanline.payload import payload_decoder
from fanline.postgres.database import Pool
from fanline.postgres.queries import fetch
from fanline.retry import RetryRules
from fanline.retry_state import summary
from fanline.store import jobs
from fanline.worker.threads import Threads
from fanline.worker.transactions.base import Transaction

# Well within the time that the worker gives a cancelled handler to end.
_REPORT_SECONDS = 3
_MOST_STARTED = 100
_START = "SELECT * FROM fanline.start_job_step(%s, %s, %s)"
_RESTORE_ROLE = "SELECT set_config('role', %(role)s, true)"
_FINISH = "SELECT fanline.finish_job_step(%(event_id)s, %(checkpoint)s::json, %(continues)s)"


class Steps:
    """Runs one step of the job for each of its events."""

    _pool: Pool

    def __init__(self, job: Job, timeout: float, around: Around) -> None:
        self._around = around
        self._started: dict[str, Any] = {}
        """The row of `_START`, by event, until its step runs."""
        self._job = job
        self._timeout = timeout
        self._threads = None if is_async(job.function) else Threads(name_of(job.function))

    @asynccontextmanager
    async def lifespan(self, pool: Pool) -> AsyncIterator[None]:
        self._pool = pool
        yield

    def handler(self, retry: RetryRules) -> Handler:
        async def step(given: Any, transaction: Transaction | None = None) -> None:
            if not transaction:
                await self._start([given])
            await self._run(given[0] if transaction else given, transaction)

        step.__qualname__ = self._job.name  # For the worker's messages.
        return Handler(
            function=step,
            transactional=self._job.transactional,
            batch_size=1 if self._job.transactional else None,
            concurrency=1,
            timeout=self._timeout,
            retry=retry,
            decode=payload_decoder(Any),
            run=step,
            around=self._around,
            before=self._start,
            threads=self._threads,
            broadcast=False,
        )

    async def _start(self, events: list[Event]) -> None:
        """Outside the transaction: others must see that it runs, and no rollback may undo that."""
        [event] = events
        async with self._pool.connection() as own:
            [row] = await fetch(own, _START, [event.event_id, socket.gethostname(), os.getpid()])
        if len(self._started) > _MOST_STARTED:  # Those whose transaction did not begin.
            del self._started[next(iter(self._started))]
        self._started[event.event_id] = row

    async def _run(self, event: Event, transaction: Transaction | None) -> None:
        verdict, tick, step, attempts, checkpoint = self._started.pop(event.event_id)
        if verdict == "over":
            return
        if verdict == "busy":
            raise NotNow(f"Another run of {self._job.name} is unfinished.")
        loop, began = asyncio.get_running_loop(), time.monotonic()

        async def update(statement: str, value: str) -> None:
            async with self._pool.connection() as own:
                await own.execute(statement, [value, event.event_id, attempts])

        def save(checkpoint: str) -> Awaitable[None] | None:
            if transaction:
                raise Permanent(
                    "A transactional job cannot `save`: a crash would undo the work and keep the "
                    "checkpoint. Call `run.continue_with(checkpoint)` and return, to commit both."
                )
            saving = update(jobs.SAVE_CHECKPOINT, checkpoint)
            if self._threads:
                return asyncio.run_coroutine_threadsafe(saving, loop).result()
            return saving

        run = JobRun(self._job.name, tick.astimezone(UTC), checkpoint, event.attempt, step, save)
        job = self._job
        call = runner(
            job.function, job.transactional, self._threads, lambda _, db: self._around([event], db)
        )
        try:
            if transaction:
                [(role,)] = await transaction.execute("SHOW role", {})
                await call(run, transaction)
                await _check_commit(transaction)
                await transaction.execute(_RESTORE_ROLE, {"role": role})
                await transaction.execute(_FINISH, _ending(event, run))
            else:
                await call(run)
                async with self._pool.connection() as own:
                    await own.execute(_FINISH, _ending(event, run))
        except BaseException as error:
            cause, seconds, limit = summary(error), time.monotonic() - began, self._timeout
            # The worker ends an overdue handler with something that is no Exception.
            if not isinstance(error, Exception) and seconds > limit / 2:
                cause = f"It was stopped after {seconds:.1f} s; its time limit is {limit:g} s."
            # The job's own error decides the outcome, and the next attempt mends the row.
            with suppress(psycopg.Error, TimeoutError):
                async with asyncio.timeout(_REPORT_SECONDS):
                    await update(jobs.NOTE_FAILURE, cause)
            raise


def _ending(event: Event, run: JobRun) -> dict[str, object]:
    checkpoint = None if run.checkpoint is None else checkpoint_json(run.checkpoint)
    return {"event_id": event.event_id, "checkpoint": checkpoint, "continues": run.continues}


async def _check_commit(transaction: Transaction) -> None:
    """Fails now where the worker's commit would, so that the run gets the error."""
    if transaction.ended:
        raise RuntimeError(
            "The job left its transaction aborted or ended. Let database errors propagate, or "
            "catch them outside `async with db.transaction():`."
        )
    await transaction.execute("SET CONSTRAINTS ALL IMMEDIATE", {})
