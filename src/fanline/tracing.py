"""Carries a W3C trace context through the outbox. OpenTelemetry is imported only if in use."""

import json
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opentelemetry.context import Context
    from opentelemetry.trace import Span, Tracer

PASS_ON = "SELECT set_config('fanline.trace', %(trace)s, true)"
"""Gives `current_trace()` to each outbox row of the transaction that names no headers itself."""

_NAMES = ("traceparent", "tracestate")
_MAX_HEADER_LENGTH = 512

tracer: "Tracer | None" = None
"""Set in those of fanline's own processes that export spans."""


def current_headers() -> dict[str, str]:
    """Those of the caller's current span. There are none outside a trace."""
    if (trace := sys.modules.get("opentelemetry.trace")) is None:
        return {}
    span = trace.get_current_span()
    return headers_of(span) if span.get_span_context().is_valid else {}


def current_trace() -> str | None:
    """The same as JSON, for `PASS_ON`."""
    return json.dumps(headers) if (headers := current_headers()) else None


def headers_of(span: "Span") -> dict[str, str]:
    from opentelemetry.trace import set_span_in_context
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    headers: dict[str, str] = {}
    TraceContextTextMapPropagator().inject(headers, set_span_in_context(span))
    return _usable(headers)


def parent_in(headers: Mapping[Any, Any] | None) -> "Context":
    """A missing or broken header gives an empty context, and so a new trace."""
    from opentelemetry.context import Context
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    return TraceContextTextMapPropagator().extract(_usable(headers or {}), Context())


def describe(
    operation: str, destination: str, event_id: str, event_type: str
) -> dict[str, str | int]:
    """The attributes that all of an event's spans have."""
    return {
        "messaging.system": "rabbitmq",
        "messaging.operation.type": operation,
        "messaging.operation.name": operation,
        "messaging.destination.name": destination,
        "messaging.message.id": event_id,
        "fanline.event_type": event_type,
    }


def _usable(headers: Mapping[Any, Any]) -> dict[str, str]:
    return {
        name: value
        for name in _NAMES
        if isinstance(value := headers.get(name), str) and len(value) <= _MAX_HEADER_LENGTH
    }
