"""How writers wake a relay that sleeps, and are spared that while it is busy.

One sleeping relay holds a lock. The trigger `wakes`, in `store/outbox.sql`, notifies only then.
"""

import asyncio
import time
from collections import deque
from contextlib import aclosing

from fanline.lifecycle import wait_any
from fanline.logs import log
from fanline.postgres import database
from fanline.postgres.database import Connection
from fanline.postgres.queries import fetch_value
from fanline.settings import Settings

_CHECK_SECONDS = 5
# From 250 commits a second, polling costs the writers and the relay less than notifying.
_BUSY_NOTIFICATIONS, _BUSY_WITHIN_SECONDS = 25, 0.1
_AWAKE_SECONDS = 1
_QUIET_WRITERS_SECONDS = 0.1
_ASLEEP = "hashtext('fanline'), hashtext('asleep')"
# A writer that will not notify shares the lock until it commits. If not even that can be had,
# another relay sleeps, and its notifications reach this one too.
_FALL_ASLEEP = f"""
    SELECT CASE WHEN pg_try_advisory_lock({_ASLEEP}) THEN 'this'
                WHEN NOT pg_try_advisory_xact_lock_shared({_ASLEEP}) THEN 'another' END
"""
_WAKE_UP = "SELECT pg_advisory_unlock_all()"


class Waking:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.hinted = asyncio.Event()
        self.must_poll = False
        """Whether events are being committed with no notification."""

    async def until_hinted(self, seconds: float) -> bool:
        await wait_any(self.hinted, timeout=seconds)
        return self.hinted.is_set()

    async def listen(self) -> None:
        async with database.connection(self._settings) as db:
            if await database.is_pooled(db):
                # LISTEN would stay on the server's connection, and notify its later clients.
                log.info("Polling only, because PostgreSQL is behind a pooler")
                return
            await db.execute(f"LISTEN {database.OUTBOX_CHANNEL}")
            self.must_poll, sleeper = True, None
            while True:
                # This statement also shows whether the connection has gone silent.
                before, sleeper = sleeper, await self._ask(db, _FALL_ASLEEP)
                if sleeper != before:  # Since the other relay left, no writer has notified.
                    self.hinted.set()
                self._poll(not sleeper)
                if not sleeper:
                    await asyncio.sleep(_QUIET_WRITERS_SECONDS)
                elif await self._becomes_busy(db):
                    await self._ask(db, _WAKE_UP)
                    self._poll(True)
                    await asyncio.sleep(_AWAKE_SECONDS)

    async def _becomes_busy(self, db: Connection) -> bool:
        """Passes notifications on, for a while or until they come thick and fast."""
        times: deque[float] = deque(maxlen=_BUSY_NOTIFICATIONS)
        async with aclosing(db.notifies(timeout=_CHECK_SECONDS)) as notifications:
            async for _ in notifications:
                self.hinted.set()
                times.append(time.monotonic())
                if len(times) == times.maxlen and times[-1] - times[0] < _BUSY_WITHIN_SECONDS:
                    return True
        return False

    def _poll(self, must_poll: bool) -> None:
        if must_poll != self.must_poll:
            self.must_poll = must_poll
            self.hinted.set()  # For whatever was committed in silence.

    async def _ask(self, db: Connection, query: str) -> object:
        async with database.deadline(self._settings, _CHECK_SECONDS):
            return await fetch_value(db, query)
