"""Lets calls that run at the same time share one statement."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

from fanline.errors import ServerAway
from fanline.postgres.database import is_away

Item = TypeVar("Item")
Result = TypeVar("Result")


class Coalescer(Generic[Item, Result]):
    """A lone call runs by itself, and those that arrive meanwhile form the next batch.

    `run` takes the items of one batch and returns a result for each, in order. With `linger`,
    each batch waits that many seconds for more.
    """

    def __init__(
        self,
        run: Callable[[list[Item]], Awaitable[Sequence[Result]]],
        *,
        at_most: int = 1000,
        linger: float = 0,
    ) -> None:
        self._run = run
        self._at_most = at_most
        self._linger = linger
        self._waiting: list[tuple[Item, asyncio.Future[Result]]] = []
        self._task: asyncio.Task[None] | None = None

    def __call__(self, item: Item) -> asyncio.Future[Result]:
        """The item is run even if its caller is cancelled."""
        future: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._waiting.append((item, future))
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._run_batches())
        return future

    async def aclose(self) -> None:
        if self._task is not None:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _run_batches(self) -> None:
        while self._waiting:
            await self._gather()
            batch, self._waiting = self._waiting[: self._at_most], self._waiting[self._at_most :]
            try:
                results = await self._run([item for item, _ in batch])
                for (_, future), result in zip(batch, results, strict=True):
                    if not future.done():
                        future.set_result(result)
            except Exception as error:
                if isinstance(error, ServerAway) or is_away(error):
                    # Or each later batch would wait for the same outage, one after the other.
                    batch, self._waiting = batch + self._waiting, []
                for _, future in batch:
                    if not future.done():
                        future.set_exception(error)

    async def _gather(self) -> None:
        if self._linger:
            await asyncio.sleep(self._linger)
        # Tasks that start one after the other each add their item a step of the loop later.
        seen = 0
        while seen < len(self._waiting) < self._at_most:
            seen = len(self._waiting)
            await asyncio.sleep(0)
