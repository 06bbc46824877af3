"""Consuming on one connection: it receives each delivery, and routes it to its handler's queue.

A session ends on a stop, a pause, a lost connection, or when every handler's breaker is open. It
then finishes what is running, and returns all else to the broker.
"""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from fanline import packs
from fanline.amqp.transport import Connection
from fanline.consumer import MAX_IN_FLIGHT, Consumer
from fanline.errors import FanlineError, ServerAway
from fanline.event import Envelope, Malformed, decode_envelope
from fanline.handler import Handler
from fanline.lifecycle import in_background, repeat, task_group, wait_any
from fanline.retry_state import FIRST_DELIVERY, read_retry_state
from fanline.topology.layout import Layout
from fanline.worker.admission import Admission
from fanline.worker.batching import SMALL_BYTES, Batcher, ReadWriteLock, Waiting
from fanline.worker.crowding import Crowding
from fanline.worker.delivery import Delivery
from fanline.worker.heartbeat import Heartbeat
from fanline.worker.holding import Holding, Outlet
from fanline.worker.lane import Lane
from fanline.worker.runner import RunMode, Runner, Slots
from fanline.worker.spool import Spool
from fanline.worker.triage import Triage

_PING_SECONDS = 5
_LEAST_ROOM = 16
# The broker's consumer timeout runs from the delivery, and the handler may need most of it.
_LONGEST_WAIT_SECONDS = 30
_NO_ENVELOPE = Envelope("", "")


