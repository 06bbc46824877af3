"""Once a second, tells PostgreSQL about this worker, and learns whether it may consume.

It also shares the handlers' breakers with the other workers, and answers the accounting.
"""

import asyncio
import secrets
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime

import msgspec

from fanline import Consumer
from fanline.errors import ServerAway
from fanline.handler import Handler
from fanline.lifecycle import keep_running, wait_any
from fanline.logs import log
from fanline.postgres import database
from fanline.retry import Retry
from fanline.store import breakers, consumers, held, packs, processes, workers
from fanline.worker import meters
from fanline.worker.breaker import Breaker, BreakerState, Opening
from fanline.worker.lane import Lane
from fanline.worker.pools import Pools
from fanline.worker.versions import version_of

_BEAT_SECONDS = 1
_DEADLINE_SECONDS = 15
_PROMPT_SECONDS = 0.25


def _code_of(consumer: Consumer, version: str, default: Retry) -> workers.Code:
    keys = {event_type: handler.key for event_type, handler in consumer.handlers.items()}
    rules = [{BaseException: default, **each.retry} for each in consumer.handlers.values()]
    delays_ms = {ms for each in rules for rule in each.values() for ms in rule.tiers_ms}
    return workers.Code(version, msgspec.json.encode(keys).decode(), sorted(delays_ms))


