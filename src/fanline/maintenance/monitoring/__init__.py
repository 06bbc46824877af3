"""Reads the pipeline: its status now, the verdict on that, its history, and shedding."""

from fanline.maintenance.monitoring.consumers import ConsumerState as ConsumerState
from fanline.maintenance.monitoring.consumers import UnknownConsumer as UnknownConsumer
from fanline.maintenance.monitoring.consumers import find_consumer as find_consumer
from fanline.maintenance.monitoring.consumers import list_consumers as list_consumers
from fanline.maintenance.monitoring.monitor import run_monitor as run_monitor
from fanline.maintenance.monitoring.status import Status as Status
from fanline.maintenance.monitoring.status import read_status as read_status
from fanline.store.samples import Sample as Sample
from fanline.store.samples import history as history
