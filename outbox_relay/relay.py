"""The relay's process: it publishes, and runs what goes on beside that."""

import asyncio
import time

from fanline.amqp.publisher import Publisher
from fanline.errors import ServerAway
from fanline.lifecycle import in_background, keep_running, repeat, task_group, wait_any
from fanline.logs import log
from fanline.outbox_relay import batch
from fanline.outbox_relay.accounting.check import Check
from fanline.outbox_relay.cursors import Cursors
from fanline.outbox_relay.refusals import report_full_queues
from fanline.outbox_relay.topology_watch import TopologyWatch
from fanline.outbox_relay.waking import Waking
from fanline.postgres import database
from fanline.postgres.scripts import run_script
from fanline.settings import Settings

_AWAKE_POLL_SECONDS = 0.01
# A writer that commits beside two that notify does not notify.
_SECOND_LOOK_SECONDS = 0.02
_MOVE_FIRST_SECONDS = 60
_LONGEST_BACK_OFF_SECONDS = 30
_FULL_QUEUE_REPORT_SECONDS = 30
_BACKLOG_PASSES = 5
_SECOND_CONNECTION_SECONDS = 10
_HAS_DUE_ROWS = "SELECT fanline.has_due_rows(%(vip_mark)s, %(mark)s)"


class Relay:
    def __init__(self, settings: Settings, stop: asyncio.Event) -> None:
        self._settings = settings
        self._stop = stop
        self._publisher = Publisher(settings)
        self._topology = TopologyWatch(settings)
        self._waking = Waking(settings)
        self._met_full_queue = asyncio.Event()
        self._limit = batch.LANE_ROWS
        self._has_logged = False
        self.has_published = asyncio.Event()
        """Each pass that has claimed rows sets it."""
        self._full_passes = 0
        """In a row."""
        self._move_first_until = self._back_off = self._second_connection_at = 0.0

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
        async with database.connection(self._settings) as db, task_group() as beside:
            cursors, checked_link, second = Cursors(), None, None
            while not self._stop.is_set():
                if (link := await self._publisher.ready()) is not checked_link:
                    # The broker may have another owner, or lack a queue, which a fanout conceals.
                    await self._topology.declare(db)
                    checked_link = link
                if not self._stop.is_set():  # It may have come meanwhile, and is a hint too.
                    self._waking.hinted.clear()
                done = await self._pass(db, cursors)
                if not done.full:
                    await self._rest(db, cursors, done)
                elif self._wants_second_connection and (second is None or second.done()):
                    second = beside.create_task(self._publish_beside(cursors, link))

    @property
    def _wants_second_connection(self) -> bool:
        is_trusted = time.monotonic() >= max(self._move_first_until, self._second_connection_at)
        return is_trusted and self._full_passes >= _BACKLOG_PASSES and not self._stop.is_set()

    async def _publish_beside(self, cursors: Cursors, link: object) -> None:
        """On a second connection, so that one pass publishes while another moves its rows."""
        try:
            async with database.connection(self._settings) as db:
                while self._wants_second_connection and await self._publisher.ready() is link:
                    await self._pass(db, cursors)
        except ServerAway as error:
            log.warning("Relaying on one connection", error=str(error))
            cursors.repeat_sweep(whole=True)
            self._second_connection_at = time.monotonic() + _SECOND_CONNECTION_SECONDS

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
            self._topology.check_at = 0
            self.has_published.set()
        if done.met_full_queue:
            self._met_full_queue.set()
        self._full_passes = self._full_passes + 1 if done.full else 0
        return done

    async def _until_due(self, db: database.Connection, cursors: Cursors) -> None:
        """An idle poll is a sweep in one statement, which claims nothing."""
        poll = self._settings.relay_poll
        while not await self._waking.until_hinted(max(poll, cursors.next_sweep - time.monotonic())):
            async with cursors.turn, database.deadline(self._settings, batch.STATEMENT_SECONDS):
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
