"""Carries out each outcome, in this order: record, publish, confirm, acknowledge.

A crash anywhere in here causes a duplicate, never a loss.
"""

import asyncio
import random
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal

import psycopg
from msgspec.structs import replace
from psycopg.types.json import Jsonb

from fanline import Consumer
from fanline.amqp.publisher import Blocked, Message, Publisher
from fanline.diagnosis import Kind
from fanline.durations import spell
from fanline.errors import NotNow, ServerAway, TimeLimitExceeded
from fanline.handler import Handler
from fanline.lifecycle import wait_any
from fanline.logs import log
from fanline.masking import Hide
from fanline.outcome import Again, Dead, Others, Outcome, Park, Policy, decide
from fanline.retry_state import (
    DEATH_HEADER,
    MAX_VERSIONS,
    Death,
    RetryState,
    as_header,
    replay_of,
    summary,
)
from fanline.store import attempts, expected, outbox
from fanline.topology.layout import TIER_HEADER, Layout
from fanline.worker import meters
from fanline.worker.crashes import Marks
from fanline.worker.delivery import Delivery, Failed, Results, acknowledge, hiding
from fanline.worker.heartbeat import Heartbeat
from fanline.worker.holding import Holding
from fanline.worker.pools import Pools
from fanline.worker.voiding import void_among

_MOST_UNRECORDED = 20_000
_REPORTS: dict[
    type[Outcome], tuple[Literal["retried", "parked", "dead"], Callable[..., None], str]
] = {
    Again: ("retried", log.warning, "An event failed and will be retried"),
    Park: ("parked", log.warning, "An event is parked"),
    Dead: ("dead", log.error, "An event is dead"),
}
# From here on its outbox row accounts for it.
_DEFER = f"WITH forgotten AS ({expected.DROP_EVENT})" + outbox.requeue(
    """SELECT %(id)s AS event_id, %(type)s AS event_type, %(name)s AS target, %(vip)s AS vip,
              convert_from(%(data)b, 'UTF8')::json AS payload, %(headers)s AS headers,
              coalesce(%(at)s, now()) AS occurred_at, %(key)s AS key, %(seq)s::bigint AS seq""",
    available_at="now() + %(ms)s * interval '1 millisecond'",
)


