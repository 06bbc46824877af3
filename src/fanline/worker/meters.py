"""A worker's metrics. Their labels come from its code, and never from an event."""

from collections.abc import Sequence
from datetime import UTC, datetime

from prometheus_client import Counter, Histogram

from fanline import Consumer
from fanline.handler import Handler
from fanline.metrics import EVENTS, SECONDS
from fanline.worker.delivery import Delivery

OUTCOMES = ("done", "duplicate", "ignored", "retried", "parked", "dead")

_DELIVERIES = Counter("fanline_deliveries", "By what became of them.", ["consumer", "outcome"])
_BATCH = Histogram(
    "fanline_batch_size", "Deliveries taken at once.", ["consumer", "handler"], buckets=EVENTS
)
_HANDLER = Histogram(
    "fanline_handler_seconds", "One call of a handler.", ["consumer", "handler"], buckets=SECONDS
)
_LATENCY = Histogram(
    "fanline_commit_to_done_seconds",
    "From emit to done, for the oldest event of each batch.",
    ["consumer"],
    buckets=SECONDS,
)
_LEASE = Histogram(
    "fanline_lease_seconds",
    "The longest held of the leases that are released together.",
    ["consumer"],
    buckets=SECONDS,
)


class Meters:
    """Every series exists from the start, so that `rate` sees its first rise."""

    def __init__(self, consumer: Consumer) -> None:
        name, handlers = consumer.name, consumer.handlers.values()
        self.deliveries = {outcome: _DELIVERIES.labels(name, outcome) for outcome in OUTCOMES}
        self.batch_size = {handler: _BATCH.labels(name, handler.name) for handler in handlers}
        self.handler_seconds: dict[Handler, Histogram] = {
            handler: _HANDLER.labels(name, handler.name) for handler in handlers
        }
        self.lease_seconds = _LEASE.labels(name)
        self._latency = _LATENCY.labels(name)

    def time_done(self, done: Sequence[Delivery]) -> None:
        if oldest := min(filter(None, [each.envelope.occurred_at for each in done]), default=None):
            self._latency.observe(max((datetime.now(UTC) - oldest).total_seconds(), 0))
