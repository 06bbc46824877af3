"""`/metrics`: the processes' own metrics, and the installation's gauges, read at each scrape."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace

from fastapi import APIRouter, Request, Response
from fastapi.telemetry import TelemetryConfig
from prometheus_client import REGISTRY, Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily

from fanline.maintenance.monitoring.concerns import EVERY_KIND
from fanline.maintenance.monitoring.reading import Figures, Job
from fanline.maintenance.monitoring.services import SourceStatus, SubscriberStatus
from fanline.maintenance.monitoring.status import ConsumerStatus
from fanline.maintenance.monitoring.verdict import source_name, unknown_kinds
from fanline.maintenance.monitoring.watching import Verdict, Watcher
from fanline.observability.process import MetricsSettings, reported
from fanline.settings import Settings

_UNTRACED = ("/healthz", "/readyz", "/metrics", "/console")
TELEMETRY: TelemetryConfig = {
    "operation_spans": False,
    "auto_configure": False,
    "exclude": lambda scope: scope["path"].startswith(_UNTRACED),
}
"""FastAPI makes a request's span by itself, once there is an exporter."""
_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_DEADLINE_SECONDS = 9  # Prometheus waits for 10.
_BREAKER_STATES = {"closed": 0, "half-open": 1, "open": 2}
_SUBSCRIBER_UP = {"connected": 1, "silent": 0}

_OF_CONSUMERS: list[tuple[str, str, Callable[[ConsumerStatus], float | None]]] = [
    ("backlog", "Events in the two lanes, and held.", lambda c: c.backlog),
    ("backlog_age_seconds", "Of its oldest event.", lambda c: c.backlog and c.backlog_age_seconds),
    ("held_events", "The backlog's part in PostgreSQL.", lambda c: c.held),
    ("blocked_events", "Held for their key or a limit.", lambda c: c.blocked),
    ("held_keys", "Keys that an unfinished event holds.", lambda c: c.keys_held),
    ("key_held_seconds", "Of the key that is held longest.", lambda c: c.key_held_seconds),
    ("retrying", "Events in the retry queues.", lambda c: c.queues.retrying if c.queues else None),
    ("workers", "Workers that report.", lambda c: len(c.workers)),
    ("in_flight", "Deliveries that workers hold.", lambda c: c.in_flight),
    ("consumer_held", "1 if paused or shed.", lambda c: c.state != "active"),
    ("breaker_state", "0 is closed, 1 half-open and 2 open.", lambda c: _BREAKER_STATES[c.breaker]),
]
_OF_JOBS: list[tuple[str, str, Callable[[Job], float | None]]] = [
    ("job_failed_runs", "Runs that wait for a person.", lambda j: j.failed),
    ("job_duration_seconds", "Of the last success.", lambda j: j.took_seconds),
    ("job_success_timestamp_seconds", "The last one.", lambda j: j.succeeded_at),
    ("job_unfinished_seconds", "Of the oldest run under way.", lambda j: j.unfinished_seconds or 0),
]
_OF_SOURCES: list[tuple[str, str, Callable[[SourceStatus], float | None]]] = [
    ("source_up", "Whether it answers.", lambda s: s.state == "connected"),
    ("source_events", "All that were received from it.", lambda s: s.events),
    ("source_waiting", "Events that it has yet to see confirmed.", lambda s: s.waiting),
]
_OF_SUBSCRIBERS: list[tuple[str, str, Callable[[SubscriberStatus], float | None]]] = [
    ("subscriber_up", "Whether it sends receipts.", lambda s: _SUBSCRIBER_UP.get(s.state)),
    ("subscriber_waiting", "Events that it has not confirmed.", lambda s: s.waiting),
    ("subscriber_behind_seconds", "Of the oldest of them.", lambda s: s.behind_seconds or 0),
]

router = APIRouter(include_in_schema=False)


@router.get("/metrics")
async def metrics_of_serve(request: Request) -> Response:
    """Under `up` it has the metrics of every process."""
    return await scrape(request.app.state.watcher, MetricsSettings.load().metrics_directory)


