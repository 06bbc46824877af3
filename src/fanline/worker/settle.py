"""Carries out each outcome, always in this order: record, publish, confirm, acknowledge.

A crash anywhere in here causes a duplicate, never a loss.
"""

import random
from collections.abc import Callable, Iterable
from typing import Any, Literal, assert_never

import psycopg
import structlog
from msgspec.structs import replace
from psycopg.types.json import Jsonb

from fanline.amqp.publisher import Blocked, Message
from fanline.diagnosis import Kind
from fanline.durations import spell
from fanline.errors import FanlineError, ServerAway, TimeLimitExceeded
from fanline.handler import Handler
from fanline.lifecycle import wait_any
from fanline.outcome import Again, Dead, Others, Outcome, Park, Policy, decide
from fanline.retry_state import (
    DEATH_HEADER,
    JOURNEY_HEADER,
    Death,
    Journey,
    as_header,
    replay_of,
    summary,
)
from fanline.topology.layout import TIER_HEADER
from fanline.worker.attempt_log import Attempt
from fanline.worker.context import Context
from fanline.worker.delivery import Delivery, Failed, Results

log = structlog.get_logger()

_REPORTS: dict[type[Outcome], tuple[Literal["retried", "parked", "dead"], str, str]] = {
    Again: ("retried", "warning", "An event failed and will be retried"),
    Park: ("parked", "warning", "An event is parked"),
    Dead: ("dead", "error", "An event is dead"),
}
# From here on its outbox row accounts for it.
_DEFER = """
    WITH forgotten AS (
        DELETE FROM fanline.expected WHERE consumer = %(consumer)s AND event_id = %(id)s
    )
    INSERT INTO fanline.outbox
        (event_id, event_type, payload, occurred_at, target, vip, headers, available_at)
    VALUES (%(id)s, %(type)s, convert_from(%(data)b, 'UTF8')::json, coalesce(%(at)s, now()),
            %(consumer)s, %(vip)s, %(headers)s, now() + %(ms)s * interval '1 millisecond')
"""


