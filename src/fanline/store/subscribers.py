"""The writer of `subscribers` and `subscriber_types`: the services that get this one's events."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from datetime import datetime
from typing import Any

from fanline.postgres.database import Connection
from fanline.postgres.queries import UNLESS_FROZEN, clock, fetch, read_committed
from fanline.store import event_log, parcels, unsubscribed
from fanline.store.sources import FRESH_START

MAX_SUBSCRIBERS = 500
# A parcel that is younger may still be on its way.
_IN_THE_POST = "interval '2 seconds'"

_SET = "UPDATE fanline.subscribers SET"
_HEARD = f"""
    INSERT INTO fanline.subscribers (name, ordered, last_parcel)
    SELECT %(name)s, %(ordered)s, %(stored)s
    WHERE (SELECT count(*) FROM fanline.subscribers WHERE name <> %(name)s) < {MAX_SUBSCRIBERS}
    ON CONFLICT (name) DO UPDATE SET heard_at = now(), ordered = excluded.ordered, removed_at = NULL
"""
# Like a consumer, a type's first subscriber is owed the last hour of what nobody subscribed to.
_SUBSCRIBE = """
    WITH new AS (
        SELECT *
        FROM unnest(%(types)s::text[], %(times)s::timestamptz[]) AS given (event_type, since)
        WHERE event_type NOT IN (
            SELECT event_type FROM fanline.subscriber_types WHERE subscriber = %(name)s)
    )
    INSERT INTO fanline.subscriber_types (subscriber, event_type, since, flowing, fill_from)
    SELECT %(name)s, event_type, owed_since, false, owed_since
    FROM new LEFT JOIN fanline.unsubscribed USING (event_type),
    least(since, CASE WHEN first_at < since THEN greatest(first_at, since - '1 hour'::interval) END)
        AS owed_since
"""
_UNSUBSCRIBE = """
    DELETE FROM fanline.subscriber_types
    WHERE subscriber = %(name)s AND event_type <> ALL(%(types)s)
"""
_TYPES = "SELECT event_type, flowing FROM fanline.subscriber_types WHERE subscriber = %(name)s"
# A type that stops notes how far it had got, and goes on from there if it flows again.
_LET_FLOW = """
    UPDATE fanline.subscriber_types SET flowing = NOT flowing, fill_from = coalesce(
        fill_from, greatest(since, least(fanline.oldest_unstored(subscriber), %(logged_until)s)))
    WHERE subscriber = %(name)s AND flowing <> (event_type = ANY(%(allowed)s))
"""
_STORED_UNTIL = """
    SELECT CASE WHEN {last_parcel} = %(stored)s THEN last_cut_at ELSE (
        SELECT cut_at - interval '1 microsecond' FROM fanline.parcels
        WHERE subscriber = %(name)s AND {after} = %(stored)s ORDER BY cut_at DESC LIMIT 1) END
    FROM fanline.subscribers WHERE name = %(name)s
"""
_AS_NAMED = _STORED_UNTIL.format(last_parcel="last_parcel", after="after")
_IN_ANY_START = _STORED_UNTIL.format(
    **{column: f"split_part({column}, '{FRESH_START}', 1)" for column in ("last_parcel", "after")}
)
_MOVE = f"""
    {_SET} (stored_until, events_out, bytes_out) = (
        SELECT %(until)s::timestamptz, coalesce(sum(cardinality(ids)), 0), coalesce(sum(bytes), 0)
        FROM fanline.parcels WHERE subscriber = %(name)s AND cut_at > %(until)s)
    WHERE name = %(name)s AND (stored_until < %(until)s OR stored_until > %(until)s AND %(idle)s)
"""
_NOTHING_OUT = "stored_until = last_cut_at, events_out = 0, bytes_out = 0"
_FOLLOW = f"{_SET} {_NOTHING_OUT}, last_parcel = %(stored)s WHERE name = %(name)s"
_RESEND = f"""
    {_SET} resent_at = now() WHERE name = %(name)s AND resent_at < now() - 2 * {_IN_THE_POST}
    AND EXISTS (SELECT FROM {parcels.UNSTORED} AND cut_at < now() - {_IN_THE_POST})
    RETURNING stored_until, last_cut_at
"""
_FLOWING = """fanline.event_log JOIN fanline.subscriber_types USING (event_type)
    WHERE subscriber = %(name)s AND flowing AND target IS NULL"""
_HISTORY = parcels.ADD.format(
    rows=f"""SELECT *, %(consumer)s::text AS consumer FROM {_FLOWING}
             AND event_type = %(type)s AND published_at BETWEEN %(since)s AND %(until)s"""
)
_FILL = parcels.ADD.format(
    rows=f"""SELECT *, '' AS consumer FROM {_FLOWING} AND event_type = ANY(%(types)s)
             AND published_at >= fill_from AND published_at >= %(since)s"""
)
_TO_FILL = """
    SELECT min(fill_from), array_agg(event_type) FROM fanline.subscriber_types
    WHERE subscriber = %(name)s AND flowing AND fill_from IS NOT NULL HAVING count(*) > 0
"""
_FILLED = """
    UPDATE fanline.subscriber_types SET fill_from = NULL
    WHERE subscriber = %(name)s AND flowing AND event_type = ANY(%(types)s)
