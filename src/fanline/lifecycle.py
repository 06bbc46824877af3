"""What every long-running process needs: waits that a stop ends, reconnecting, and chores."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from typing import Any, TypeVar

from fanline.errors import ServerAway
from fanline.logs import log

Held = TypeVar("Held")
_LONGEST_PAUSE = 2.0
_HEALTHY_AFTER = 5.0
_CANCEL_AGAIN_SECONDS = 5.0


async def wait_any(*events: asyncio.Event, timeout: float | None = None) -> None:
    """Returns when one of the events is set, or after the timeout."""
    if any(event.is_set() for event in events):
        return
    if len(events) == 1:  # Without a task, which costs more than most that is waited for.
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await events[0].wait()
        return
    waiters = [asyncio.ensure_future(event.wait()) for event in events]
    try:
        await asyncio.wait(waiters, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for waiter in waiters:
            waiter.cancel()


async def keep_running(session: Callable[[], Awaitable[None]], stop: asyncio.Event) -> None:
    """Runs `session` until it returns, starting it anew after `ServerAway` unless `stop` is set."""
    pause = 0.0
    while True:
        began = time.monotonic()
        try:
            await session()
            return
        except ServerAway as error:
            if stop.is_set():
                return
            log.warning("Waiting for a server", error=str(error))
        was_healthy = time.monotonic() - began > _HEALTHY_AFTER
        pause = 0.1 if was_healthy or not pause else min(pause * 2, _LONGEST_PAUSE)
        await wait_any(stop, timeout=pause)


async def repeat(
    chore: Callable[[], Awaitable[float | None]], every: float, stop: asyncio.Event | None = None
) -> None:
    """The one periodic loop: runs `chore` now and then `every` seconds, until a stop or a cancel.

    A chore may return the seconds until its next run. One that raises `ServerAway` is tried again.
    """
    await repeat_with(nullcontext, lambda _: chore(), every, stop)


async def repeat_with(
    connect: Callable[[], AbstractAsyncContextManager[Held]],
    chore: Callable[[Held], Awaitable[float | None]],
    every: float,
    stop: asyncio.Event | None = None,
) -> None:
    """`repeat` for a chore that keeps a connection between runs. An outage makes a new one."""
    stop = stop or asyncio.Event()

    async def session() -> None:
        async with connect() as held:
            while not stop.is_set():
                pause = await chore(held)
                await wait_any(stop, timeout=every if pause is None else pause)

    await keep_running(session, stop)


@asynccontextmanager
async def task_group() -> AsyncIterator[asyncio.TaskGroup]:
    """A TaskGroup that raises its first failure plainly, so that `except` clauses apply."""
    try:
        async with asyncio.TaskGroup() as group:
            yield group
    except BaseExceptionGroup as failures:
        first = failures.exceptions[0]
        raise first from first.__cause__


@asynccontextmanager
async def in_background(*work: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    """Runs the coroutines for as long as the block does. Their failure is the block's."""
    async with task_group() as group:
        tasks = [group.create_task(coroutine) for coroutine in work]
        try:
            yield
        finally:
            # A cancel can get lost: Python 3.11's `wait_for` swallows one that meets its result.
            while cancelled := [task for task in tasks if task.cancel()]:
                await asyncio.wait(cancelled, timeout=_CANCEL_AGAIN_SECONDS)
