"""All that the verdict is made from. What cannot be read is noted, and is no error."""

from collections import Counter
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial
from typing import TypeVar

import psycopg

from fanline.errors import FanlineError, ServerAway, UsageError
from fanline.maintenance.monitoring import servers
from fanline.maintenance.monitoring.failures import Failures, read_failures
from fanline.maintenance.monitoring.status import Status, read_status
from fanline.masking import Masks
from fanline.migrations.runner import require_current
from fanline.postgres import database
from fanline.postgres.database import Connection
from fanline.postgres.queries import fetch
from fanline.settings import Settings
from fanline.store import consumers, processes
from fanline.store.dead_letters import IS_OPEN
from fanline.store.samples import Sample, history
from fanline.text import one_line

_SAMPLED_SECONDS = 300
_DEADLINE_SECONDS = 30

# Any publisher can name any consumer in a letter, so only registered names become labels.
_LETTERS = f"""
    SELECT consumer, is_new, letters, since, (
        SELECT concat_ws(': ', nullif(error_type, ''), left(error, 1000))
        FROM fanline.dead_letters WHERE id = latest) AS error
    FROM (
        SELECT coalesce(known.name, '') AS consumer,
               opened_at > now() - interval '15 minutes' AS is_new, count(*) AS letters,
               min(opened_at) AS since, max(letter.id) AS latest
        FROM fanline.dead_letters letter
        LEFT JOIN fanline.consumers known ON known.name = consumer AND retired_at IS NULL
        WHERE {IS_OPEN} GROUP BY 1, 2
    ) open ORDER BY 1
"""
_JOBS = """
    SELECT name, consumer, failures.*, last.*,
           (SELECT extract(epoch FROM now() - min(created_at))::float FROM fanline.job_runs
            WHERE job = name AND status IN ('waiting', 'queued', 'running', 'retrying'))
               AS unfinished_seconds
    FROM fanline.jobs
    CROSS JOIN LATERAL (
        SELECT count(*) AS failed, min(changed_at) AS failed_at,
               (array_agg(left(error, 1000) ORDER BY tick DESC))[1] AS error
        FROM fanline.job_runs WHERE job = name AND status = 'failed'
    ) failures
    LEFT JOIN LATERAL (
        SELECT extract(epoch FROM finished_at)::float AS succeeded_at,
               extract(epoch FROM finished_at - started_at)::float AS took_seconds
        FROM fanline.job_runs WHERE job = name AND status = 'succeeded' ORDER BY tick DESC LIMIT 1
    ) last ON true
    ORDER BY name
"""
_TIMES = """
    SELECT (SELECT max(applied_at) FROM fanline.migrations),
           (SELECT max(published_at) > now() - interval '10 seconds' FROM fanline.event_log) IS TRUE
"""


@dataclass(frozen=True)
class Letters:
    """Open ones."""

    consumer: str
    """Empty for no active one."""
    is_new: bool
    letters: int
    since: datetime
    error: str | None


@dataclass(frozen=True)
class Job:
    name: str
    consumer: str
    failed: int
    """Runs that wait for a person to replay or discard them."""
    failed_at: datetime | None
    error: str | None
    succeeded_at: float | None
    took_seconds: float | None
    unfinished_seconds: float | None


@dataclass(frozen=True)
class Figures:
    """The status, and what the verdict and the metrics need beyond it."""

    status: Status
    samples: list[Sample]
    """Of the last five minutes, oldest first."""
    letters: list[Letters]
    jobs: list[Job]
    failures: dict[str, list[Failures]]
    seen: dict[str, processes.Presence]
    migrated_at: datetime
    is_publishing: bool

    def samples_of_last(self, seconds: float) -> list[Sample]:
        return [s for s in self.samples if (self.status.at - s.at).total_seconds() < seconds]


