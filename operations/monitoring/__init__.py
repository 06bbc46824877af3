"""Looks at the pipeline: its status now, samples of the last hour, and shedding."""

from operations.monitoring.consumers import (
    ConsumerState,
    UnknownConsumer,
    find_consumer,
    list_consumers,
)
from operations.monitoring.monitor import run_monitor
from operations.monitoring.samples import Sample, history
from operations.monitoring.status import Status, read_status, watch_status

__all__ = [
    "ConsumerState",
    "Sample",
    "Status",
    "UnknownConsumer",
    "find_consumer",
    "history",
    "list_consumers",
    "read_status",
    "run_monitor",
    "watch_status",
]
