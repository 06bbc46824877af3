"""The writer of `held`, the events that may not run yet, and of the `gates` that they wait at.

A worker takes rows when their gate lets them through, and lets go of them once they are settled.
The functions are in `held.sql`.
"""

from collections.abc import Iterable, Sequence
from datetime import timedelta
from itertools import repeat
from typing import NamedTuple

import msgspec

from fanline.limits import Limit
from fanline.postgres.arrays import array_literal
from fanline.postgres.database import Connection
from fanline.postgres.queries import fetch, fetch_by_index, fetch_value
from fanline.store import workers
from fanline.store.expiry import old_rows

DROP_CONSUMER = """
    WITH dropped AS (DELETE FROM fanline.gates WHERE consumer = %(name)s)
    DELETE FROM fanline.held WHERE consumer = %(name)s
"""
LOCK_GATES = """
    SELECT FROM fanline.gates WHERE consumer = %(name)s ORDER BY for_key, value, handler FOR UPDATE
"""
DROP_TYPE = "DELETE FROM fanline.held WHERE consumer = %(name)s AND event_type = %(type)s"
RECOUNT = """
    UPDATE fanline.gates SET (events, open_at) = (
        SELECT count(*), CASE WHEN count(*) > 0 THEN now() END FROM fanline.held
        WHERE gate = gates.id AND taken_by IS NULL)
    WHERE consumer = %(name)s
"""
JOIN_GATES = """
    UPDATE fanline.held SET gate = own.id
    FROM fanline.gates given JOIN fanline.gates own USING (for_key, value, handler)
    WHERE gate = given.id AND given.consumer = %(old)s AND own.consumer = %(new)s
"""
"""For a rename: where both names have a gate, the new one's gets all the rows."""
OPEN_LIMIT = """
    UPDATE fanline.gates SET open_at = least(open_at, now()) WHERE events > 0 AND id = ANY(ARRAY(
        SELECT id FROM fanline.gates WHERE consumer = %(name)s AND handler = %(handler)s
        AND NOT for_key AND %(value)s IN ('', value) ORDER BY value FOR UPDATE))
"""
END_PAUSE = """
    UPDATE fanline.gates SET paused_until = NULL WHERE id = ANY(ARRAY(
        SELECT id FROM fanline.gates WHERE consumer = %(name)s AND handler = %(handler)s
        AND NOT for_key AND %(value)s IN ('', value) ORDER BY value FOR UPDATE))
      AND paused_until > now()
"""
AGE = """
    UPDATE fanline.gates SET open_at = open_at - %(by)s, last_slot = last_slot - %(by)s,
        paused_until = paused_until - %(by)s
    WHERE NOT for_key
"""
"""For a test's clock."""
# An empty gate still knows when its rate allows the next start, which is at most a day later.
expire_gates = old_rows(
    "gates",
    """events = 0 AND greatest(since, last_slot, paused_until) < %(cutoff)s AND NOT EXISTS (
        SELECT FROM fanline.held WHERE gate = gates.id AND taken_by IS NOT NULL OFFSET 0)""",
    keep_at_least=timedelta(days=2),
)

