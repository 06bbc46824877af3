"""Figures of the whole installation, read from the servers at each scrape."""

import asyncio
from collections.abc import Iterator, Mapping
from contextlib import suppress

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily

from fanline.errors import FanlineError
from fanline.maintenance.monitoring import Status, read_status
from fanline.observability.figures import JobFigures, NewLetters, job_figures, new_letters
from fanline.postgres import database
from fanline.settings import Settings
from fanline.topology.layout import Layout

# Within the 10 s that Prometheus waits, and beyond the 5 s in which a connection fails.
_DEADLINE_SECONDS = 8
_BREAKER_STATES = {"closed": 0, "half-open": 1, "open": 2}


async def installation_metrics(settings: Settings) -> list[Metric]:
    """A server that is away takes only its own figures with it."""
    metrics: list[Metric] = []
    up = {"postgres": False}
    with suppress(FanlineError, TimeoutError):
        async with asyncio.timeout(_DEADLINE_SECONDS), database.connection(settings) as db:
            jobs, fresh = await job_figures(db), await new_letters(db)
            metrics += _of_jobs(jobs)
            up = {"postgres": True, "rabbitmq": False}
            status = await read_status(settings, db)
            up["rabbitmq"] = not status.broker_error
            metrics += [*_of_flow(status, settings), *_of_consumers(status, fresh)]
    return [_gauge("server_up", "Whether it answers.", "server", up), *metrics]


def awaiting_archiver(status: Status, settings: Settings) -> int | None:
    dead = Layout(settings.prefix).dead
    return next((queue.ready for queue in status.queues if queue.name == dead), None)


def _of_flow(status: Status, settings: Settings) -> Iterator[Metric]:
    outbox = status.outbox
    rows = {"due": outbox.due, "deferred": outbox.deferred}
    yield _gauge("outbox_rows", "Rows in the outbox.", "state", rows)
    yield _single("outbox_age_seconds", "Of the oldest due row.", outbox.age_seconds or 0)
    depths = {queue.name: queue.ready for queue in status.queues if not queue.missing}
    yield _gauge("queue_depth", "Messages that are ready.", "queue", depths)
    if (waiting := awaiting_archiver(status, settings)) is not None:
        yield _single("dead_letters_unarchived", "Dead letters still in the broker.", waiting)
    yield _single("shedding_level", "From 0, nothing held back, to 3.", status.shedding_level)


def _of_consumers(status: Status, fresh: list[NewLetters]) -> Iterator[Metric]:
    for name, text, values in (
        ("backlog", "Events in the two lanes, and held.", [c.backlog for c in status.consumers]),
        ("held_events", "The backlog's part in PostgreSQL.", [c.held for c in status.consumers]),
        (
            "backlog_age_seconds",
            "Of the oldest event in the backlog.",
            [0 if c.backlog == 0 else c.backlog_age_seconds for c in status.consumers],
        ),
        (
            "retrying",
            "Events in the retry queues.",
            [c.queues.retrying if c.queues else None for c in status.consumers],
        ),
        ("workers", "Workers that report.", [len(c.workers) for c in status.consumers]),
        ("in_flight", "Deliveries that workers hold.", [c.in_flight for c in status.consumers]),
        ("consumer_held", "1 if paused or shed.", [c.state != "active" for c in status.consumers]),
        (
            "breaker_state",
            "0 is closed, 1 half-open and 2 open.",
            [_BREAKER_STATES[c.breaker] for c in status.consumers],
        ),
    ):
        names = (consumer.name for consumer in status.consumers)
        yield _gauge(name, text, "consumer", dict(zip(names, values, strict=True)))
    letters = {consumer.name: consumer.dead_letters for consumer in status.consumers}
    letters[""] = status.dead_letters - sum(letters.values())
    yield _gauge("dead_letters_open", "Neither replayed nor discarded.", "consumer", letters)
    new = dict.fromkeys(letters, 0) | {each.consumer: each.letters for each in fresh}
    yield _gauge("dead_letters_new", "Open for under 15 minutes.", "consumer", new)


def _of_jobs(jobs: list[JobFigures]) -> Iterator[Metric]:
    for name, text, values in (
        ("failed_runs", "Runs that wait for a person.", {j.name: j.failed for j in jobs}),
        ("duration_seconds", "Of the last success.", {j.name: j.took_seconds for j in jobs}),
        ("success_timestamp_seconds", "The last one.", {j.name: j.succeeded_at for j in jobs}),
        (
            "unfinished_seconds",
            "The age of the oldest run that is under way.",
            {j.name: j.unfinished_seconds or 0 for j in jobs},
        ),
    ):
        yield _gauge(f"job_{name}", text, "job_name", values)  # Prometheus keeps `job` for itself.


def _single(name: str, text: str, value: float) -> Metric:
    return GaugeMetricFamily(f"fanline_{name}", text, value)


def _gauge(name: str, text: str, label: str, values: Mapping[str, float | None]) -> Metric:
    gauge = GaugeMetricFamily(f"fanline_{name}", text, labels=[label])
    for key, value in values.items():
        if value is not None:
            gauge.add_metric([key], value)
    return gauge
