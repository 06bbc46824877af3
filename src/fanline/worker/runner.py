"""The steps that a transactional handler's batches share with an external handler's."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any, NamedTuple

import msgspec
from structlog.contextvars import bind_contextvars, reset_contextvars

from fanline import Event, causes, tracing
from fanline.consumer import MAX_IN_FLIGHT, Consumer
from fanline.diagnosis import Diagnosis, Kind
from fanline.errors import IdReused, NotNow, ServerAway, Unavailable
from fanline.event import InvalidData, Malformed
from fanline.handler import Handler
from fanline.headers import of_the_app
from fanline.outcome import UNAVAILABLE_LIMIT_MS
from fanline.postgres.queries import fetch
from fanline.retry_state import summary
from fanline.store import inbox
from fanline.worker import meters
from fanline.worker.crashes import Marks
from fanline.worker.delivery import BATCH_BYTES, Delivery, Failed, Results, hiding, ids_by_type
from fanline.worker.heartbeat import Heartbeat
from fanline.worker.holding import Holding
from fanline.worker.order import behind, by_number
from fanline.worker.pools import Pools
from fanline.worker.redis_keys import Leases, ProcessedKeys
from fanline.worker.settle import Settler
from fanline.worker.time_limit import TimeLimit
from fanline.worker.voiding import passed_on_among, void_among

_IN_FLIGHT_BYTES = 2 * BATCH_BYTES
# What one handler leaves of the prefetch for the others, even while it runs all that it may.
_RESERVED = 200
_LONG_AGO = datetime.min.replace(tzinfo=UTC)
_REFERENCED = "SELECT convert_to(fanline.referenced_payload(%s, %s)::text, 'UTF8')"


class RunMode(NamedTuple):
    limit: int
    """How many events run at once."""
    separately: bool
    """Each in a call of its own, and not as one batch."""
    alone_in_handler: bool = False
    alone_in_worker: bool = False
    batches: int = 1
    """How many batches of up to `limit` run at once."""

    @classmethod
    def usual(cls, consumer: Consumer, handler: Handler) -> "RunMode":
        is_only = all(each is handler for each in consumer.handlers.values())
        limit = handler.capacity if is_only else min(handler.capacity, MAX_IN_FLIGHT - _RESERVED)
        if not handler.batch_size:
            return cls(limit, separately=True)
        # Its limit counts all that a worker has taken as one call.
        batches, alone = (1, True) if handler.limit else (handler.concurrency, False)
        return cls(min(limit, handler.batch_size), False, alone, batches=batches)


class Slots:
    """The events that a runner has in flight."""

    def __init__(self, mode: RunMode) -> None:
        self.mode = mode
        self.busy = self._bytes = 0
        self.freed = asyncio.Event()

    @property
    def room(self) -> int:
        if self._bytes >= _IN_FLIGHT_BYTES:
            return 0
        if self.mode.separately:
            return self.mode.limit - self.busy
        return 0 if self.busy and self.mode.batches == 1 else self.mode.limit

    def occupy(self, deliveries: Sequence[Delivery]) -> None:
        self.busy += len(deliveries)
        self._bytes += sum([delivery.size for delivery in deliveries])

    def free(self, deliveries: Sequence[Delivery]) -> None:
        self.busy -= len(deliveries)
        self._bytes = self.busy and self._bytes - sum([delivery.size for delivery in deliveries])
        self.freed.set()


@dataclass
class Runner(ABC):
    """A step returns the deliveries that go on, and notes in `results` what ends the others."""

    consumer: str
    pools: Pools
    heartbeat: Heartbeat
    marks: Marks
    processed: ProcessedKeys
    time_limit: TimeLimit
    settler: Settler
    holding: Holding
    leases: Leases | None
    stop: asyncio.Event
    handler: Handler
    slots: Slots

    def __post_init__(self) -> None:
        self.breaker = self.heartbeat.breakers[self.handler]
        self.batch_size = meters.BATCH_SIZE.labels(self.consumer, self.handler.name)
        self._seconds = meters.HANDLER_SECONDS.labels(self.consumer, self.handler.name)
        self._expects_duplicates = True

    @abstractmethod
    async def run(self, batch: list[Delivery]) -> None:
        """Handles and settles them, and frees their slots."""

    def in_order(self, batch: list[Delivery]) -> list[Delivery]:
        return by_number(batch) if self.holding.order else batch

    async def in_turn(self, batch: list[Delivery], results: Results) -> list[Delivery]:
        """The order check. Holds the events whose key has an earlier one that is unfinished."""
        if (order := self.holding.order) is None:
            return batch
        return await order.in_turn(batch, results, one_each=not self.handler.transactional)

    async def not_void(self, batch: list[Delivery], results: Results) -> list[Delivery]:
        """Leaves out retries that an operator has recalled, and what has left its pack."""
        if not (doubtful := [each for each in batch if each.state.due or each.packed_at]):
            return batch
        try:
            gone = await void_among(self.pools, self.consumer, doubtful)
            gone |= await passed_on_among(self.pools, self.consumer, doubtful)
            results.repeated += gone
        except ServerAway as away:
            results.fail(gone := set(doubtful), away)
        return [each for each in batch if each not in gone]

    async def without_copies(self, batch: list[Delivery], results: Results) -> list[Delivery]:
        """Leaves out what Redis knows to be done, and further copies of an id in the batch."""
        batch = await self.not_void(batch, results)
        # The inbox finds a duplicate anyway, so Redis is asked only when it is likely to know one.
        if self._expects_duplicates or any(delivery.suspect for delivery in batch):
            known = {
                event_type: await self.processed.known(event_type, ids)
                for event_type, ids in ids_by_type(batch).items()
            }
            asked, batch = batch, []
            for delivery in asked:
                is_known = delivery.event_id in known[delivery.envelope.event_type]
                (results.duplicate if is_known else batch).append(delivery)
        if len({delivery.event_id for delivery in batch}) == len(batch):
            return batch
        distinct: dict[str, Delivery] = {}
        for delivery in batch:
            if (first := distinct.setdefault(delivery.event_id, delivery)) is delivery:
                continue
            if first.envelope.event_type == delivery.envelope.event_type:
                # Safe to acknowledge: its first copy is handled, passed on or given back.
                results.repeated.append(delivery)
            else:
                results.fail([delivery], NotNow("An event of another type runs under the same id."))
        return list(distinct.values())

    def learn_from(self, results: Results) -> None:
        self._expects_duplicates = bool(results.duplicate or results.repeated)

    async def not_in_inbox(self, batch: list[Delivery], results: Results) -> list[Delivery]:
        """Those that are in it are duplicates, or reuse another event's id."""
        try:
            async with self.pools.connection() as db:
                known = await inbox.find(db, self.consumer, [each.event_id for each in batch])
        except ServerAway as away:
            results.fail(batch, away)
            return []
        fresh = []
        for delivery in batch:
            if delivery.event_id not in known:
                fresh.append(delivery)
            elif (first := known[delivery.event_id]) in (None, delivery.envelope.event_type):
                results.duplicate.append(delivery)
            else:
                why = f"Give it a new id with `fanline dlq edit`: a {first} event has this one."
                results.fail([delivery], IdReused(why))
        return fresh

    async def prepare(self, batch: list[Delivery], results: Results) -> list[Delivery]:
        """Sets crash marks on redeliveries, and fetches the payloads that travel by reference."""
        try:
            is_alone = self.slots.mode.alone_in_worker and self.slots.busy == 1
            await self.marks.add(batch, alone=is_alone)
        except ServerAway as away:
            results.fail(batch, away)
            return []
        return await self.with_payloads(batch, results)

    async def with_payloads(self, batch: list[Delivery], results: Results) -> list[Delivery]:
        whole = []
        for delivery in batch:
            try:
                if reference := delivery.envelope.data_ref:
                    delivery.envelope.data = await self._payload(reference.row, delivery.event_id)
                whole.append(delivery)
            except (ServerAway, Malformed) as error:
                results.fail([delivery], error)
        return whole

    async def _payload(self, row: int, event_id: str) -> msgspec.Raw:
        async with self.pools.connection() as db:
            [(payload,)] = await fetch(db, _REFERENCED, [row, event_id], binary=True)
        if payload is None:
            raise Malformed("The payload that it refers to is not in the event log.")
        return msgspec.Raw(payload)

    def decode(self, batch: list[Delivery], results: Results) -> dict[Delivery, Event]:
        """New objects on each call, since a handler that failed may have changed the last ones."""
        events, read, name = dict[Delivery, Event](), self.handler.read, self.heartbeat.id_scope
        now, since = datetime.now(UTC), self.heartbeat.scoped_ids_since
        for delivery in batch:
            envelope = delivery.envelope
            try:
                events[delivery] = causes.Event(
                    envelope.event_id,
                    envelope.event_type,
                    envelope.occurred_at or now,
                    read(envelope.data),
                    delivery.state.attempt,
                    delivery.lane.vip,
                    # Release 1 had no scope, and an event of its time must keep its follow-up ids.
                    name if since is None or since <= (envelope.occurred_at or _LONG_AGO) else "",
                    of_the_app(delivery.headers) if delivery.headers else {},
                    envelope.key,
                )
            except InvalidData as invalid:
                results.fail([delivery], invalid)
        if self.handler.source:
            events = {delivery: self.handler.as_sent(each) for delivery, each in events.items()}
        if len(events) < len(batch):
            for waiting in behind([each for each in batch if each not in events], list(events)):
                results.held.append(waiting)
                del events[waiting.delivery]
        return events

    async def call(
        self, handler: Handler, batch: Sequence[Delivery], *arguments: Any
    ) -> tuple[BaseException | None, Any]:
        """Calls a handler within its time limit. Returns what it raised, and what it returned."""
        first, began, result = batch[0], time.perf_counter(), None
        size = {"batch": len(batch)} if len(batch) > 1 else {}
        bound = bind_contextvars(event_id=first.event_id, attempt=first.state.attempt, **size)
        outside = causes.current_call.set(causes.Call(first.event_id, len(batch)))

        async def keep_result(run: Callable[..., Awaitable[object]]) -> None:
            nonlocal result
            result = await run(*arguments)

        def limited(run: Callable[..., Awaitable[object]]) -> Awaitable[BaseException | None]:
            return self.time_limit.call(handler.timeout, keep_result, run)

        try:
            if tracing.tracer is None:
                return await limited(handler.run), result
            from fanline.worker.spans import traced

            return await traced(tracing.tracer, self.consumer, handler, batch, limited), result
        finally:
            causes.current_call.reset(outside)
            reset_contextvars(**bound)
            self._seconds.observe(time.perf_counter() - began)

    def blame(
        self, delivery: Delivery, error: BaseException, diagnosis: Diagnosis, began: float
    ) -> Failed:
        """Tells the breaker of an event that failed in a call of its own."""
        state, limit = delivery.state, self.handler.limit
        is_from_outside = diagnosis.kind is Kind.AWAY or Unavailable in diagnosis.classes
        if limit and delivery.claim and diagnosis.wait_ms and is_from_outside:
            wait_ms = min(diagnosis.wait_ms, UNAVAILABLE_LIMIT_MS)
            self.holding.pacing.pause(delivery.claim, wait_ms / 1000)
            if limit.per:  # It says nothing of the other values.
                diagnosis = replace(diagnosis, kind=Kind.LATER)
        if diagnosis.suggests_outage:
            # Only a first failure is evidence, or a few bad events could keep the breaker open.
            first = {delivery.event_id: state.batch_began or began} if state.is_untried else {}
            self.breaker.met_outage(summary(error, hiding([delivery])), first)
        elif diagnosis.kind in (Kind.ORDINARY, Kind.HOPELESS):
            self.breaker.met_fault()
        return Failed(delivery, error, diagnosis, began)

    async def settle(self, results: Results) -> None:
        self.processed.remember(ids_by_type(results.done))
        await self.settler.settle(results, self.handler)