_HOLD = """
    SELECT fanline.hold(%s, %s, %s, %s, %b::text[], %b::bigint[], %b::text[], %b::text[],
                        %b::boolean[], %b::text[]::json[], %b::bytea[])
"""
_TAKEN = "id, gate, rank, vip, redelivered, headers::text, body"
# If it is lost in a crash, the rows are back in their line.
_TAKE_BY_KEY = f"""
    SELECT {_TAKEN}, '', NULL::float FROM set_config('synchronous_commit', 'off', true),
    fanline.take_by_key(%s, %s, %s, %s, %s, %s, %s) ORDER BY rank
"""
_TAKE_BY_LIMIT = f"""
    SELECT {_TAKEN}, of_value, extract(epoch FROM slot - statement_timestamp())::float
    FROM (SELECT (taken).*, of_value, slot FROM fanline.take_by_limit(
        %s, %s, %s, %s, %s, %s, %s::text[], %s::float * interval '1 second', %s)) taken
    ORDER BY slot
"""
_LET_GO = """
    SELECT fanline.let_go(%s, %s::bigint[], %s::bigint[], %s::boolean[], %s),
           set_config('synchronous_commit', 'off', true)
"""
_STRAYS = f"""
    SELECT taken_by, array_agg(gate), array_agg(id),
           (SELECT NOT for_key AND handler = ANY (%(external)s::text[]) FROM fanline.gates
            WHERE gates.id = gate) IS TRUE AS may_be_calls
    FROM fanline.held WHERE taken_by IS NOT NULL AND (consumer = %(name)s) IS TRUE AND CASE
        WHEN taken_by = %(worker)s THEN id <> ALL (%(own)s::bigint[])
        ELSE %(dead)s
         AND taken_by NOT IN (SELECT id FROM fanline.workers WHERE {workers.MAY_BE_AT_WORK}) END
    GROUP BY taken_by, may_be_calls
"""
_REOPEN = """
    UPDATE fanline.gates SET open_at = now() WHERE id = ANY(ARRAY(
        SELECT id FROM fanline.gates
        WHERE consumer = %(name)s AND handler = %(handler)s AND NOT for_key AND open_at > now()
          AND spacing > coalesce(%(spacing)s::float, 0) * interval '1 second'
          AND (paused_until >= open_at) IS NOT TRUE AND NOT EXISTS (
              SELECT FROM fanline.limit_overrides WHERE consumer = %(name)s
              AND handler = ANY(%(types)s) AND value IN ('', gates.value) AND spacing IS NOT NULL)
        FOR UPDATE SKIP LOCKED))
"""
_REMOVE = """
    SELECT DISTINCT ON (event_id, event_type) event_id, vip, headers::text, body
    FROM fanline.remove_held(%s, %s::text[], false) ORDER BY event_id, event_type, id DESC
"""
_PAUSE = """
    UPDATE fanline.gates SET paused_until = greatest(paused_until, now() + %s * interval '1 second')
    WHERE id = %s
"""
# If a late call had the gate's last slots, they move to now. If not, it gets the next ones.
_BOOK = """
    UPDATE fanline.gates SET last_slot = CASE
        WHEN %(unused_since)s::float IS NOT NULL
         AND last_slot < now() - (%(unused_since)s - 0.05) * interval '1 second' THEN now()
        ELSE greatest(now() - spacing, last_slot) + spacing * %(events)s END
    WHERE id = %(gate)s AND (last_slot + spacing < now() + interval '1 second'
        OR last_slot < now() - (%(unused_since)s - 0.05) * interval '1 second')
    RETURNING coalesce(extract(epoch FROM last_slot - now())::float, 0)
"""


class Row(NamedTuple):
    """An event that is to be held."""

    value: str
    rank: int
    event_id: str
    event_type: str
    vip: bool
    headers: str
    body: bytes


class Taker(NamedTuple):
    consumer: str
    handler: str
    worker: str
    room: int
    bytes: int


class Strays(NamedTuple):
    taker: str
    gates: list[int]
    ids: list[int]
    may_be_calls: bool
    """Whether they passed an external handler's limit, and so count as running."""


class Terms(NamedTuple):
    """A handler's limits as this worker's code has them. Without any, no override counts."""

    event_types: list[str]
    """Those under which an operator's overrides may be stored."""
    spacing: float | None = None
    max_running: int | None = None


class Taken(NamedTuple):
    id: int
    gate: int
    rank: int
    vip: bool
    redelivered: bool
    headers: str
    body: bytes
    value: str
    """Of `per`."""
    start_in: float | None
    """Under a rate, the seconds from the request until its slot."""


