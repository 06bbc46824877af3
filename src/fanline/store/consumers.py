"""The tables `consumers` and `subscriptions`, which let commands work without a consumer's code.

Registering only ever adds. An older worker that starts during a rolling upgrade therefore cannot
take away a type or a delay that a newer one has.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import msgspec

from fanline import Consumer, packs
from fanline.errors import FanlineError
from fanline.logs import log
from fanline.masking import Masks
from fanline.postgres.database import Connection
from fanline.postgres.queries import fetch, fetch_value
from fanline.retry import Retry
from fanline.sources import Source
from fanline.store import limit_overrides, sources
from fanline.store.unsubscribed import END_SUBSCRIBED

_SET = "UPDATE fanline.consumers SET"
_UNPAUSED = "paused_at = NULL, paused_by = NULL"
_CLOSED = "breaker_open_until = NULL, breaker_opened_at = NULL"
_REGISTER = """
    INSERT INTO fanline.consumers AS known
        (name, retry_tiers_ms, importance, broadcast, sensitive, ordered, limits)
    VALUES (%s, '{}', %s, %s, %s, %s, %s::json)
    ON CONFLICT (name) DO UPDATE
    SET importance = excluded.importance, ordered = excluded.ordered, limits = excluded.limits,
        sensitive = ARRAY(SELECT DISTINCT unnest(known.sensitive || excluded.sensitive)),
        broadcast = known.broadcast OR excluded.broadcast,
        -- It is subscribed a moment before it is bound.
        repair_until = CASE WHEN excluded.broadcast AND NOT known.broadcast THEN 'infinity'
                            ELSE known.repair_until END,
        retired_at = CASE WHEN NOT %s THEN known.retired_at END
    RETURNING retired_at IS NULL
"""
_SUBSCRIBE = """
    INSERT INTO fanline.subscriptions AS known (consumer, event_type, pack_size)
    SELECT %s, * FROM unnest(%s::text[], %s::integer[])
    ON CONFLICT (consumer, event_type) DO UPDATE SET pack_size = excluded.pack_size
    WHERE known.pack_size <> excluded.pack_size
"""
# Nothing before `first_at` is handed over, since an earlier subscriber may have been owed it.
# The consumers of one registration have the same `since`. They are locked in the order in which
# they register. Whoever declares their queues next ends the 'infinity', and the relay resends.
_HAND_OVER = f"""
    WITH ended AS ({END_SUBSCRIBED}), first AS (
        SELECT name, event_type, first_at, last_at,
               least(since, greatest(first_at, since - interval '1 hour')) AS owed_since
        FROM ended JOIN fanline.subscriptions wanted USING (event_type)
        JOIN fanline.consumers ON name = consumer
        WHERE since = (SELECT min(since) FROM fanline.subscriptions
                       WHERE event_type = wanted.event_type)
        ORDER BY name FOR NO KEY UPDATE OF consumers
    ), set_back AS (
        UPDATE fanline.subscriptions wanted SET since = least(since, owed_since) FROM first
        WHERE consumer = name AND wanted.event_type = first.event_type AND last_at >= owed_since
    ), repaired AS (
        {_SET} repair_until = 'infinity'
        WHERE name IN (SELECT name FROM first WHERE last_at >= owed_since)
    )
    SELECT name, event_type, first_at, first_at < owed_since FROM first
"""
_ADD_TIERS = f"""
    {_SET} retry_tiers_ms = ARRAY(SELECT DISTINCT unnest(retry_tiers_ms || %(tiers)s::bigint[]))
    WHERE name = %(name)s AND NOT retry_tiers_ms @> %(tiers)s::bigint[]
"""
_RETIRE = f"""
    WITH unsubscribed AS (DELETE FROM fanline.subscriptions WHERE consumer = %(name)s)
    {_SET} retired_at = coalesce(retired_at, now()), renamed_to = NULL, {_UNPAUSED}, {_CLOSED}
    WHERE name = %(name)s
