"""The writer of `sources` and `history_requests`: the services and exchanges that are read."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

import msgspec
from psycopg.rows import dict_row

from fanline.event import FROM, MAX_INLINE_BYTES
from fanline.postgres.database import Connection
from fanline.postgres.queries import fetch, fetch_value
from fanline.sources import Source
from fanline.store import outbox

MAX_REQUESTS = 100
"""Of history, in one receipt."""

FRESH_START = "/"
"""With a random text after it, it makes of `stored` an id that no parcel follows yet."""

_SURELY_INLINE = MAX_INLINE_BYTES // 4
"""In characters, of which each may take four bytes."""

_SET = "UPDATE fanline.sources SET"
# The parcels that are under way lack an ordered consumer's new type, and would overtake its events.
_REGISTER = f"""
    INSERT INTO fanline.sources AS known (label, keys) VALUES (%s, %s)
    ON CONFLICT (label) DO UPDATE
    SET keys = ARRAY(SELECT DISTINCT unnest(known.keys || excluded.keys) ORDER BY 1),
        has_news = true, stored = coalesce((
            SELECT split_part(known.stored, '{FRESH_START}', 1) || '{FRESH_START}'
                   || gen_random_uuid()
            FROM fanline.sourced_subscriptions() own
            WHERE own.label = known.label AND ordered AND own.since = now() LIMIT 1), known.stored)
"""
_WANTED = """
    SELECT label, keys, ARRAY(SELECT DISTINCT plain_type FROM fanline.sourced_subscriptions() own
                              WHERE own.label = sources.label ORDER BY 1)
    FROM fanline.sources ORDER BY label
"""
_STORED = f"""
    {_SET} stored = coalesce(%(last)s, stored), stored_at = now(), heard_at = now(), problem = NULL,
        events = events + %(count)s, seen_types = CASE WHEN seen_types @> %(types)s::text[]
            THEN seen_types
            ELSE fanline.subscribed_among(label, seen_types || %(types)s::text[]) END
    WHERE label = %(label)s AND coalesce(stored = %(after)s, true)
"""
# The next receipt's commit waits for the disk, and so for this one. The relay is told directly.
_STORE = f"""
    WITH noted AS ({_STORED} RETURNING
        CASE WHEN NOT %(durable)s THEN set_config('synchronous_commit', 'off', true) END,
        set_config('fanline.has_emitted', 'on', true)),
    added AS ({outbox.INSERT_RECEIVED} AND EXISTS (TABLE noted))
    SELECT EXISTS (TABLE noted)
"""
# A source that does not answer is asked often at first, since two services that start together
# take a few turns to meet.
_BEGIN_RECEIPT = f"""
    {_SET} asked_at = now(), has_news = false
    FROM (SELECT (heard_at >= asked_at) IS TRUE AS has_answered FROM fanline.sources
          WHERE label = %(label)s) before
    WHERE label = %(label)s AND (%(at_once)s OR has_news OR now() > asked_at + CASE
        WHEN NOT has_answered THEN least(5, %(age)s / 10)
        WHEN stored_at > asked_at - interval '1 second' THEN 2 ELSE 5 END * interval '1 second')
    RETURNING stored, (stored_at > now() - interval '1 second') IS NOT TRUE, has_answered, now()
"""
_TYPES = """
    SELECT plain_type, min(since), bool_or(ordered) FROM fanline.sourced_subscriptions()
    WHERE label = %s GROUP BY 1
"""
_REQUESTS = f"""
    SELECT id, consumer, event_type AS type, since, until FROM fanline.history_requests
    WHERE source = %s ORDER BY since, id LIMIT {MAX_REQUESTS}
"""
_ANSWERED = f"""
    WITH served AS (
        DELETE FROM fanline.history_requests WHERE source = %(label)s AND id = ANY(%(served)s))
    {_SET} heard_at = now(), problem = NULL, refused = %(refused)s, waiting = %(waiting)s
    WHERE label = %(label)s
"""
# What came after the consumer subscribed was sent unasked, and its inbox may have forgotten that.
_OF_HISTORY = f"""
    SELECT label, consumer, plain_type, %(since)s::timestamptz, until
    FROM fanline.sourced_subscriptions(),
         least(%(until)s::timestamptz, CASE WHEN NOT %(reprocess)s THEN since END) AS until
    WHERE consumer = %(name)s AND plain_type || '{FROM}' || label = ANY(%(types)s)
      AND NOT starts_with(label, 'exchange ') AND %(since)s < until
"""
_ASK_FOR_HISTORY = f"""
    WITH asked AS (
        INSERT INTO fanline.history_requests (source, consumer, event_type, since, until)
        {_OF_HISTORY} RETURNING source)
    {_SET} has_news = true WHERE label IN (TABLE asked)
