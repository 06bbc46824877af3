"""Lets `JobHandler`, which speaks async psycopg, run plain `def` jobs and jobs on an ORM."""

import asyncio
import inspect
import itertools
import re
from collections.abc import Awaitable, Callable, Sequence
from functools import wraps
from typing import Any, Self

from psycopg.pq import TransactionStatus

from fanline.handler import runner
from fanline.jobs import JobRun
from fanline.threads import Threads
from fanline.transactions.base import Transaction


class _JobConnection:
    """The part of a psycopg connection that `JobHandler` uses, on any transaction."""

    broken = False

    def __init__(self, transaction: Transaction) -> None:
        self.transaction = transaction

    @property
    def info(self) -> Self:
        return self

    @property
    def transaction_status(self) -> TransactionStatus:
        return TransactionStatus.INERROR if self.transaction.ended else TransactionStatus.INTRANS

    async def execute(self, statement: str, values: Sequence[object] = ()) -> None:
        numbers = itertools.count()
        named = re.sub("%s", lambda _: f"%(p{next(numbers)})s", statement)
        await self.transaction.execute(named, {f"p{n}": value for n, value in enumerate(values)})


def job_runner(step: Callable[..., Awaitable[None]]) -> Callable[..., Awaitable[None]]:
    return lambda events, transaction: step(events, _JobConnection(transaction))


def as_async_job(function: Callable[..., Any], threads: Threads | None) -> Callable[..., Any]:
    """It keeps the job's name and signature."""
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        return function  # For `define_job` to refuse.

    @wraps(function)
    async def job(run: JobRun, db: _JobConnection | None = None) -> None:
        if threads:
            _make_save_block(run)
        call = runner(function, db is not None, threads)
        await (call(run, db.transaction) if db else call(run))

    return job


def _make_save_block(run: JobRun) -> None:
    save, loop = run.save, asyncio.get_running_loop()
    vars(run)["save"] = lambda checkpoint: asyncio.run_coroutine_threadsafe(
        save(checkpoint), loop
    ).result()
