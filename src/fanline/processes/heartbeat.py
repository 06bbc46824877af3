"""Tells PostgreSQL that this process runs. It is on the event loop, so a hang silences it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from fanline.errors import ServerAway
from fanline.lifecycle import in_background, keep_running
from fanline.postgres import database
from fanline.settings import Settings
from fanline.store import processes

_DEADLINE_SECONDS = 10
_LEAVE_SECONDS = 1


@asynccontextmanager
async def beating(settings: Settings, role: str) -> AsyncIterator[None]:
    async def on_one_connection() -> None:
        async with database.connection(settings) as db:
            await processes.beat(db, role)
            await processes.forget_earlier(db, role)
            while True:
                await asyncio.sleep(processes.BEAT_SECONDS)
                async with database.deadline(settings, _DEADLINE_SECONDS):
                    await processes.beat(db, role)

    async with in_background(keep_running(on_one_connection, asyncio.Event())):
        yield
    with suppress(ServerAway):
        async with database.deadline(settings, _LEAVE_SECONDS), database.connection(settings) as db:
            await processes.beat(db, role, stopped=True)