"""
# The new name takes no event until it has the old one's inbox. A person's pause passes to it.
_PREPARE_RENAME = """
    INSERT INTO fanline.consumers AS known
        (name, retry_tiers_ms, importance, broadcast, sensitive, paused_at, paused_by)
    SELECT %(new)s, retry_tiers_ms, importance, broadcast, sensitive, paused_at, paused_by
    FROM fanline.consumers WHERE name = %(old)s
    ON CONFLICT (name) DO UPDATE
    SET retry_tiers_ms = ARRAY(
            SELECT DISTINCT unnest(known.retry_tiers_ms || excluded.retry_tiers_ms)),
        broadcast = known.broadcast OR excluded.broadcast, retired_at = NULL, renamed_to = NULL,
        paused_at = coalesce(known.paused_at, excluded.paused_at),
        paused_by = coalesce(known.paused_by, excluded.paused_by)
"""
_FINISH_RENAME = f"""
    WITH earlier AS ({_SET} renamed_to = %(new)s WHERE %(old)s IN (name, renamed_to))
    {_SET} (id_scope, scoped_ids_since) = (
            SELECT coalesce(id_scope, name), scoped_ids_since FROM fanline.consumers
            WHERE name = %(old)s),
        generation = generation + 1, gave_back_at = clock_timestamp()
    WHERE name = %(new)s
"""
_SHOW_BREAKER = f"""
    {_SET} breaker_opened_at = to_timestamp(%(since)s), breaker_probes = coalesce(%(probes)s, 0),
        breaker_open_until = to_timestamp(%(until)s),
        breaker_error = coalesce(%(error)s, breaker_error)
    WHERE name = %(name)s AND coalesce(breaker_reset_at < to_timestamp(%(since)s), true)
      AND (drill_until > now()) IS NOT TRUE
"""
_RESET_BREAKER = f"""
    {_SET} {_CLOSED}, breaker_probes = 0, breaker_reset_at = now(), drill_until = NULL
    WHERE name = %s AND breaker_open_until IS NOT NULL
"""
_BEGIN_DRILL = f"""
    {_SET} drill_until = ends_at, breaker_open_until = ends_at, breaker_opened_at = now(),
        breaker_probes = 0, breaker_error = %s
    FROM (SELECT now() + %s * interval '1 second' AS ends_at) drill
    WHERE name = %s AND breaker_open_until IS NULL
    RETURNING breaker_open_until
"""
_SHED = f"""
    {_SET} shed_until = (SELECT until FROM fanline.shedding WHERE importance = ANY(%(held)s))
    WHERE name <> ALL(%(protected)s) AND (importance = ANY(%(held)s) OR shed_until IS NOT NULL)
"""


@dataclass(frozen=True)
class Registration:
    name: str
    tiers_ms: frozenset[int]
    """The retry delays whose queues have been declared."""
    broadcast: bool
    """Whether it gets a copy of every event that has no target."""


async def active(db: Connection) -> list[Registration]:
    """The consumers that are not retired."""
    rows = await db.execute(
        "SELECT name, retry_tiers_ms, broadcast FROM fanline.consumers "
        "WHERE retired_at IS NULL ORDER BY name"
    )
    return [Registration(name, frozenset(tiers), flag) async for name, tiers, flag in rows]


async def retired(db: Connection) -> set[str]:
    rows = await db.execute("SELECT name FROM fanline.consumers WHERE retired_at IS NOT NULL")
    return {name async for (name,) in rows}


async def masks(db: Connection) -> Masks:
    """With the names of all consumers, since any of them may get an event that has the field."""
    rows = await db.execute("SELECT unnest(sensitive) FROM fanline.consumers")
    return Masks([name async for (name,) in rows])


async def subscriptions(db: Connection) -> dict[str, set[str]]:
    """Each consumer's event types."""
    sql = "SELECT consumer, array_agg(event_type) FROM fanline.subscriptions GROUP BY consumer"
    return {consumer: set(event_types) async for consumer, event_types in await db.execute(sql)}


