"""What PostgreSQL knows of each consumer: its holds, its breaker, its workers and its counts."""

from dataclasses import dataclass, replace
from datetime import datetime
from typing import Literal

import msgspec
from psycopg.rows import dict_row

from fanline.errors import FanlineError
from fanline.postgres.database import Connection
from fanline.store.consumers import masks
from fanline.store.limit_overrides import Declared
from fanline.store.workers import LIVE
from fanline.text import one_line

_CONSUMERS = f"""
    SELECT name, importance, ordered, limits, retry_tiers_ms, paused_at, paused_by,
           CASE WHEN retired_at IS NOT NULL THEN 'retired' WHEN paused_at IS NOT NULL THEN 'paused'
                WHEN shed_until > now() THEN 'shed' ELSE 'active' END AS state,
           CASE WHEN breaker_open_until IS NULL THEN 'closed'
                WHEN breaker_open_until > now() THEN 'open' ELSE 'half-open' END AS breaker,
           breaker_opened_at,
           CASE WHEN breaker_open_until IS NOT NULL THEN breaker_error END AS breaker_error,
           ARRAY(SELECT event_type FROM fanline.subscriptions WHERE consumer = name ORDER BY 1)
               AS event_types,
           (SELECT coalesce(json_object_agg(outcome, count), '{{}}')
            FROM fanline.outcome_counts WHERE consumer = name) AS outcomes,
           (SELECT json_build_object('calls', coalesce(sum(calls), 0),
                                     'seconds', coalesce(sum(seconds), 0))
            FROM fanline.outcome_counts WHERE consumer = name) AS handled,
           ARRAY(SELECT to_json(worker) FROM (
                     SELECT id, host, pid, started_at, seen_at, in_flight FROM fanline.workers
                     WHERE consumer = name AND {LIVE} ORDER BY started_at) worker) AS workers
    FROM fanline.consumers ORDER BY name
"""


class UnknownConsumer(FanlineError):
    """No consumer of that name is registered."""


@dataclass(frozen=True)
class Worker:
    id: str
    host: str
    pid: int
    started_at: datetime
    seen_at: datetime
    in_flight: int


@dataclass(frozen=True)
class Handled:
    """All calls of its handlers so far, and the time that they took."""

    calls: int
    seconds: float


@dataclass(frozen=True)
class ConsumerState:
    name: str
    state: Literal["active", "paused", "shed", "retired"]
    importance: str
    ordered: bool
    limits: list[Declared]
    event_types: list[str]
    retry_tiers_ms: list[int]
    paused_at: datetime | None
    paused_by: str | None
    breaker: Literal["closed", "open", "half-open"]
    breaker_opened_at: datetime | None
    breaker_error: str | None
    workers: list[Worker]
    """The live ones."""
    outcomes: dict[str, int]
    """All deliveries so far: done, duplicate, ignored, retried, parked and dead."""
    handled: Handled

    @property
    def in_flight(self) -> int:
        return sum(worker.in_flight for worker in self.workers)

    @property
    def failed(self) -> int:
        """Deliveries that were passed on to a retry queue or the dead letters."""
        return sum(self.outcomes.get(outcome, 0) for outcome in ("retried", "parked", "dead"))


async def list_consumers(db: Connection, *, retired: bool = False) -> list[ConsumerState]:
    cursor = await db.cursor(row_factory=dict_row).execute(_CONSUMERS)
    known = msgspec.convert(await cursor.fetchall(), list[ConsumerState])
    if any(each.breaker_error for each in known):
        # A worker has masked it, but by the names that were known then.
        hide = (await masks(db)).in_text
        known = [replace(c, breaker_error=c.breaker_error and hide(c.breaker_error)) for c in known]
    return [consumer for consumer in known if retired or consumer.state != "retired"]


async def find_consumer(db: Connection, name: str, *, retired: bool = False) -> ConsumerState:
    known = {consumer.name: consumer for consumer in await list_consumers(db, retired=True)}
    if name not in known:
        remedy = f"There are: {', '.join(known)}." if known else "Run `fanline topology declare`."
        raise UnknownConsumer(f"There is no consumer {one_line(name, 80)!r}. {remedy}")
    if known[name].state == "retired" and not retired:
        raise FanlineError(
            f"The consumer {name} is retired. `fanline topology declare` brings it back."
        )
    return known[name]
