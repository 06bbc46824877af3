"""Batches the effect for a library that calls its handler once for each event."""

import asyncio

import asyncpg  # type: ignore[import-untyped, unused-ignore]

from benchmarks.compare.peers.job import DATABASE_URL
from benchmarks.compare.peers.statements import EFFECTS, SESSION


class Gatherer:
    """The calls that come while one statement runs share the next."""

    def __init__(self) -> None:
        self._waiting: list[tuple[str, int, asyncio.Future[None]]] = []
        self._writing: asyncio.Task[None] | None = None
        self._db: asyncpg.Connection | None = None

    async def count(self, event_id: str, n: int) -> None:
        """Returns once the effect and its inbox row are committed."""
        committed = asyncio.get_running_loop().create_future()
        self._waiting.append((event_id, n, committed))
        if self._writing is None or self._writing.done():
            self._writing = asyncio.create_task(self._write())
        await committed

    async def _write(self) -> None:
        while self._waiting:
            batch, self._waiting = self._waiting, []
            try:
                await self._apply({event_id: n for event_id, n, _ in batch})
            except Exception as error:
                for *_, committed in batch:
                    committed.set_exception(error)
            else:
                for *_, committed in batch:
                    committed.set_result(None)

    async def _apply(self, numbers: dict[str, int]) -> None:
        self._db = self._db or await asyncpg.connect(DATABASE_URL, server_settings=SESSION)
        await self._db.execute(EFFECTS["counter"].many, list(numbers), list(numbers.values()), [])
