"""Calls a handler: within its time limit, timed, traced, and with its event on each log line."""

import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from structlog.contextvars import bind_contextvars, reset_contextvars

from fanline import tracing
from fanline.diagnosis import Diagnosis, Kind
from fanline.handler import Handler
from fanline.retry_state import summary
from fanline.worker.breaker import Breaker
from fanline.worker.context import Context
from fanline.worker.delivery import Delivery, Failed


async def attempt(
    context: Context, handler: Handler, deliveries: Sequence[Delivery], *arguments: Any
) -> BaseException | None:
    """Returns what the handler raised, or None."""
    first, began = deliveries[0], time.perf_counter()
    size = {"batch": len(deliveries)} if len(deliveries) > 1 else {}
    bound = bind_contextvars(event_id=first.event_id, attempt=first.journey.attempt, **size)

    def call(run: Callable[..., Awaitable[object]]) -> Awaitable[BaseException | None]:
        return context.time_limit.call(handler.timeout, run, *arguments)

    try:
        if tracing.tracer is None:
            return await call(handler.run)
        from fanline.worker.spans import traced

        return await traced(tracing.tracer, context.consumer.name, handler, deliveries, call)
    finally:
        reset_contextvars(**bound)
        context.meters.handler_seconds[handler].observe(time.perf_counter() - began)


def blame(
    breaker: Breaker, delivery: Delivery, error: BaseException, diagnosis: Diagnosis, began: float
) -> Failed:
    """Tells the breaker of an event that failed in a call of its own."""
    journey = delivery.journey
    if diagnosis.suggests_outage:
        # Only a first failure is evidence, or a few bad events could keep the breaker open.
        first = {delivery.event_id: journey.batch_began or began} if journey.is_untried else {}
        breaker.met_outage(summary(error), first)
    elif diagnosis.kind in (Kind.ORDINARY, Kind.HOPELESS):
        breaker.met_fault()
    return Failed(delivery, error, diagnosis, began)
