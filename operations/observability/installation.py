"""Figures of the whole installation, read from the servers at each scrape."""

from collections.abc import Iterator

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily

from fanline import database
from fanline.errors import FanlineError
from fanline.settings import Settings
from operations.monitoring import Status, read_status

_DEADLINE_SECONDS = 8


async def installation_metrics(settings: Settings) -> list[Metric]:
    up = GaugeMetricFamily("fanline_server_up", "Whether it answers.", labels=["server"])
    try:
        async with (
            database.deadline(settings, _DEADLINE_SECONDS),
            database.connection(settings) as db,
        ):
            status = await read_status(settings, db)
    except FanlineError:
        up.add_metric(["postgres"], 0)
        return [up]
    up.add_metric(["postgres"], 1)
    up.add_metric(["rabbitmq"], not status.broker_error)
    return [up, *_of_status(status)]


def _of_status(status: Status) -> Iterator[Metric]:
    yield GaugeMetricFamily(
        "fanline_outbox_age_seconds", "Of the oldest due row.", status.outbox.age_seconds or 0
    )