@dataclass
class Settler:
    consumer: Consumer
    pools: Pools
    publisher: Publisher
    heartbeat: Heartbeat
    marks: Marks
    holding: Holding
    stop: asyncio.Event

    def __post_init__(self) -> None:
        settings = self.pools.settings
        self._layout = Layout(settings.prefix)
        self._tiers_ms = sorted(self.consumer.retry_tiers_ms(settings.default_retry))
        self._unrecorded: deque[attempts.Attempt] = deque(maxlen=_MOST_UNRECORDED)
        self._is_behind = asyncio.Event()
        self._latency = meters.LATENCY.labels(self.consumer.name)

    async def settle(self, results: Results, handler: Handler | None = None) -> None:
        settled = [*results.done, *results.duplicate, *results.repeated, *results.ignored]
        self._count("done", len(results.done))
        self._count("duplicate", len(results.duplicate) + len(results.repeated))
        self._count("ignored", len(results.ignored))
        emitted = filter(None, [each.envelope.occurred_at for each in results.done])
        if oldest := min(emitted, default=None):
            self._latency.observe(max((datetime.now(UTC) - oldest).total_seconds(), 0))
        self.holding.finished(results)
        if held := [each for each in results.held if each.delivery.lane.is_open]:
            settled += await self.holding.hold(held)
        # The broker has taken back whatever came by a lane that has closed since.
        if failed := [each for each in results.failed if each.delivery.lane.is_open]:
            void = await self._void_among(failed)
            self._count("duplicate", len(void))
            settled += void
            if going_on := [each for each in failed if each.delivery not in void]:
                settled += await self._pass_on(going_on, handler)
        # All at once, since an unbroken run of tags takes one frame.
        acknowledge(settled, at_once=bool(failed))
        # Only now, so that a crash in the lines above counts like any other.
        self.marks.settled(results)
        await self.catch_up()

    async def catch_up(self) -> None:
        """Records failures and clears crash marks. In an outage they wait for its end."""
        if self.heartbeat.connected:
            with suppress(ServerAway):
                if self._unrecorded:
                    await self._record()
                await self.marks.clear()
                return
        self._is_behind.set()

    async def keep_caught_up(self) -> None:
        while await self._is_behind.wait():
            self._is_behind.clear()
            await asyncio.sleep(1)
            await self.catch_up()

    async def _record(self) -> None:
        async with self.pools.connection() as db:
            rows = list(self._unrecorded)
            self._unrecorded.clear()
            try:
                await attempts.record(db, self.consumer.name, rows)
            except BaseException:
                self._unrecorded.extendleft(reversed(rows))
                raise

    async def _void_among(self, failed: list[Failed]) -> set[Delivery]:
        """In an outage they go on, and are asked about when they are back."""
        if self.heartbeat.connected:
            with suppress(ServerAway):
                deliveries = [each.delivery for each in failed]
                return await void_among(self.pools, self.consumer.name, deliveries)
        return set()

    async def _pass_on(self, failed: list[Failed], handler: Handler | None) -> list[Delivery]:
        """Sends each to a retry queue, the outbox or the dead letters. Returns those now safe."""
        name, now, longest_ms = self.consumer.name, self.heartbeat.clock(), self._tiers_ms[-1]
        rules = handler.retry if handler else {}
        policy = Policy(rules, self.pools.settings.default_retry, self._tiers_ms)
        outgoing: dict[Delivery, Message] = {}
        deferred: dict[Delivery, dict[str, Any]] = {}
        for failure in failed:
            delivery, others = failure.delivery, self._others(failure, handler)
            outcome = decide(failure.diagnosis, delivery.state, policy, others, random.random())
            if await self._awaits_version(delivery, outcome):
                outcome = Park(policy.parking(0, random.random()))
            hide = hiding([delivery])
            error = summary(failure.error, hide).removeprefix("NotNow: ")
            state = _next_state(failure, outcome, error, now)
            headers = delivery.headers_with(state)
            if isinstance(outcome, Dead):
                death = Death.of(name, outcome.reason, failure.error, hide)
                headers[DEATH_HEADER] = as_header(death)
                exchange = self._layout.dead
            else:
                if outcome.delay_ms > longest_ms:
                    deferred[delivery] = _outbox_row(name, delivery, headers, outcome.delay_ms)
                headers[TIER_HEADER] = spell(min(outcome.delay_ms, longest_ms))
                exchange = self._layout.retry(name)
            self._report(failure, outcome, error, hide, now, state)
            outgoing[delivery] = Message(exchange, delivery.lane.queue, delivery.body, headers)
        await self.catch_up()
        # The outbox is for waits longer than any queue's. Without it, the longest queue has to do.
        with suppress(ServerAway, psycopg.DataError, psycopg.IntegrityError):
            if deferred:
                async with self.pools.connection() as db, db.transaction():
                    await db.execute("SET LOCAL enable_seqscan = off")  # The plan outlives a burst.
                    await db.cursor().executemany(_DEFER, deferred.values())
                acknowledge(list(deferred), at_once=True)  # An alarm may hold the others up.
                outgoing = {each: sent for each, sent in outgoing.items() if each not in deferred}
        return await self._confirmed(outgoing)

    async def _awaits_version(self, delivery: Delivery, outcome: Outcome) -> bool:
        """Whether a worker with other code, as in a rolling upgrade, has yet to try the event."""
        # A handler that allows no retry must not run a second time.
        has_spent_retries = outcome == Dead("exhausted") and delivery.state.attempt > 1
        if not (has_spent_retries or outcome == Dead("invalid_data")):
            return False
        failed_in = tuple({*delivery.state.failed_in, self.heartbeat.version})
        if len(failed_in) > MAX_VERSIONS or await self.heartbeat.live_versions() <= {*failed_in}:
            return False
        delivery.state = replace(delivery.state, failed_in=failed_in)
        return True

    def _others(self, failure: Failed, handler: Handler | None) -> Others:
        if not self.heartbeat.connected:  # Then nothing is known of the other workers' events.
            return "outage"
        if handler is None:
            return "fine"
        breaker, delivery = self.heartbeat.breakers[handler], failure.delivery
        return breaker.others(delivery.event_id, delivery.state, failure.began or 0)

    async def _confirmed(self, outgoing: dict[Delivery, Message]) -> list[Delivery]:
        """If one is not confirmed, the session ends, which returns it to its queue."""
        while True:
            try:
                taken = await self.publisher.publish(list(outgoing.values()))
            except ServerAway as error:
                if not isinstance(error, Blocked) or self.stop.is_set():
                    next(iter(outgoing)).lane.give_up(error)
                    return []
                # Given back, the events would run again and again, and no attempt would count.
                log.warning("Waiting for a server", error=str(error))
                await wait_any(self.stop, timeout=1)
                continue
            if not all(taken):
                refused = ServerAway("A retry or dead-letter queue is missing or full.")
                next(iter(outgoing)).lane.give_up(refused)
            return [delivery for delivery, safe in zip(outgoing, taken, strict=True) if safe]

    def _count(self, outcome: str, deliveries: int) -> None:
        if deliveries:
            self.heartbeat.counts[outcome] += deliveries
            meters.DELIVERIES.labels(self.consumer.name, outcome).inc(deliveries)

    def _report(
        self,
        failure: Failed,
        outcome: Outcome,
        error: str,
        hide: Hide,
        now: float,
        next_: RetryState,
    ) -> None:
        delivery, (label, write, message) = failure.delivery, _REPORTS[type(outcome)]
        event_id, attempt = delivery.event_id, delivery.state.attempt
        self._count(label, 1)
        raised = None if type(failure.error) is NotNow else failure.error
        write(message, event_id=event_id, attempt=attempt, error=error, raised=raised, hide=hide)
        if event_id:
            event = event_id, delivery.lane.vip, replay_of(delivery.headers)
            row = attempts.Attempt(*event, attempt, label, error, now, next_.due, as_header(next_))
            self._unrecorded.append(row)


