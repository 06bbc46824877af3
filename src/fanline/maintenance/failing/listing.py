"""Groups the events that are retrying, parked or held by their cause, and selects among them."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple

from fanline.errors import UsageError
from fanline.event import FROM, is_name
from fanline.maintenance.control.limits import list_limits
from fanline.maintenance.control.timers import Timer, list_timers
from fanline.maintenance.monitoring import holds
from fanline.maintenance.monitoring.consumers import ConsumerState, find_consumer, list_consumers
from fanline.maintenance.monitoring.services import SourceStatus, SubscriberStatus, read_services
from fanline.maintenance.monitoring.status import depths_if_known
from fanline.postgres.database import Connection
from fanline.postgres.queries import fetch, fetch_value
from fanline.retry_state import RETRY_STATE_HEADER
from fanline.settings import Settings
from fanline.sources import is_or_is_from
from fanline.store import consumers

MAX_NAMED = 1000
_MAX_NAME_BYTES = 500
_EXAMPLES = 5
_WAITING_SHOWN = 10

State = Literal["retrying", "parked", "held"]

# A row has the time at which its transaction began, so one that is open holds this back.
_SETTLED_AT = """
    SELECT least(clock_timestamp(), min(xact_start) - interval '1 microsecond')
    FROM pg_locks JOIN pg_stat_activity USING (pid)
    WHERE relation IN ('fanline.attempts'::regclass, 'fanline.held'::regclass)
      AND datname = current_database() AND mode = 'RowExclusiveLock'
      AND xact_start > now() - interval '5 seconds'
"""
_ITS = "consumer = due.consumer AND event_id = due.event_id"
# A wait that is longer than any retry queue's is a row in the outbox.
_RETRIES = f"""
    SELECT due.*, error, coalesce(cause_since, first_at) AS since,
           CASE outcome WHEN 'parked' THEN 'parked' ELSE 'retrying' END AS state
    FROM (
        SELECT consumer, event_id, max(due_at) AS due_at FROM (
            SELECT consumer, event_id, due_at FROM fanline.expected WHERE journey IS NOT NULL
            UNION ALL
            SELECT target, event_id, available_at FROM fanline.outbox
            WHERE vip IN (true, false) AND available_at > now() AND target IS NOT NULL
              AND headers ? '{RETRY_STATE_HEADER}') copies
        WHERE consumer = ANY(%(names)s) GROUP BY consumer, event_id
    ) due, LATERAL (
        SELECT * FROM fanline.attempts WHERE {_ITS} AND outcome <> 'lost'
        ORDER BY last_at DESC LIMIT 1) latest
    WHERE outcome <> 'dead' AND coalesce(cause_since, first_at) <= %(as_of)s AND NOT EXISTS (
        SELECT FROM fanline.inbox WHERE {_ITS}
        UNION ALL SELECT FROM fanline.held WHERE {_ITS}
        UNION ALL SELECT FROM fanline.dead_letters WHERE {_ITS} AND (state = 'open') IS TRUE
        OFFSET 0)
"""
# Many events have one error, whose cause is worked out once.
_GROUPED_RETRIES = f"""
    SELECT consumer, state, error, name, event_id, since, due_at FROM (
        SELECT consumer, state, error, array_agg(event_id) AS ids, array_agg(since) AS times,
               array_agg(due_at) AS dues,
               left(md5(concat_ws(' ', consumer, state, fanline.cause_of_failure(error))), 10) name
        FROM ({_RETRIES}) retries GROUP BY consumer, state, error
    ) alike, unnest(ids, times, dues) AS events (event_id, since, due_at)
"""
_HELD_GROUP = "left(md5(concat_ws(' ', gates.consumer, for_key, handler)), 10)"
_RETRY_GROUPS = f"""
    SELECT name, consumer, state, CASE
               WHEN min(error) = max(error) THEN min(error)
               ELSE fanline.cause_of_failure(min(error)) END,
           count(*), min(since), min(due_at), (array_agg(event_id ORDER BY since))[:{_EXAMPLES}]
    FROM ({_GROUPED_RETRIES}) retries GROUP BY name, consumer, state
