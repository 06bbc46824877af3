"""Looks at the pipeline: its status now, samples of the last hour, and shedding."""

from fanline.maintenance.monitoring.consumers import (
    ConsumerState,
    UnknownConsumer,
    find_consumer,
    list_consumers,
)
from fanline.maintenance.monitoring.monitor import run_monitor
from fanline.maintenance.monitoring.samples import Sample, history
from fanline.maintenance.monitoring.status import Status, read_status, watch_status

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
