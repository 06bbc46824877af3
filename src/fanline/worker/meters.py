"""A worker's metrics. Their labels come from its code, and never from an event."""

from prometheus_client import Counter, Histogram

from fanline import Consumer
from fanline.metrics import EVENTS, SECONDS

DELIVERIES = Counter("fanline_deliveries", "By what became of them.", ["consumer", "outcome"])
BATCH_SIZE = Histogram(
    "fanline_batch_size", "Deliveries taken at once.", ["consumer", "handler"], buckets=EVENTS
)
HANDLER_SECONDS = Histogram(
    "fanline_handler_seconds", "One call of a handler.", ["consumer", "handler"], buckets=SECONDS
)
LATENCY = Histogram(
    "fanline_commit_to_done_seconds",
    "From emit to done, for the oldest event of each batch.",
    ["consumer"],
    buckets=SECONDS,
)
LEASE_SECONDS = Histogram(
    "fanline_lease_seconds",
    "The longest held of the leases that are released together.",
    ["consumer"],
    buckets=SECONDS,
)


def handler_time(consumer: str) -> tuple[int, float]:
    """This process's calls of the consumer's handlers so far, and their seconds."""
    [metric] = HANDLER_SECONDS.collect()
    own = [each for each in metric.samples if each.labels["consumer"] == consumer]
    calls, seconds = (sum(s.value for s in own if s.name.endswith(e)) for e in ("_count", "_sum"))
    return int(calls), seconds


def create_series(consumer: Consumer) -> None:
    """Every series exists from the start, so that `rate` sees its first rise."""
    for outcome in ("done", "duplicate", "ignored", "retried", "parked", "dead"):
        DELIVERIES.labels(consumer.name, outcome)
    for handler in consumer.handlers.values():
        BATCH_SIZE.labels(consumer.name, handler.name)
        HANDLER_SECONDS.labels(consumer.name, handler.name)
    LATENCY.labels(consumer.name)
    LEASE_SECONDS.labels(consumer.name)