"""
_ORDERED_HISTORY = f"""
    SELECT coalesce(json_object_agg(plain_type || '{FROM}' || label, since), '{{}}')::text
    FROM fanline.sourced_subscriptions()
    WHERE consumer = %(name)s AND ordered AND NOT %(reprocess)s
      AND NOT starts_with(label, 'exchange ')
"""
_FORGET = """
    DELETE FROM fanline.sources
    WHERE label = %s AND label NOT IN (SELECT label FROM fanline.sourced_subscriptions())
"""


@dataclass(frozen=True)
class Wanted:
    source: Source
    keys: list[str]
    types: list[str]
    """None are left once its consumers have retired."""


class Standing(NamedTuple):
    """What a receipt says."""

    stored: str
    is_quiet: bool
    has_answered: bool
    now: datetime
    types: dict[str, datetime]
    ordered: bool
    history: list[dict[str, Any]]


async def register(db: Connection, sources: Mapping[Source, Collection[str]]) -> None:
    for source, keys in sorted(sources.items()):
        await db.execute(_REGISTER, [source.label, sorted(keys)])


async def wanted(db: Connection) -> list[Wanted]:
    return [Wanted(Source.labelled(label), *rest) for label, *rest in await fetch(db, _WANTED)]


async def last_stored(db: Connection, source: Source) -> str:
    query = "SELECT min(stored) FROM fanline.sources WHERE label = %s"
    return str(await fetch_value(db, query, [source.label]))


async def note_stored(
    db: Connection,
    source: Source,
    events: int,
    types: Collection[str],
    *,
    after: str | None = None,
    last: str | None = None,
) -> bool:
    """Call it in the transaction that stores them. False if `after` is not the last parcel."""
    values = {"label": source.label, "count": events, "types": [*types]}
    return bool((await db.execute(_STORED, values | {"after": after, "last": last})).rowcount)


async def store(
    db: Connection,
    source: Source,
    events: Sequence[Any],
    types: Collection[str],
    *,
    after: str,
    last: str,
) -> bool:
    """`note_stored`, and the events into the outbox, in one statement."""
    values = {"label": source.label, "count": len(events), "types": [*types]}
    values |= {"events": msgspec.json.encode(events), "after": after, "last": last}
    # Its message would name a number or a row, which must outlast a crash or a failover.
    values["durable"] = any(each.key or len(each.data) > _SURELY_INLINE for each in events)
    return bool(await fetch_value(db, _STORE, values))


async def begin_receipt(
    db: Connection, source: Source, *, at_once: bool, age: float
) -> Standing | None:
    """None unless one is due. `age` is for how many seconds the caller has been reading."""
    label = source.label
    for row in await fetch(db, _BEGIN_RECEIPT, {"label": label, "at_once": at_once, "age": age}):
        types = await fetch(db, _TYPES, [label])
        requests = await db.cursor(row_factory=dict_row).execute(_REQUESTS, [label])
        stored, is_quiet, has_answered, now = row
        wants = {name: since for name, since, _ in types}, any(each[2] for each in types)
        return Standing(stored, is_quiet, has_answered, now, *wants, await requests.fetchall())
    return None


async def note_answer(
    db: Connection, source: Source, *, refused: list[str], served: list[str], waiting: int
) -> None:
    values = {"label": source.label, "refused": refused, "served": served, "waiting": waiting}
    await db.execute(_ANSWERED, values)


async def note_problem(db: Connection, source: Source, problem: str | None) -> None:
    sql = f"{_SET} problem = %s, asked_at = now() WHERE label = %s"
    await db.execute(sql, [problem, source.label])


async def bound_keys(db: Connection, source: Source) -> list[str]:
    rows = await fetch(
        db, "SELECT unnest(bound) FROM fanline.sources WHERE label = %s", [source.label]
    )
    return [key for (key,) in rows]


async def note_bound(db: Connection, source: Source, keys: list[str]) -> None:
    sql = f"{_SET} bound = %s, problem = NULL, asked_at = now(), heard_at = now() WHERE label = %s"
    await db.execute(sql, [keys, source.label])


async def ask_for_history(db: Connection, rewind: Mapping[str, Any], *, dry_run: bool) -> list[str]:
    """The services that are asked. `rewind` has `name`, `types`, `since`, `until`, `reprocess`."""
    services = sorted({label for label, *_ in await fetch(db, _OF_HISTORY, rewind)})
    if services and not dry_run:
        await db.execute(_ASK_FOR_HISTORY, rewind)
    return services


async def ordered_history(db: Connection, rewind: Mapping[str, Any]) -> str:
    """By type, as JSON, until when a rewind must leave events to their source.

    The local log has only the types that other consumers took, and those would overtake the rest.
    """
    return str(await fetch_value(db, _ORDERED_HISTORY, rewind))


async def forget(db: Connection, source: Source) -> bool:
    """Unless it has a subscription again. Until the commit, nobody can register it."""
    await db.execute("SELECT FROM fanline.sources WHERE label = %s FOR UPDATE", [source.label])
    return bool((await db.execute(_FORGET, [source.label])).rowcount)