"""
_HELD_GROUPS = f"""
    SELECT name, consumer, handler, for_key, reasons, events, since, paused_until, ARRAY(
        SELECT event_id FROM unnest(first_gates) AS first (id), LATERAL (
            SELECT event_id FROM fanline.held WHERE gate = first.id AND taken_by IS NULL
            ORDER BY rank LIMIT {_EXAMPLES}) front LIMIT {_EXAMPLES})
    FROM (
        SELECT {_HELD_GROUP} AS name, consumer, handler, for_key, sum(events)::bigint AS events,
               array_agg(DISTINCT reason) AS reasons, min(since) AS since,
               CASE WHEN bool_and(coalesce(paused_until > now(), false))
                    THEN min(paused_until) END AS paused_until,
               (array_agg(id ORDER BY since))[:{_EXAMPLES}] AS first_gates
        FROM fanline.gates WHERE events > 0 AND consumer = ANY(%(names)s)
        GROUP BY consumer, handler, for_key) lines
"""
_CHOSEN = f"""
    SELECT DISTINCT ON (consumer, event_id) consumer, event_id, state, due_at, held_by, handler, per
    FROM (
        SELECT consumer, event_id, state, due_at, NULL AS held_by, NULL AS handler, NULL AS per,
               name
        FROM ({_GROUPED_RETRIES}) retries
        UNION ALL
        SELECT held.consumer, event_id, 'held', NULL, CASE
                   WHEN for_key THEN 'key' WHEN paused_until > now() THEN 'retry_after'
                   ELSE 'limit' END, handler, value, {_HELD_GROUP}
        FROM fanline.held JOIN fanline.gates ON gates.id = gate
        WHERE held.consumer = ANY(%(names)s) AND taken_by IS NULL AND held_at <= %(as_of)s
    ) events
    WHERE coalesce(name = %(group)s, true) AND state = coalesce(%(state)s, state)
      AND (%(ids)s::text[] = '{{}}' OR event_id = ANY(%(ids)s::text[])
           OR strpos(event_id, '{FROM}') > 0 AND EXISTS (
               SELECT FROM unnest(%(ids)s::text[]) AS id WHERE {is_or_is_from("event_id", "id")}))
    ORDER BY consumer, event_id
"""
_TIMERS = "SELECT count(*) FROM fanline.timers"


@dataclass(frozen=True)
class FailingGroup:
    group: str
    consumer: str
    state: State
    label: str
    """True of all its events. Where their errors differ it has `…`."""
    count: int
    since: datetime
    next_try_at: datetime | None
    """The soonest. One in the past waits in its lane for a worker."""
    example_ids: list[str]
    can_retry: bool
    """False for events that wait for their key or for a limit, which a retry would not lift."""


@dataclass(frozen=True)
class WaitingLimit(holds.Line):
    consumer: str
    handler: str


@dataclass(frozen=True)
class StoppedLanes:
    """What waits for a consumer that is paused, shed or has an open breaker, and is in no group."""

    consumer: str
    events: int | None
    """None while the broker is away. A retry that is due is in its group too."""
    remark: str


@dataclass(frozen=True)
class Failing:
    as_of: datetime
    """Pass it to an action, which then leaves alone whatever joined a group later."""
    groups: list[FailingGroup]
    """The largest first."""
    more_groups: int
    totals: dict[State, int]
    lanes: list[StoppedLanes]
    keys: list[holds.HeldKey]
    """Each consumer's longest held."""
    keys_held: int
    limits: list[WaitingLimit]
    timers: list[Timer]
    """The soonest."""
    timers_pending: int
    subscribers: list[SubscriberStatus]
    """The other services that have yet to confirm events of this one."""
    sources: list[SourceStatus]
    """The services that had events waiting for this one, at their last answer."""


@dataclass(frozen=True, kw_only=True)
class Choice:
    """The events that match every field that is given, and were in their group by `as_of`."""

    as_of: datetime | None = None
    group: str | None = None
    consumer: str | None = None
    state: State | None = None
    event_ids: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        given = [each for each in (self.group, self.consumer, *self.event_ids) if each is not None]
        if not given:
            raise UsageError("Say which events: give a group, a consumer, or their ids.")
        if len(self.event_ids) > MAX_NAMED:
            raise UsageError(f"Name at most {MAX_NAMED:,} events, or give their group.")
        if not all(is_name(each, _MAX_NAME_BYTES) for each in given):
            raise UsageError(f"A group, consumer or id is 1 to {_MAX_NAME_BYTES} bytes of text.")