@dataclass
class Session:
    consumer: Consumer
    layout: Layout
    heartbeat: Heartbeat
    new_runner: Callable[[Handler, Slots], Runner]
    new_admission: Callable[[Handler], Admission]
    triage: Triage
    holding: Holding
    stop: asyncio.Event

    def __post_init__(self) -> None:
        self._ending = asyncio.Event()
        self._failure: FanlineError | None = None
        self._spool = Spool()
        self._unusual = Waiting(self._spool)
        self._queues: dict[tuple[Handler, RunMode], Waiting] = {}
        self._handler_locks: dict[Handler, ReadWriteLock] = defaultdict(ReadWriteLock)
        self._worker_lock = ReadWriteLock()
        self._admissions: dict[str, Waiting] = {}
        self._crowding = Crowding(self.consumer, self.holding, self.heartbeat)

    async def run(self, connection: Connection) -> None:
        """Raises `ServerAway` if it ended because of a server."""
        tending = repeat(lambda: self._guarded(self._tend(connection)), _PING_SECONDS)
        try:
            async with in_background(tending), task_group() as self._work:
                try:
                    await self._consume(connection)
                finally:  # After a failure too, since a task that misses its cancel would wait on.
                    self._end()
            for lane in self.heartbeat.lanes:
                lane.flush()
            if self._failure:
                raise self._failure
            for lane in self.heartbeat.lanes:
                await lane.stop()
        finally:
            self.holding.give_all_back()
            self.heartbeat.note_giving_back()

    async def _consume(self, connection: Connection) -> None:
        self._usual = {
            event_type: self._queue_of(handler, RunMode.usual(self.consumer, handler))
            for event_type, handler in self.consumer.handlers.items()
        }
        for handler in {handler for handler in self.consumer.handlers.values() if handler.limit}:
            queue = Waiting(self._spool)
            self._admissions |= {
                t: queue for t, h in self.consumer.handlers.items() if h is handler
            }
            self._start(self.new_admission(handler).serve(queue))
        self._start(self.triage.run(self._unusual, self._queue_of))
        for vip in (True, False):
            await self._guarded(self._subscribe(connection, vip))
        self._start(self._crowding.run(self._ending))
        self.holding.open(Outlet(self._route, self._give_up))
        await self._until_ending()

    async def _subscribe(self, connection: Connection, vip: bool) -> None:
        # Twice the capacity, so that the next batch arrives while this one runs.
        capacities = [handler.capacity for handler in set(self.consumer.handlers.values())]
        wanted, pack_size = 2 * sum(capacities), packs.size_for(max(capacities, default=1))
        # What is to be held leaves at once, and goes faster in large batches.
        room = min(max(wanted, _LEAST_ROOM, MAX_IN_FLIGHT * bool(self._admissions)), MAX_IN_FLIGHT)
        queue = self.layout.lane(self.consumer.name, vip=vip)
        lane = Lane(await connection.channel(), queue, vip, room, self._give_up, pack_size)
        lane.on_pack_done = self.heartbeat.done_packs.append
        self.heartbeat.lanes.append(lane)
        await lane.start(on_delivery=partial(self._receive, lane))

    def _receive(
        self, lane: Lane, tag: int, again: bool, headers: Mapping[Any, Any] | None, body: bytes
    ) -> None:
        pack, now = packs.decode(body), time.monotonic()
        lane.unacked[tag] = ""
        if (
            (len(body) > SMALL_BYTES or lane.throttle.is_active)
            and lane.throttle.refuses(tag, len(body), has_room=not self._spool.is_full)
        ) or (pack and lane.refuses_pack(tag, len(pack.events))):
            self.heartbeat.note_requeue()
            return
        if pack is None:
            deliveries = [self._read(lane, tag, again, body, headers, now)]
            lane.unacked[tag] = deliveries[0].event_id
        else:
            deliveries = [self._read(lane, tag, again, *each, now) for each in pack.members]
            lane.add_pack(tag, pack.id, [each.event_id for each in deliveries])
            for delivery in deliveries if again else ():
                delivery.packed_at = pack.due_at
        if not again:
            lane.first_deliveries += 1
            lane.arrivals.append((deliveries[0].event_id, now, deliveries[0].state.due))
        for delivery in deliveries:
            self._route(delivery)
        if len(lane.unacked) >= lane.prefetch:  # No more will come, so no batch can grow.
            for queue in self._queues.values():
                queue.hurry()
            self._crowding.lane_is_full.set()
            lane.widen()

    def _read(
        self,
        lane: Lane,
        tag: int,
        again: bool,
        body: bytes,
        headers: Mapping[Any, Any] | None,
        now: float,
    ) -> Delivery:
        try:
            envelope = decode_envelope(body)
        except Malformed:
            envelope = _NO_ENVELOPE
        state = read_retry_state(headers) if headers else FIRST_DELIVERY
        event_id, suspect = envelope.event_id, again or state.suspect
        size = len(body) + (envelope.data_ref.bytes if envelope.data_ref else 0)
        delivery = Delivery(lane, tag, body, headers, state, suspect, envelope, event_id, size, now)
        if envelope.seq and envelope.key and self.consumer.ordered:
            delivery.key, delivery.seq = envelope.key, envelope.seq
        return delivery

    def _route(self, delivery: Delivery) -> None:
        event_type, state, claim = delivery.envelope.event_type, delivery.state, delivery.claim
        if event_type in self._admissions and not (claim and claim.is_admitted):
            self._admissions[event_type].put(delivery)
        elif delivery.suspect or state.runs_singly or state.failed_in:
            self._unusual.put(delivery)
        else:
            self._usual.get(event_type, self._unusual).put(delivery)

    def _queue_of(self, handler: Handler, mode: RunMode) -> Waiting:
        """Starts its batcher, the first time."""
        if (handler, mode) not in self._queues:
            queue = self._queues[handler, mode] = Waiting(self._spool)
            self._crowding.backlogs[handler].queues.append(queue)
            runner = self.new_runner(handler, Slots(mode))
            locks = self._handler_locks[handler], self._worker_lock
            self._start(Batcher(runner, self.consumer.importance, queue, *locks).serve())
        return self._queues[handler, mode]

    async def _until_ending(self) -> None:
        heartbeat = self.heartbeat
        while heartbeat.may_consume and not (self.stop.is_set() or self._ending.is_set()):
            if heartbeat.seconds_of_rest:
                return
            heartbeat.changed.clear()
            await wait_any(heartbeat.changed, self.stop, self._ending)

    async def _tend(self, connection: Connection) -> None:
        if self._ending.is_set():
            # The last call may take long, and its result waits for PostgreSQL without end.
            for lane in self.heartbeat.lanes:
                if lane.is_open:
                    await lane.stop()
            self._give_back(self._all_queues, arrived_before=math.inf)
            self.heartbeat.note_requeue()
        else:
            limit = time.monotonic() - _LONGEST_WAIT_SECONDS
            self._give_back(self._queues.values(), arrived_before=limit)
        # It notices a silent connection long before AMQP's heartbeats do.
        await connection.ping(self.layout.events)

    def _give_back(self, queues: Iterable[Waiting], *, arrived_before: float) -> None:
        for queue in queues:
            while stale := queue.remove(lambda delivery: delivery.arrived < arrived_before):
                for delivery in stale:
                    delivery.lane.give_back(delivery.tag)

    @property
    def _all_queues(self) -> list[Waiting]:
        return [self._unusual, *self._admissions.values(), *self._queues.values()]

    def _start(self, work: Awaitable[None]) -> None:
        self._work.create_task(self._guarded(work))

    async def _guarded(self, work: Awaitable[None]) -> None:
        """An outage ends the session gently: it must not cancel the handlers that are running."""
        try:
            await work
        except ServerAway as error:
            self._give_up(error)

    def _give_up(self, error: FanlineError) -> None:
        self._failure = self._failure or error
        self._end()

    def _end(self) -> None:
        self._ending.set()
        self.holding.stop_taking()
        for queue in self._all_queues:
            queue.close()
