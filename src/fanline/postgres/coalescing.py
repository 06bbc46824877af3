"""Lets calls that run at the same time share one statement."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

from fanline.errors import ServerAway
from fanline.postgres.database import is_away

Item = TypeVar("Item")
Result = TypeVar("Result")


class Coalescer(Generic[Item, Result]):
    """A lone call goes out by itself, and those that arrive meanwhile go together in the next turn.

    `run` takes the items of one turn and returns a result for each, in order. With `linger`,
    each turn waits that many seconds for more.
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
        self._turns: asyncio.Task[None] | None = None

    def __call__(self, item: Item) -> asyncio.Future[Result]:
        """The item is run even if its caller is cancelled."""
        future: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._waiting.append((item, future))
        if self._turns is None or self._turns.done():
            self._turns = asyncio.create_task(self._take_turns())
        return future

    async def aclose(self) -> None:
        if self._turns is not None:
            self._turns.cancel()
            await asyncio.wait([self._turns])

    async def _take_turns(self) -> None:
        while self._waiting:
            await self._gather()
            turn, self._waiting = self._waiting[: self._at_most], self._waiting[self._at_most :]
            try:
                results = await self._run([item for item, _ in turn])
                for (_, future), result in zip(turn, results, strict=True):
                    if not future.done():
                        future.set_result(result)
            except Exception as error:
                if isinstance(error, ServerAway) or is_away(error):
                    # Or each later turn would wait for the same outage, one after the other.
                    turn, self._waiting = turn + self._waiting, []
                for _, future in turn:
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