class Settler:
    def __init__(self, context: Context, give_up: Callable[[FanlineError], None]) -> None:
        """`give_up` ends the session, which returns all that is unacknowledged to its queue."""
        self._context = context
        self._give_up = give_up

    async def settle(self, results: Results, handler: Handler | None = None) -> None:
        context = self._context
        settled = [*results.done, *results.duplicate, *results.repeated, *results.ignored]
        self._count("done", len(results.done))
        self._count("duplicate", len(results.duplicate) + len(results.repeated))
        self._count("ignored", len(results.ignored))
        context.meters.time_done(results.done)
        # The broker has taken back whatever came by a lane that has closed since.
        if failed := [each for each in results.failed if each.delivery.lane.is_open]:
            settled += await self._pass_on(failed, handler)
        # All at once, since an unbroken run of tags takes one frame.
        acknowledge(settled, at_once=bool(failed))
        # Only now, so that a crash in the lines above counts like any other.
        context.marks.settled(results)
        await context.catch_up()

    async def _pass_on(self, failed: list[Failed], handler: Handler | None) -> list[Delivery]:
        """Returns those that are safe elsewhere."""
        context, now = self._context, self._context.heartbeat.clock()
        rules = handler.retry if handler else {}
        policy = Policy(rules, context.settings.default_retry, context.tiers_ms)
        longest_ms = context.tiers_ms[-1]
        outgoing: dict[Delivery, Message] = {}
        deferred: dict[Delivery, dict[str, Any]] = {}
        for failure in failed:
            delivery, others = failure.delivery, self._others(failure, handler)
            outcome = decide(failure.diagnosis, delivery.journey, policy, others, random.random())
            journey = _after(failure, outcome, now)
            headers = delivery.headers_with(journey)
            match outcome:
                case Dead(reason):
                    death = Death.of(context.consumer.name, reason, failure.error)
                    headers[DEATH_HEADER] = as_header(death)
                    exchange = context.layout.dead
                case Again(delay_ms) | Park(delay_ms):
                    if delay_ms > longest_ms:
                        deferred[delivery] = self._outbox_row(delivery, headers, delay_ms)
                    headers[TIER_HEADER] = spell(min(delay_ms, longest_ms))
                    exchange = context.layout.retry(context.consumer.name)
                case _:
                    assert_never(outcome)
            self._report(failure, outcome, now, journey.due, headers[JOURNEY_HEADER])
            outgoing[delivery] = Message(exchange, delivery.lane.queue, delivery.body, headers)
        await context.catch_up()
        # If the outbox cannot take them, the longest queue has to do.
        if deferred and await self._defer(deferred.values()):
            acknowledge(list(deferred), at_once=True)  # An alarm may hold the others up.
            outgoing = {each: message for each, message in outgoing.items() if each not in deferred}
        return await self._confirmed(outgoing)

    def _others(self, failure: Failed, handler: Handler | None) -> Others:
        heartbeat, delivery = self._context.heartbeat, failure.delivery
        if not heartbeat.connected:  # Then nothing is known of the other workers' events.
            return "outage"
        if handler is None:
            return "fine"
        breaker = heartbeat.breakers[handler]
        return breaker.others(delivery.event_id, delivery.journey, failure.began or 0)

    async def _confirmed(self, outgoing: dict[Delivery, Message]) -> list[Delivery]:
        while True:
            try:
                taken = await self._context.publisher.publish(list(outgoing.values()))
            except ServerAway as error:
                if not isinstance(error, Blocked) or self._context.stop.is_set():
                    self._give_up(error)
                    return []
                # Giving the events back would only run them again, and at no attempt's cost.
                log.warning("Waiting for a server", error=str(error))
                await wait_any(self._context.stop, timeout=1)
                continue
            if not all(taken):
                self._give_up(ServerAway("A retry or dead-letter queue is missing or full."))
            return [delivery for delivery, safe in zip(outgoing, taken, strict=True) if safe]

    def _outbox_row(self, delivery: Delivery, headers: dict[str, Any], ms: int) -> dict[str, Any]:
        envelope = delivery.envelope
        text_headers = {name: value for name, value in headers.items() if isinstance(value, str)}
        return {
            "id": envelope.event_id,
            "type": envelope.event_type,
            "data": bytes(envelope.data),
            "at": envelope.occurred_at,
            "consumer": self._context.consumer.name,
            "vip": delivery.lane.vip,
            "headers": Jsonb(text_headers),
            "ms": ms,
        }

    async def _defer(self, rows: Iterable[dict[str, Any]]) -> bool:
        """The outbox is for waits that are longer than any queue's."""
        try:
            async with self._context.connection() as db, db.transaction():
                await db.execute("SET LOCAL enable_seqscan = off")  # The plan outlives a burst.
                await db.cursor().executemany(_DEFER, rows)
        except (ServerAway, psycopg.DataError, psycopg.IntegrityError):
            return False
        return True

    def _count(self, outcome: str, deliveries: int) -> None:
        if deliveries:
            self._context.heartbeat.counts[outcome] += deliveries
            self._context.meters.deliveries[outcome].inc(deliveries)

    def _report(
        self, failure: Failed, outcome: Outcome, now: float, due: float | None, journey: str
    ) -> None:
        context, delivery, error = self._context, failure.delivery, summary(failure.error)
        error = error.removeprefix("NotNow: ")
        event_id, attempt = delivery.event_id, delivery.journey.attempt
        label, level, message = _REPORTS[type(outcome)]
        self._count(label, 1)
        getattr(log, level)(
            message, consumer=context.consumer.name, event_id=event_id, attempt=attempt, error=error
        )
        if event_id:
            vip, replay = delivery.lane.vip, replay_of(delivery.headers)
            row = Attempt(event_id, vip, replay, attempt, label, error, now, due, journey)
            context.attempts.add(row)


def acknowledge(deliveries: list[Delivery], *, at_once: bool = False) -> None:
    """`at_once` is for events that are not done, whose second copy no inbox row would stop."""
    for lane in {delivery.lane for delivery in deliveries}:
        lane.ack(
            [delivery.tag for delivery in deliveries if delivery.lane is lane], at_once=at_once
        )


def _after(failure: Failed, outcome: Outcome, now: float) -> Journey:
    journey, diagnosis = failure.delivery.journey, failure.diagnosis
    has_run = failure.began is not None and diagnosis.kind is not Kind.NOT_NOW
    if has_run:
        still_slow = journey.runs_singly and diagnosis.kind is Kind.UNCLEAR
        slow = still_slow or TimeLimitExceeded in diagnosis.classes
        journey = replace(
            journey,
            runs_singly=slow,
            blocked=slow and journey.blocked,
            batch_began=None,
            failed_at=now,
        )
    if isinstance(outcome, Park):
        waited_ms = outcome.delay_ms if outcome.counts_as_unavailable else 0
        return replace(
            journey,
            parks=journey.parks + 1,
            unavailable_ms=journey.unavailable_ms + waited_ms,
            suspect=failure.delivery.suspect and not has_run,
            due=now + outcome.delay_ms / 1000,
        )
    return replace(
        journey,
        attempt=journey.attempt + isinstance(outcome, Again),
        parks=0,
        suspect=False,
        due=now + outcome.delay_ms / 1000 if isinstance(outcome, Again) else None,
        history=journey.history_with(failure.error),
    )
