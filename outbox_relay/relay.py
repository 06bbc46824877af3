"""The relay's process: it publishes, and keeps the topology whole."""

import asyncio
import time
from functools import partial

from fanline.amqp.connection import connected
from fanline.amqp.management import Management
from fanline.amqp.publisher import Publisher
from fanline.errors import ServerAway
from fanline.lifecycle import in_background, keep_running, repeat, repeat_with, wait_any
from fanline.logs import log
from fanline.outbox_relay import batch
from fanline.outbox_relay.accounting.check import Check
from fanline.outbox_relay.cursors import Cursors
from fanline.outbox_relay.refusals import report_full_queues
from fanline.outbox_relay.repair import run_requested_repairs
from fanline.outbox_relay.waking import Waking
from fanline.postgres import database
from fanline.postgres.scripts import run_script
from fanline.settings import Settings
from fanline.store import consumers, unsubscribed
from fanline.topology.declare import declare, is_whole
from fanline.topology.layout import Layout

_AWAKE_POLL_SECONDS = 0.01
# A writer that commits beside two that notify does not notify.
_SECOND_LOOK_SECONDS = 0.02
_MOVE_FIRST_SECONDS = 60
_LONGEST_BACK_OFF_SECONDS = 30
_FULL_QUEUE_REPORT_SECONDS = 30
_TOPOLOGY_CHECK_SECONDS = 5
_IDLE_TOPOLOGY_CHECK_SECONDS = 60
_TOPOLOGY_DEADLINE_SECONDS = 120
_DECLARE_SECONDS = 600
_PENDING_REPAIR_SECONDS = 0.5
_HAS_DUE_ROWS = "SELECT fanline.has_due_rows(%(vip_mark)s, %(mark)s)"


class Relay:
    def __init__(self, settings: Settings, stop: asyncio.Event) -> None:
        self._settings = settings
        self._stop = stop
        self._publisher = Publisher(settings)
        self._topology = _TopologyWatch(settings)
        self._waking = Waking(settings)
        self._met_full_queue = asyncio.Event()
        self._limit = batch.LANE_ROWS
        self._has_logged = False
        self.has_published = asyncio.Event()
        """Each pass that has claimed rows sets it."""
        self._move_first_until = self._back_off = 0.0

    async def run(self) -> None:
        """Returns once `stop` is set and the batch in hand is finished."""
        async with self._publisher:
            await self._publisher.ready()
            log.info("Relaying")
            async with in_background(
                self._hint_at_stop(),
                keep_running(self._waking.listen, self._stop),
                repeat(self._report_full_queues, _FULL_QUEUE_REPORT_SECONDS),
                self._topology.run(),
                Check(self._settings).run(),
            ):
                await keep_running(self._publish, self._stop)

    def hint(self) -> None:
        self._waking.hinted.set()

    async def _publish(self) -> None:
        if self._stop.is_set():
            return
        await self._publisher.ready()
        async with database.connection(self._settings) as db:
            cursors, checked_link = Cursors(), None
            while not self._stop.is_set():
                if (link := await self._publisher.ready()) is not checked_link:
                    # The broker may have another owner, or lack a queue, which a fanout conceals.
                    await self._topology.declare(db)
                    checked_link = link
                if not self._stop.is_set():  # It may have come meanwhile, and is a hint too.
                    self._waking.hinted.clear()
                done = await self._pass(db, cursors)
                if done.met_full_queue:
                    self._met_full_queue.set()
                if done.claimed:
                    self._topology.check_at = 0
                    self.has_published.set()
                if not done.full:
                    await self._rest(db, cursors, done)

    async def _rest(self, db: database.Connection, cursors: Cursors, last: batch.Pass) -> None:
        if self._waking.must_poll:
            await self._waking.until_hinted(_AWAKE_POLL_SECONDS)
        elif last.claimed:
            await self._waking.until_hinted(_SECOND_LOOK_SECONDS)
        elif last.swept:
            await self._until_due(db, cursors)
        else:  # A row may have committed behind the cursors.
            await self._waking.until_hinted(cursors.next_sweep - time.monotonic())

    async def _pass(self, db: database.Connection, cursors: Cursors) -> batch.Pass:
        """What a failed pass has published is sent again, so the next ones risk little."""
        move_first = not self._has_logged or time.monotonic() < self._move_first_until
        try:
            done = await batch.publish_batch(
                self._settings, db, self._publisher, cursors, self._limit, move_first=move_first
            )
        except ServerAway as error:
            self._limit, self._has_logged = 1, False
            self._move_first_until = time.monotonic() + _MOVE_FIRST_SECONDS
            if isinstance(error, batch.Unlogged):
                await db.close()  # Another relay may have better luck with the rows.
                await wait_any(self._stop, timeout=self._back_off)
                self._back_off = min(max(2 * self._back_off, 1), _LONGEST_BACK_OFF_SECONDS)
            raise
        if done.claimed:
            self._limit = min(self._limit * 4, batch.LANE_ROWS)
            self._has_logged, self._back_off = True, 0
        return done

    async def _until_due(self, db: database.Connection, cursors: Cursors) -> None:
        """An idle poll is a sweep in one statement, which claims nothing."""
        poll = self._settings.relay_poll
        while not await self._waking.until_hinted(max(poll, cursors.next_sweep - time.monotonic())):
            async with database.deadline(self._settings, batch.STATEMENT_SECONDS):
                found = await run_script(db, _HAS_DUE_ROWS, cursors.begin_sweep())
            cursors.end_sweep()
            if found == [[b"t"]]:
                cursors.repeat_sweep()
                return

    async def _hint_at_stop(self) -> None:
        await self._stop.wait()
        self._waking.hinted.set()

    async def _report_full_queues(self) -> None:
        """Beside the passes, since the management API may be slow."""
        self._met_full_queue.clear()
        await self._met_full_queue.wait()
        await report_full_queues(self._settings)


class _TopologyWatch:
    """Declares again what has gone missing from the broker, and repairs the queues."""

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