def _outbox_row(name: str, delivery: Delivery, headers: dict[str, Any], ms: int) -> dict[str, Any]:
    return {
        "id": delivery.event_id,
        "type": delivery.envelope.event_type,
        "data": bytes(delivery.envelope.data),
        "at": delivery.envelope.occurred_at,
        "key": delivery.envelope.key,
        "seq": delivery.envelope.seq,
        "name": name,
        "vip": delivery.lane.vip,
        "headers": Jsonb({key: value for key, value in headers.items() if isinstance(value, str)}),
        "ms": ms,
    }


def _next_state(failure: Failed, outcome: Outcome, error: str, now: float) -> RetryState:
    state, diagnosis = failure.delivery.state, failure.diagnosis
    has_run = failure.began is not None and diagnosis.kind is not Kind.NOT_NOW
    if has_run:
        still_slow = state.runs_singly and diagnosis.kind is Kind.UNCLEAR
        slow = still_slow or TimeLimitExceeded in diagnosis.classes
        blocked = slow and state.blocked
        state = replace(state, runs_singly=slow, blocked=blocked, batch_began=None, failed_at=now)
    if isinstance(outcome, Park):
        waited_ms = outcome.delay_ms if outcome.counts_as_unavailable else 0
        return replace(
            state,
            parks=state.parks + 1,
            unavailable_ms=state.unavailable_ms + waited_ms,
            suspect=failure.delivery.suspect and not has_run,
            due=now + outcome.delay_ms / 1000,
        )
    return replace(
        state,
        attempt=state.attempt + isinstance(outcome, Again),
        parks=0,
        suspect=False,
        due=now + outcome.delay_ms / 1000 if isinstance(outcome, Again) else None,
        history=state.history_with(error),
    )
