"""Declares again what has gone missing from the broker, and repairs the queues."""

import asyncio
import time
from functools import partial

from fanline.amqp.connection import connected
from fanline.amqp.management import Management
from fanline.lifecycle import repeat_with
from fanline.logs import log
from fanline.outbox_relay.repair import run_requested_repairs
from fanline.postgres import database
from fanline.settings import Settings
from fanline.store import consumers, unsubscribed
from fanline.topology.declare import declare, is_whole
from fanline.topology.layout import Layout

_TOPOLOGY_CHECK_SECONDS = 5
_IDLE_TOPOLOGY_CHECK_SECONDS = 60
_TOPOLOGY_DEADLINE_SECONDS = 120
_DECLARE_SECONDS = 600
_PENDING_REPAIR_SECONDS = 0.5


class TopologyWatch:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._layout, self._api = Layout(settings.prefix), Management(settings)
        self._has_declared = asyncio.Event()
        self._reported: set[str] = set()
        self._declare_at = 0.0
        self.check_at = time.monotonic() + _TOPOLOGY_CHECK_SECONDS

    async def run(self) -> None:
        await self._has_declared.wait()
        connect = partial(database.connection, self._settings)
        await repeat_with(connect, self._check, _TOPOLOGY_CHECK_SECONDS)

    async def declare(self, db: database.Connection) -> None:
        self._declare_at = time.monotonic() + _DECLARE_SECONDS
        async with (
            database.deadline(self._settings, _TOPOLOGY_DEADLINE_SECONDS),
            connected(self._settings) as broker,
        ):
            mismatches = await declare(db, broker, self._layout, api=self._api)
        self._has_declared.set()
        # Such a queue still takes events, so the relay goes on.
        for mismatch in set(map(str, mismatches)) - self._reported:
            self._reported.add(mismatch)
            log.warning("The topology differs", error=mismatch)

    async def _check(self, db: database.Connection) -> float | None:
        # A pass that was open while a type got its first subscriber counts its events late.
        if await consumers.hand_to_first_subscribers(db) or await self._may_be_damaged(db):
            await self.declare(db)
        await unsubscribed.trim(db)
        return None if await run_requested_repairs(db) else _PENDING_REPAIR_SECONDS

    async def _may_be_damaged(self, db: database.Connection) -> bool:
        if time.monotonic() < self.check_at:
            return False
        self.check_at = time.monotonic() + _IDLE_TOPOLOGY_CHECK_SECONDS
        if time.monotonic() >= self._declare_at:  # The API may be that of another broker.
            return True
        async with database.deadline(self._settings, _TOPOLOGY_DEADLINE_SECONDS):
            return not await is_whole(db, self._layout, self._api)