class NextGate(msgspec.Struct, array_like=True):
    handler: str
    for_key: bool
    opens_in: float
    is_subscribed: bool


decode_next_gates = msgspec.json.Decoder(list[NextGate]).decode


async def add(
    db: Connection,
    consumer: str,
    handler: str,
    for_key: bool,
    limit: Limit | None,
    rows: Sequence[Row],
) -> None:
    why = limit and ("rate" if limit.rate else limit.max_running and "max_running")
    await db.execute(
        _HOLD,
        [
            consumer,
            handler,
            for_key,
            "key" if for_key else why,
            *map(list, zip(*rows, strict=True)),
        ],
    )


async def take_by_key(db: Connection, taker: Taker, depth: int, *, is_ordered: bool) -> list[Taken]:
    """At most `depth` events of each key."""
    rows = await fetch(db, _TAKE_BY_KEY, [*taker, depth, is_ordered], binary=True)
    return [Taken(*row) for row in rows]


async def take_by_limit(
    db: Connection, taker: Taker, terms: Terms, *, in_batches: bool
) -> list[Taken]:
    rows = await fetch(db, _TAKE_BY_LIMIT, [*taker, in_batches, *terms], binary=True)
    return [Taken(*row) for row in rows]


async def let_go(
    db: Connection, worker: str, rows: Iterable[tuple[int, int, bool]], *, has_died: bool = False
) -> None:
    """A row is its gate, its id, and whether it is settled. If not, it returns to its line."""
    await db.execute(_LET_GO, [worker, *map(array_literal, zip(*rows, strict=True)), has_died])


async def strays(
    db: Connection,
    consumer: str,
    worker: str,
    own: list[int],
    external_handlers: list[str],
    *,
    of_the_dead: bool,
) -> list[Strays]:
    """This worker's rows that it does not know of, and those of the dead."""
    where = {"name": consumer, "worker": worker, "own": array_literal(own), "dead": of_the_dead}
    rows = await fetch_by_index(db, _STRAYS, where | {"external": external_handlers})
    return [Strays(*row) for row in rows]


async def put_back(db: Connection, strays: Strays, *, has_died: bool) -> None:
    await let_go(db, strays.taker, zip(strays.gates, strays.ids, repeat(False)), has_died=has_died)


async def next_gates(db: Connection, consumer: str) -> list[NextGate]:
    return decode_next_gates(
        await fetch_value(db, "SELECT fanline.next_gates(%s)::text", [consumer])
    )


async def reopen(db: Connection, consumer: str, handler: str, terms: Terms) -> None:
    """Opens the gates that were closed under a slower rate, by the code before a deploy."""
    own = {"types": terms.event_types, "spacing": terms.spacing}
    await db.execute(_REOPEN, {"name": consumer, "handler": handler, **own}, prepare=False)


async def pause(db: Connection, gate: int, seconds: float) -> None:
    await db.execute(_PAUSE, [seconds, gate], prepare=False)


async def end_pause(db: Connection, consumer: str, handler: str, value: str) -> None:
    gates = {"name": consumer, "handler": handler, "value": value}
    if (await db.execute(END_PAUSE, gates, prepare=False)).rowcount:
        await db.execute(OPEN_LIMIT, gates, prepare=False)


async def remove(
    db: Connection, consumer: str, ids: Sequence[str]
) -> list[tuple[str, bool, str, bytes]]:
    """Takes events out of their lines, and returns each one's id, `vip`, headers and body."""
    return await fetch(db, _REMOVE, [consumer, ids], binary=True)


async def book(db: Connection, gate: int, events: int, unused_since: float | None) -> float | None:
    """The seconds until new slots for taken events have come. None if that would take too long.

    `unused_since` is how long ago the last of their own slots was, unless they have used those.
    """
    where = {"gate": gate, "events": events, "unused_since": unused_since}
    return next((wait for (wait,) in await fetch(db, _BOOK, where, prepare=False)), None)
