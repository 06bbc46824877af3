"""The relay's metrics, and a span for each event's time in the outbox."""

from typing import TYPE_CHECKING, Any

from prometheus_client import Counter, Histogram

from fanline import metrics, tracing
from fanline.amqp.publisher import Message
from fanline.retry_state import REPLAY_HEADER

if TYPE_CHECKING:
    from opentelemetry.trace import Span

    from fanline.outbox_relay.batch import Row

_PUBLISHED = Counter("fanline_relay_published", "Events that the broker confirmed.")
_BATCH = Histogram("fanline_relay_batch_size", "Rows in a pass.", buckets=metrics.EVENTS)
_SECONDS = Histogram(
    "fanline_relay_pass_seconds", "From claiming rows to the commit.", buckets=metrics.SECONDS
)


def count_pass(claimed: int, published: int, seconds: float) -> None:
    if claimed:
        _PUBLISHED.inc(published)
        _BATCH.observe(claimed)
        _SECONDS.observe(seconds)


def start_spans(rows: list["Row"], messages: list[Message]) -> list["Span"]:
    """Replaces each message with one that names its span. A row outside a trace begins one."""
    if tracing.tracer is None:
        return []
    from opentelemetry.trace import SpanKind

    spans = []
    for index, (row, message) in enumerate(zip(rows, messages, strict=True)):
        headers: dict[str, Any] = dict(message.headers or {})
        span = tracing.tracer.start_span(
            f"{'replay' if REPLAY_HEADER in headers else 'send'} {row.event_type}",
            tracing.parent_in(headers),
            SpanKind.PRODUCER,
            tracing.describe("send", message.exchange, row.event_id, row.event_type),
            start_time=max(round(row.available_at.timestamp() * 1e9), 1),
        )
        messages[index] = message._replace(headers=headers | tracing.headers_of(span))
        spans.append(span)
    return spans


def end_spans(spans: list["Span"], confirmed: list[bool]) -> None:
    """The span of a row that stays in the outbox is dropped: its next one covers this time too."""
    for span, sent in zip(spans, confirmed, strict=False):
        if sent:
            span.end()