async def scrape(watcher: Watcher | None, children: Path | None) -> Response:
    """This process's metrics, or its `children`'s, and with a `watcher` the installation's."""
    metrics = list(reported(children) if children else REGISTRY.collect())
    if watcher:
        verdict = await watcher.verdict(_DEADLINE_SECONDS)
        metrics += [_concerns(verdict), _servers(verdict, watcher.settings)]
        if verdict.reading.figures:  # A server that is away takes its gauges along.
            metrics += _gauges(verdict.reading.figures)
    body = generate_latest(SimpleNamespace(collect=lambda: metrics))
    return Response(body, media_type=_CONTENT_TYPE)


def _concerns(verdict: Verdict) -> Metric:
    # Prometheus resolves an alert whose series is gone, as it does one that reads 0.
    found = verdict.concerns + verdict.unresolved
    labels, unknown = ["kind", "severity", "consumer", "subject"], unknown_kinds(verdict.reading)
    gauge = GaugeMetricFamily("fanline_concern", "1 for each that holds.", labels=labels)
    for each in found:
        gauge.add_metric([each.kind, each.severity, each.consumer or "", each.subject or ""], 1)
    for kind in sorted(EVERY_KIND.keys() - unknown - {each.kind for each in found}):
        gauge.add_metric([kind, EVERY_KIND[kind].severity, "", ""], 0)
    return gauge


def _servers(verdict: Verdict, settings: Settings) -> Metric:
    now = verdict.reading
    up = {"postgres": not now.database_error, "rabbitmq": not now.broker_error}
    if settings.has_redis:
        up["redis"] = not now.redis_error
    return _gauge("server_up", "Whether it answers.", "server", up)


def _gauges(now: Figures) -> Iterator[Metric]:
    status, outbox = now.status, now.status.outbox
    unarchived = status.queues[-2].ready if status.queues else None
    rows = {"due": outbox.due, "deferred": outbox.deferred}
    yield _gauge("outbox_rows", "Rows in the outbox.", "state", rows)
    for name, text, value in (
        ("outbox_age_seconds", "Of the oldest due row.", outbox.age_seconds or 0),
        ("dead_letters_unarchived", "Dead letters still in the broker.", unarchived),
        ("shedding_level", "From 0, nothing held back, to 3.", status.shedding_level),
    ):
        yield GaugeMetricFamily(f"fanline_{name}", text, value)
    depths = {queue.name: queue.ready for queue in status.queues if not queue.missing}
    yield _gauge("queue_depth", "Events that are ready.", "queue", depths)
    letters = {consumer.name: consumer.dead_letters for consumer in status.consumers}
    letters[""] = status.dead_letters - sum(letters.values())
    yield _gauge("dead_letters_open", "Neither replayed nor discarded.", "consumer", letters)
    new = dict.fromkeys(letters, 0) | {g.consumer: g.letters for g in now.letters if g.is_new}
    yield _gauge("dead_letters_new", "Open for under 15 minutes.", "consumer", new)
    running = {role: each.running for role, each in status.processes.items()}
    yield _gauge("processes", "Those that report.", "role", running)
    for name, text, of_consumer in _OF_CONSUMERS:
        yield _gauge(name, text, "consumer", {c.name: of_consumer(c) for c in status.consumers})
    for name, text, of_job in _OF_JOBS:  # Prometheus keeps the label `job` for itself.
        yield _gauge(name, text, "job_name", {job.name: of_job(job) for job in now.jobs})
    for name, text, of_source in _OF_SOURCES:
        yield _gauge(name, text, "source", {source_name(s): of_source(s) for s in status.sources})
    for name, text, of_reader in _OF_SUBSCRIBERS:
        yield _gauge(name, text, "subscriber", {s.name: of_reader(s) for s in status.subscribers})


def _gauge(name: str, text: str, label: str, values: Mapping[str, float | None]) -> Metric:
    gauge = GaugeMetricFamily(f"fanline_{name}", text, labels=[label])
    for key, value in values.items():
        if value is not None:
            gauge.add_metric([key], value)
    return gauge