def combined(
    registered: Iterable[Registration], app: Iterable[Consumer], default: Retry
) -> list[Registration]:
    """What would be registered once the app's consumers were declared."""
    merged = {known.name: known for known in registered}
    for consumer in app:
        known = merged.get(consumer.name, Registration(consumer.name, frozenset(), False))
        tiers = known.tiers_ms.union(consumer.retry_tiers_ms(default))
        broadcast = known.broadcast or _broadcast(consumer)
        merged[known.name] = Registration(known.name, tiers, broadcast)
    return [merged[name] for name in sorted(merged)]


async def register(db: Connection, consumers: Iterable[Consumer], *, revive: bool) -> None:
    """All at once, so that no event is published when only some of them are subscribed."""
    async with db.transaction():
        renamed = await renames(db) if revive else {}
        read: dict[Source, set[str]] = {}
        for consumer in sorted(consumers, key=lambda consumer: consumer.name):
            if new := renamed.get(consumer.name):  # It would do all its work a second time.
                raise renamed_error(consumer.name, new)
            row = [
                consumer.name,
                consumer.importance,
                _broadcast(consumer),
                consumer.sensitive,
                consumer.ordered,
                msgspec.json.encode(limit_overrides.declared_by(consumer)).decode(),
                revive,
            ]
            if await fetch_value(db, _REGISTER, row):
                types = sorted(consumer.handlers)
                sizes = [packs.size_for(consumer.handlers[each].capacity) for each in types]
                await db.execute(_SUBSCRIBE, [consumer.name, types, sizes])
                for source, keys in consumer.sources.items():
                    read.setdefault(source, set()).update(keys)
        await sources.register(db, read)
    await hand_to_first_subscribers(db)


async def hand_to_first_subscribers(db: Connection) -> bool:
    """Makes a type's first subscribers owed its last hour. Returns whether there were any."""
    handed = await fetch(db, _HAND_OVER)
    for consumer, event_type, first_at, some_are_older in handed:
        if some_are_older:
            log.warning(
                "A new subscriber gets only the last hour of the events that nobody subscribed to",
                consumer=consumer,
                event_type=event_type,
                remedy=f"For the rest run `fanline rewind {consumer} --type {event_type} "
                f"--since {first_at.isoformat()}`.",
            )
    return bool(handed)


async def add_tiers(db: Connection, name: str, tiers_ms: Iterable[int]) -> None:
    await db.execute(_ADD_TIERS, {"name": name, "tiers": sorted(tiers_ms)})


async def unsubscribe(db: Connection, name: str, event_type: str) -> None:
    sql = "DELETE FROM fanline.subscriptions WHERE consumer = %s AND event_type = %s"
    await db.execute(sql, [name, event_type])


async def retire(db: Connection, name: str) -> None:
    await db.execute(_RETIRE, {"name": name})


async def renames(db: Connection) -> dict[str, str]:
    """Each name that has been given up, and the one in its place."""
    query = "SELECT name, renamed_to FROM fanline.consumers WHERE renamed_to IS NOT NULL"
    return dict(await fetch(db, query))


def renamed_error(old: str, new: str) -> FanlineError:
    return FanlineError(
        f"The consumer {old} has been renamed to {new}. Give it that name in the code. To use the "
        f"old name for a new consumer, first run `fanline consumers retire {old}`."
    )


async def prepare_rename(db: Connection, old: str, new: str, by: str) -> None:
    async with db.transaction():
        await pause(db, old, by)
        await db.execute(_PREPARE_RENAME, {"old": old, "new": new})


async def finish_rename(db: Connection, old: str, new: str) -> None:
    await retire(db, old)
    await db.execute(_FINISH_RENAME, {"old": old, "new": new})


async def pause(db: Connection, name: str, by: str) -> None:
    """A person's pause stays theirs, and replaces that of a command, which would end it."""
    sql = f"""{_SET} paused_at = now(), paused_by = %s
              WHERE name = %s AND (paused_at IS NULL OR starts_with(paused_by, 'fanline '))"""
    await db.execute(sql, [by, name])