class Chosen(NamedTuple):
    consumer: str
    event_id: str
    state: State
    due_at: datetime | None
    held_by: Literal["key", "retry_after", "limit"] | None
    handler: str
    per: str


async def settled_at(db: Connection) -> datetime:
    """Every failure and every hold up to this time is committed."""
    at: datetime = await fetch_value(db, _SETTLED_AT)
    return at.astimezone(UTC)


async def failing(
    settings: Settings, db: Connection, consumer: str | None = None, limit: int = 100
) -> Failing:
    names, as_of = await _names(db, consumer), await settled_at(db)
    where = {"names": names, "as_of": as_of}
    masks, groups = await consumers.masks(db), list[FailingGroup]()
    for group, name, state, label, *figures in await _read(db, _RETRY_GROUPS, where):
        (count, since, due_at, ids), label = figures, masks.in_text(label)
        groups.append(FailingGroup(group, name, state, label, count, since, due_at, ids, True))
    for group, name, handler, for_key, reasons, *figures in await _read(db, _HELD_GROUPS, where):
        count, since, paused_until, ids = figures
        why = ["an earlier event of its key"] if for_key else [holds.HELD_FOR[r] for r in reasons]
        label = f"Events for the {handler} handler, held for {' or '.join(why)}"
        is_paused = "retry_after" in reasons
        groups.append(
            FailingGroup(group, name, "held", label, count, since, paused_until, ids, is_paused)
        )
    groups.sort(key=lambda each: (-each.count, each.group))
    states: tuple[State, ...] = ("retrying", "parked", "held")
    held, services = await holds.totals(db), await read_services(db)
    return Failing(
        as_of=as_of,
        groups=groups[:limit],
        more_groups=len(groups[limit:]),
        totals={state: sum(g.count for g in groups if g.state == state) for state in states},
        lanes=await _stopped_lanes(settings, db, names),
        keys=[key for name in names if name in held for key in await holds.held_keys(db, name)],
        keys_held=sum(held[name].keys_held for name in names if name in held),
        limits=[
            WaitingLimit(**vars(line), consumer=each.consumer, handler=each.event_types[0])
            for each in await list_limits(db, consumer, _WAITING_SHOWN)
            for line in each.lines
            if line.waiting or line.paused_until
        ],
        timers=await list_timers(db, "", None, _WAITING_SHOWN),
        timers_pending=await fetch_value(db, _TIMERS),
        subscribers=[each for each in services.subscribers if each.waiting],
        sources=[each for each in services.sources if each.waiting],
    )


async def _stopped_lanes(
    settings: Settings, db: Connection, names: list[str]
) -> list[StoppedLanes]:
    if not any(each.name in names and _why_stopped(each) for each in await list_consumers(db)):
        return []
    found, (known, _, _) = [], await depths_if_known(settings, db)
    for each in known:
        events = each.queues.backlog if each.queues else None
        if each.name in names and (why := _why_stopped(each)) and events != 0:
            count = "An unknown number of" if events is None else f"{events:,}"
            wait = "event waits" if events == 1 else "events wait"
            remark = f"{count} {wait} in the lanes of {each.name}, since {why}."
            remark += " Only those that have failed are listed here."
            found.append(StoppedLanes(each.name, events, remark))
    return found


def _why_stopped(consumer: ConsumerState) -> str | None:
    if consumer.state != "active":
        return f"it is {consumer.state}"
    return None if consumer.breaker == "closed" else f"its breaker is {consumer.breaker}"


async def chosen(db: Connection, choice: Choice, as_of: datetime) -> list[Chosen]:
    """By consumer and id."""
    names = await _names(db, choice.consumer)
    where = vars(choice) | {"as_of": as_of, "names": names, "ids": [*choice.event_ids]}
    return [Chosen(*row) for row in await _read(db, _CHOSEN, where)]


async def _names(db: Connection, consumer: str | None) -> list[str]:
    known = await list_consumers(db) if consumer is None else [await find_consumer(db, consumer)]
    return [each.name for each in known]


async def _read(db: Connection, query: str, where: Mapping[str, object]) -> list[Any]:
    async with db.transaction():
        await db.execute("SET LOCAL jit = off")  # Compiling would take longer than the query.
        return await fetch(db, query, where, prepare=False)