@dataclass(frozen=True)
class Reading:
    at: datetime
    figures: Figures | None = None
    database_error: str | None = None
    reading_error: str | None = None
    """Why there are no figures, though PostgreSQL answers."""
    broker_error: str | None = None
    node_error: str | None = None
    """Of one node of a RabbitMQ cluster whose others answer."""
    redis_error: str | None = None


@dataclass(frozen=True)
class Lookouts:
    """What is known of the other servers while a reading is being taken."""

    broker: servers.Lookout = field(default_factory=lambda: servers.Lookout(servers.ping_broker))
    cluster: servers.Lookout = field(default_factory=lambda: servers.Lookout(servers.ping_cluster))
    redis: servers.Lookout = field(default_factory=lambda: servers.Lookout(servers.ping_redis))

    def added_to(self, reading: Reading) -> Reading:
        return replace(
            reading,
            broker_error=reading.broker_error or self.broker.error,
            node_error=reading.node_error or self.cluster.error,
            redis_error=reading.redis_error or self.redis.error,
        )


async def take_reading(
    settings: Settings, earlier: Sample | None = None, lookouts: Lookouts | None = None
) -> Reading:
    """A silent server delays it by about 3 s. Rates count from `earlier`, if that is given."""
    at, lookouts = datetime.now(UTC), lookouts or Lookouts()
    async with (
        servers.started(lookouts.redis.watch(settings)) as redis,
        servers.started(lookouts.cluster.watch(settings)) as cluster,
        # The figures tell of the broker, unless they are slow or cannot be read.
        servers.started(lookouts.broker.watch(settings, after=servers.SLOW_SECONDS)) as broker,
    ):
        try:
            ping = partial(servers.ping_database, settings)
            figures = await servers.while_answering(_read(settings, earlier), ping)
            reading = Reading(at, figures, broker_error=figures.status.broker_error)
        except UsageError:
            raise
        except (FanlineError, psycopg.Error) as error:
            cause = {
                "database_error" if _is_outage(error) else "reading_error": one_line(error, 500)
            }
            reading = Reading(at, None, broker_error=await lookouts.broker.answer(broker), **cause)
        await lookouts.redis.answer(redis)
        await lookouts.cluster.answer(cluster)
        return lookouts.added_to(reading)


def _is_outage(error: Exception) -> bool:
    """A statement that PostgreSQL gave up is a `ServerAway` too, but it is an answer."""
    cause = error.__cause__
    has_answered = isinstance(cause, psycopg.Error) and not database.is_away(cause)
    return isinstance(error, ServerAway) and not has_answered


async def _read(settings: Settings, earlier: Sample | None) -> Figures:
    async with (
        database.connection(settings) as db,
        servers.started(_figures(settings, db, earlier)) as task,
    ):
        if not await servers.ends_within(_DEADLINE_SECONDS, task):
            raise FanlineError(
                f"Reading it took over {_DEADLINE_SECONDS} s. Look for a lock on fanline's tables."
            )
        return task.result()


async def _figures(settings: Settings, db: Connection, earlier: Sample | None) -> Figures:
    await require_current(db, settings.app)
    letters = [Letters(*row) for row in await fetch(db, _LETTERS, prepare=False)]
    counts = Counter[str | None]()
    for each in letters:
        counts[each.consumer] += each.letters
    status, masks = await read_status(settings, db, earlier, counts), await consumers.masks(db)
    jobs = [Job(*row) for row in await fetch(db, _JOBS, prepare=False)]
    return Figures(
        status,
        await history(db, _SAMPLED_SECONDS),
        _masked(letters, masks),
        _masked(jobs, masks),
        {name: _masked(each, masks) for name, each in (await read_failures(db)).items()},
        await processes.seen(db),
        *(await fetch(db, _TIMES, prepare=False))[0],
    )


Row = TypeVar("Row", Letters, Job, Failures)


def _masked(rows: list[Row], masks: Masks) -> list[Row]:
    """A worker masks an error as it records it, but by the names that were known then."""
    return [replace(row, error=masks.in_text(row.error)) if row.error else row for row in rows]
