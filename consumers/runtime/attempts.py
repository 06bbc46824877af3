"""Calls a handler: within its time limit, timed, traced, and with its event on each log line."""

import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from structlog.contextvars import bind_contextvars, reset_contextvars

from consumers.runtime.context import Context
from consumers.runtime.delivery import Delivery
from fanline import tracing
from fanline.handler import Handler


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
        from consumers.runtime.spans import traced

        return await traced(tracing.tracer, context.consumer.name, handler, deliveries, call)
    finally:
        reset_contextvars(**bound)
        context.meters.handler_seconds[handler].observe(time.perf_counter() - began)