async def resume(db: Connection, name: str) -> bool:
    """Whether it was paused."""
    sql = f"{_SET} {_UNPAUSED} WHERE name = %s AND paused_at IS NOT NULL"
    return bool((await db.execute(sql, [name])).rowcount)


async def resume_paused_by(db: Connection, by: str) -> None:
    await db.execute(f"{_SET} {_UNPAUSED} WHERE paused_by = %s", [by])


async def shed(db: Connection, importances: list[str], protected: list[str]) -> None:
    """Holds those consumers for as long as the shedding level lasts, and releases the others."""
    await db.execute(_SHED, {"held": importances, "protected": protected})


async def show_breaker(db: Connection, name: str, opening: Mapping[str, Any]) -> None:
    """For `status` and the alerts: `since`, `until`, `probes` and `error`, all None if closed."""
    await db.execute(_SHOW_BREAKER, {**opening, "name": name})


async def reset_breaker(db: Connection, name: str) -> bool:
    """Whether it was open."""
    return bool((await db.execute(_RESET_BREAKER, [name])).rowcount)


async def begin_drill(db: Connection, name: str, seconds: float, error: str) -> datetime | None:
    """Opens the breaker and returns until when, or None if it is open already."""
    return next((end for (end,) in await fetch(db, _BEGIN_DRILL, [error, seconds, name])), None)


async def end_due_drills(db: Connection, error: str) -> None:
    sql = f"{_SET} {_CLOSED} WHERE breaker_error = %s AND breaker_open_until <= now()"
    await db.execute(sql, [error])


async def new_generation(db: Connection, name: str) -> None:
    """Voids the consumer's `processed:` keys in Redis."""
    await db.execute(f"{_SET} generation = generation + 1 WHERE name = %s", [name])


async def resend_all(db: Connection) -> None:
    """A new generation and a repair for every consumer."""
    changes = "repair_until = clock_timestamp(), generation = generation + 1"
    await db.execute(f"{_SET} {changes} WHERE retired_at IS NULL")


async def request_reports(db: Connection, name: str, at: datetime) -> None:
    """Asks its workers to tell the accounting what they hold."""
    await db.execute(
        f"{_SET} roll_call_at = greatest(roll_call_at, %s) WHERE name = %s", [at, name]
    )


async def note_requeue(db: Connection, name: str) -> None:
    """A worker has returned deliveries to the lanes, out of their order."""
    await db.execute(f"{_SET} gave_back_at = clock_timestamp() WHERE name = %s", [name])


async def begin_repair(db: Connection, name: str) -> None:
    """Before declaring what was missing, so that a crash cannot hide that it was."""
    await db.execute(f"{_SET} repair_until = 'infinity' WHERE name = %s", [name])


async def is_declaring(db: Connection) -> bool:
    """Whether somebody has begun a repair and not requested it, perhaps because of a crash."""
    sql = "SELECT FROM fanline.consumers WHERE repair_until = 'infinity' AND retired_at IS NULL"
    return bool((await db.execute(sql)).rowcount)


async def request_repair(db: Connection, name: str, *, only_if_begun: bool = False) -> None:
    """The relay resends what was published until now and is not in the inbox."""
    where = "WHERE name = %s AND (NOT %s OR repair_until = 'infinity')"
    await db.execute(f"{_SET} repair_until = clock_timestamp() {where}", [name, only_if_begun])


async def finish_repair(db: Connection, name: str, until: datetime) -> None:
    """A request that was renewed meanwhile stays."""
    sql = f"{_SET} repair_until = NULL WHERE name = %s AND repair_until = %s"
    await db.execute(sql, [name, until])


def _broadcast(consumer: Consumer) -> bool:
    """Whether any of its handlers takes events that have no target."""
    return any(handler.broadcast for handler in consumer.handlers.values())