"""
_REMOVE = (
    f"{_SET} {_NOTHING_OUT}, removed_at = now(), last_parcel = gen_random_uuid() WHERE name = %s"
)
_WAITING = f"""
    SELECT events_out + (SELECT count(*) FROM (
        SELECT FROM fanline.unsent WHERE subscriber = name LIMIT {parcels.EXACT_ROWS}) counted)
    FROM fanline.subscribers WHERE name = %s
"""


async def active(db: Connection) -> list[str]:
    rows = await fetch(db, "SELECT name FROM fanline.subscribers WHERE removed_at IS NULL")
    return [name for (name,) in rows]


@asynccontextmanager
async def locked(db: Connection, name: str) -> AsyncIterator[None]:
    """A transaction in which no parcel is cut for it. The timeout frees a frozen relay's lock."""
    async with read_committed(db, UNLESS_FROZEN):
        await db.execute("SELECT FROM fanline.subscribers WHERE name = %s FOR UPDATE", [name])
        yield


async def subscribe(
    db: Connection,
    name: str,
    types: Mapping[str, datetime],
    *,
    ordered: bool,
    stored: str,
) -> bool:
    """Makes these its types, each owed from that time if it is new. False if there are too many."""
    where = {"name": name, "types": [*types], "times": [*types.values()]}
    if not (await db.execute(_HEARD, where | {"ordered": ordered, "stored": stored})).rowcount:
        return False
    await db.execute(_SUBSCRIBE, where)
    if (await db.execute(_UNSUBSCRIBE, where)).rowcount:
        await db.execute(parcels.DROP_STOPPED, where, prepare=False)
    if not types:
        await db.execute("DELETE FROM fanline.subscribers WHERE name = %s", [name])
    return True


async def let_flow(db: Connection, name: str, may_leave: Callable[[str], bool]) -> None:
    """Starts the types that may leave, and stops the others."""
    flowing = dict(await fetch(db, _TYPES, {"name": name}))
    if any(is_flowing != may_leave(each) for each, is_flowing in flowing.items()):
        where: dict[str, Any] = {"name": name, "allowed": list(filter(may_leave, flowing))}
        await db.execute(_LET_FLOW, where | {"logged_until": await event_log.logged_until(db)})
        await db.execute(parcels.DROP_STOPPED, where, prepare=False)
        await db.execute(unsubscribed.END, where)


async def note_stored(
    db: Connection, name: str, stored: str, *, idle: bool
) -> tuple[datetime, datetime] | None:
    """Takes a receipt. Returns between which times the parcels were cut that must go again.

    Only one of an idle subscriber can move it back, as after a restore, or name an unknown parcel.
    What it has not confirmed is then cut anew to follow that one, and its inboxes skip what it has.
    The same happens at once when it has a fresh start.
    """
    where: dict[str, Any] = {"name": name, "stored": stored, "idle": idle}
    last, is_fresh_start, _ = stored.partition(FRESH_START)
    if not await _confirm(db, _AS_NAMED, where) and (idle or is_fresh_start):
        await _confirm(db, _IN_ANY_START, where | {"stored": last})
        for statement in (parcels.TAKE_BACK, parcels.DROP_UNSTORED, _FOLLOW):
            await db.execute(statement, where, prepare=False)
    return next(iter(await fetch(db, _RESEND, where, prepare=False)), None) if idle else None


async def _confirm(db: Connection, query: str, where: dict[str, Any]) -> bool:
    """Returns whether the parcel is known."""
    for (until,) in await fetch(db, query, where, prepare=False):
        if until is not None:
            await db.execute(_MOVE, where | {"until": until}, prepare=False)
            return True
    return False


async def serve_history(db: Connection, name: str, requests: Sequence[Mapping[str, Any]]) -> None:
    """Each has `id`, `consumer`, `type`, `since` and `until`, and is served once."""
    for (served,) in await fetch(
        db, "SELECT served FROM fanline.subscribers WHERE name = %s", [name]
    ):
        for request in requests:
            if request["id"] not in served:
                await db.execute(_HISTORY, {**request, "name": name}, prepare=False)
        if served != (ids := [request["id"] for request in requests]):
            await db.execute(f"{_SET} served = %s WHERE name = %s", [ids, name])


async def fill_in(db: Connection, name: str) -> None:
    """Adds what was logged before its new types flowed. Call it once they are committed."""
    for since, types in await fetch(db, _TO_FILL, {"name": name}):
        # A pass that is open may not have seen them.
        committed = await clock(db)
        while await event_log.logged_until(db) < committed:
            await asyncio.sleep(0.02)
        where = {"name": name, "since": since, "types": types}
        async with locked(db, name):
            await db.execute(_FILL, where, prepare=False)
            await db.execute(_FILLED, where)


async def waiting(db: Connection, name: str) -> int:
    """The events that it has not confirmed. Those in no parcel count up to `EXACT_ROWS`."""
    return next((int(count) for (count,) in await fetch(db, _WAITING, [name], prepare=False)), 0)


async def remove(db: Connection, name: str) -> None:
    """The row stays, so that one which comes back goes on where it was, if the log allows."""
    async with locked(db, name):
        await let_flow(db, name, lambda _: False)
        await db.execute(parcels.DROP_UNSTORED, {"name": name})
        await db.execute(_REMOVE, [name])
