"""A readers-writer lock whose holder may be released by another task."""

import asyncio


class SharedLock:
    """Any number of batches run together, until one needs to run alone."""

    def __init__(self) -> None:
        self._running = 0
        self._alone = False
        self._empty = asyncio.Event()
        self._door = asyncio.Lock()

    async def enter(self, *, alone: bool) -> None:
        async with self._door:
            if self._running and (alone or self._alone):
                await self._empty.wait()
            self._running += 1
            self._alone = alone
            self._empty.clear()

    def leave(self) -> None:
        self._running -= 1
        if not self._running:
            self._empty.set()
