"""A span for each attempt, in its event's trace. Imported only while spans are exported."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from opentelemetry.trace import Link, Span, SpanKind, StatusCode, Tracer, format_trace_id, use_span
from structlog.contextvars import bound_contextvars

from fanline import Event, tracing
from fanline.handler import Handler
from fanline.retry_state import summary
from fanline.worker.delivery import Delivery, hiding
from fanline.worker.transactions.base import Transaction

_MAX_LINKS = 128

Call = Callable[[Callable[..., Awaitable[object]]], Awaitable[BaseException | None]]


async def traced(
    tracer: Tracer, consumer: str, handler: Handler, deliveries: Sequence[Delivery], call: Call
) -> BaseException | None:
    """What the handler does belongs to its event's span, or with several to one for the batch."""
    spans = [_start(tracer, consumer, each) for each in deliveries]
    current, sampled = spans[0], [span for span in spans if span.is_recording()]
    if len(spans) > 1 and sampled:
        links = [Link(span.get_span_context()) for span in sampled[:_MAX_LINKS]]
        current = tracer.start_span(f"batch {handler.name}", tracing.parent_in(None), links=links)
        current.set_attribute("messaging.batch.message_count", len(spans))
        for span in sampled:
            span.add_link(current.get_span_context())
        spans.append(current)
    trace_id = format_trace_id(current.get_span_context().trace_id)
    with use_span(current), bound_contextvars(trace_id=trace_id):
        error = await call(partial(_passing_on, handler) if handler.transactional else handler.run)
    why = None if error is None else summary(error, hiding(deliveries))
    for span in spans:
        if error is not None:
            span.set_status(StatusCode.ERROR, why)
            span.set_attribute("error.type", type(error).__name__)
        span.end()
    return error


def _start(tracer: Tracer, consumer: str, delivery: Delivery) -> Span:
    event_type = delivery.envelope.event_type
    attributes: dict[str, str | int] = {
        **tracing.describe("process", delivery.lane.queue, delivery.event_id, event_type),
        "messaging.consumer.group.name": consumer,
        "fanline.attempt": delivery.state.attempt,
    }
    parent = tracing.parent_in(delivery.headers)
    return tracer.start_span(f"process {event_type}", parent, SpanKind.CONSUMER, attributes)


async def _passing_on(handler: Handler, events: list[Event], transaction: Transaction) -> None:
    """For follow-up events that the handler inserts with SQL."""
    await transaction.execute(tracing.PASS_ON, {"trace": tracing.current_trace() or ""})
    await handler.run(events, transaction)
