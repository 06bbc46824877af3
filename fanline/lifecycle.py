"""What every long-running process needs: waiting that a stop ends, and reconnecting."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from typing import Any

import structlog
from tenacity import AsyncRetrying, RetryCallState, retry_if_exception_type

from fanline.errors import ServerAway

log = structlog.get_logger()
_LONGEST_PAUSE = 2.0
_HEALTHY_AFTER = 5.0


async def wait_any(*events: asyncio.Event, timeout: float | None = None) -> None:
    """Returns when one of the events is set, or after the timeout."""
    if any(event.is_set() for event in events):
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
    began = time.monotonic()

    def next_pause(state: RetryCallState) -> float:
        nonlocal pause
        healthy = time.monotonic() - began > _HEALTHY_AFTER
        pause = 0.1 if healthy or not pause else min(pause * 2, _LONGEST_PAUSE)
        return pause

    def report(state: RetryCallState) -> None:
        assert state.outcome is not None
        log.warning("Waiting for a server", error=str(state.outcome.exception()))

    with suppress(ServerAway):  # It gets out only after a stop.
        async for attempt in AsyncRetrying(
            retry=retry_if_exception_type(ServerAway),
            stop=lambda _: stop.is_set(),
            wait=next_pause,
            sleep=lambda seconds: wait_any(stop, timeout=float(seconds)),
            before_sleep=report,
            reraise=True,
        ):
            with attempt:
                began = time.monotonic()
                await session()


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
        yield
        for task in tasks:
            task.cancel()
