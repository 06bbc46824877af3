"""One relay reads at a time, since a parcel's parts must meet in one process.

The database decides which. With RabbitMQ's single active consumer, one that died during a
partition kept its place for over a minute.
"""

import asyncio
import secrets
from contextlib import suppress

from fanline.errors import ServerAway
from fanline.services.link import Link
from fanline.store import reading_turn

_CLAIM_SECONDS, _LEAVE_SECONDS = 30, 1


class Turn:
    def __init__(self, link: Link) -> None:
        self._link, self._holder = link, secrets.token_hex(8)
        self._began = asyncio.Event()
        self._priority = 0

    async def wait(self) -> int:
        """Returns a consumer priority above that of every earlier reader that is still attached."""
        await self._began.wait()
        return self._priority

    async def claim(self) -> bool:
        """Call it every few seconds. False if this relay had the turn, and has lost it."""
        async with self._link.connection(_CLAIM_SECONDS) as db:
            now = await reading_turn.claim(db, self._holder)
        if now and not self._began.is_set():
            self._priority = int(now.timestamp() * 1000)
            self._began.set()
        return bool(now) or not self._began.is_set()

    async def leave(self) -> None:
        if self._began.is_set():
            with suppress(ServerAway):
                async with self._link.connection(_LEAVE_SECONDS) as db:
                    await reading_turn.leave(db, self._holder)