class Heartbeat:
    def __init__(self, consumer: Consumer, pools: Pools) -> None:
        self.worker_id = secrets.token_hex(8)
        self.version = version_of(consumer)
        self._versions, self._versions_read_at = {self.version}, 0.0
        self._consumer = self.id_scope = consumer.name
        self._code = _code_of(consumer, self.version, pools.settings.default_retry)
        self._timed = meters.handler_time(consumer.name)
        self._pools = pools
        self._hurry = asyncio.Event()
        self.breakers = {
            h: Breaker(self.clock, self._hurry.set) for h in consumer.handlers.values()
        }
        self._logged_open: set[Handler] = set()
        self.counts: Counter[str] = Counter()
        """Outcomes since the last beat."""
        self.lanes: list[Lane] = []
        """Those that the worker consumes now."""
        self.done_packs: list[int] = []
        self._packs_to_repeat: list[int] = []
        self.inbox_stamp = ""
        """Names the inbox as it is now. Empty while the database is away."""
        self.retired = self._paused = self._gave_back = False
        self.scoped_ids_since: datetime | None = None
        self.taken = 0
        """How many held events the worker has in hand."""
        self.on_gates: Callable[[list[held.NextGate], bool], None] = lambda gates, has_taken: None
        self.changed = asyncio.Event()
        """Set when `may_consume` or a breaker may have changed. Its one waiter clears it."""
        self._report_asked_at: datetime | None = None
        self._report_wanted = asyncio.Event()
        self._connected_at = self._answered_at = 0.0
        self._clock_offset, self._clock_error = time.time() - time.monotonic(), float("inf")

    def clock(self) -> float:
        """PostgreSQL's time, which is the one clock that all workers share."""
        return time.monotonic() + self._clock_offset

    @property
    def connected(self) -> bool:
        return bool(self.inbox_stamp)

    def is_connected_since(self, moment: float) -> bool:
        return self.connected and self._connected_at <= moment

    @property
    def can_tell_who_is_dead(self) -> bool:
        """Just after an outage of the database, all other workers look dead."""
        a_silence_ago = time.monotonic() - workers.SILENT_SECONDS
        return self.is_connected_since(a_silence_ago) and self._answered_at > a_silence_ago

    @property
    def may_consume(self) -> bool:
        return self.connected and not (self._paused or self.retired)

    @property
    def is_any_breaker_open(self) -> bool:
        return any(breaker.state.opening for breaker in self.breakers.values())

    @property
    def seconds_of_rest(self) -> float:
        """For how long no handler can take an event, so that the backlog is best left queued."""
        return min(each.seconds_to_probe * each.is_idle for each in self.breakers.values())

    async def live_versions(self) -> set[str]:
        """Of the consumer's workers, as they are now: a new one may have started a moment ago."""
        if self.connected and time.monotonic() > self._versions_read_at + _PROMPT_SECONDS:
            with suppress(ServerAway):
                async with self._pools.connection() as db:
                    self._versions = await workers.versions(db, self._consumer)
            self._versions_read_at = time.monotonic()
        return self._versions

    def note_giving_back(self) -> None:
        self.lanes = []
        self.note_requeue()

    def note_requeue(self) -> None:
        self._gave_back = True
        self._hurry.set()

    async def run(self) -> None:
        await keep_running(self._beat_on_one_connection, asyncio.Event())

    async def leave(self) -> None:
        """Stores the last counts, if the database is there."""
        with suppress(ServerAway):
            async with self._pools.connection(seconds=3) as db:
                await self._beat(db)
                role = processes.worker_role(self._consumer)
                await processes.beat(db, role, stopped=True)
                await processes.forget_earlier(db, role)
                await workers.leave(db, self.worker_id)

    async def keep_reporting(self) -> None:
        """Tells the accounting, when it asks, what this worker holds and how far its lanes are."""
        while await self._report_wanted.wait():
            self._report_wanted.clear()
            asked_at = self._report_asked_at
            with suppress(ServerAway):  # The accounting asks again.
                reports = [await lane.report(self._clock_offset) for lane in list(self.lanes)]
                async with self._pools.connection() as db:
                    await workers.report(db, self.worker_id, asked_at, reports)

    async def _beat_on_one_connection(self) -> None:
        try:
            async with database.connection(self._pools.settings) as db:
                while True:
                    self._hurry.clear()
                    async with database.deadline(self._pools.settings, _DEADLINE_SECONDS):
                        await self._beat(db)
                    await wait_any(self._hurry, timeout=_BEAT_SECONDS)
        except ServerAway:
            if self.inbox_stamp:
                self.inbox_stamp = ""
                self.changed.set()
                await self._pools.main.drain()  # Its connections have most likely died too.
            raise

    async def _beat(self, db: database.Connection) -> None:
        before, counts = self.may_consume, +self.counts
        if self._gave_back:
            await consumers.note_requeue(db, self._consumer)
            self._gave_back = False
        if done := self._packs_to_repeat + self.done_packs:
            # Twice, since a pack can be done before the relay has committed its row.
            self._packs_to_repeat, self.done_packs[:] = self.done_packs[:], []
            await packs.finish(db, self._consumer, done)
        asked, in_flight = (
            time.monotonic(),
            self.taken + sum(each.in_hand for each in self.lanes),
        )
        timed = meters.handler_time(self._consumer) if counts else self._timed
        calls, seconds = timed[0] - self._timed[0], timed[1] - self._timed[1]
        who = self.worker_id, self._consumer, self._code
        row = await workers.beat(db, *who, in_flight, counts, calls, seconds)
        self._timed = timed
        self.counts.subtract(counts)
        self.retired = row is None or row.retired
        if row:
            self._paused, self.scoped_ids_since = row.paused, row.scoped_ids_since
            self.id_scope = row.id_scope
            self.on_gates(held.decode_next_gates(row.next_gates), row.has_taken)
            # A slow answer says little about the time.
            if (took := time.monotonic() - asked) < max(self._clock_error, _PROMPT_SECONDS):
                self._clock_offset, self._clock_error = row.now - (asked + took), took
            if row.report_asked_at != self._report_asked_at:
                self._report_asked_at = row.report_asked_at
                self._report_wanted.set()
            await self._share_breakers(db, row)
            self._answered_at = time.monotonic()
            if not self.connected:
                self._connected_at = self._answered_at
            self.inbox_stamp = row.inbox_stamp
        if self.retired or before != self.may_consume or self.is_any_breaker_open:
            self.changed.set()

    async def _share_breakers(self, db: database.Connection, row: workers.ConsumerRow) -> None:
        stored, news = msgspec.json.decode(row.breakers, type=dict[str, BreakerState]), {}
        for handler, breaker in self.breakers.items():
            known = stored.get(handler.key, BreakerState())
            breaker.adopt(known.merged(BreakerState(closed_at=row.breaker_reset_at)))
            if breaker.state != known:
                news[handler.key] = breaker.state
            if (opening := breaker.state.opening) and handler not in self._logged_open:
                self._logged_open.add(handler)
                log.warning("The breaker is open", handler=handler.name, error=opening.error)
            elif not opening and handler in self._logged_open:
                self._logged_open.remove(handler)
                log.info("The breaker is closed", handler=handler.name)
        if news:
            await breakers.save(db, self._consumer, news)
        # `status` and the alerts show the consumer's oldest open breaker.
        oldest = min(filter(None, (b.state.opening for b in self.breakers.values())), default=None)
        if abs((oldest.until if oldest else 0) - row.breaker_open_until) > 0.001:
            shown = {key: getattr(oldest, key, None) for key in Opening.__struct_fields__}
            await consumers.show_breaker(db, self._consumer, shown)
