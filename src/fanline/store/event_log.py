"""The writer of `event_log`, with the functions in `event_log.sql`: a row for each publish."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import datetime
from typing import NamedTuple, cast

from fanline.postgres.arrays import array_literal
from fanline.postgres.database import Connection
from fanline.postgres.queries import fetch_by_index, fetch_value
from fanline.postgres.scripts import run_script
from fanline.store import packs
from fanline.store.expiry import walking

PUBLISHING_LOCK = "hashtext('fanline'), hashtext('publishing')"
"""The advisory lock that every open pass of a relay shares."""

_MOVE = "SELECT fanline.move_to_log(%(places)s)"
_TRY_MOVE = f"SAVEPOINT unmoved; SET CONSTRAINTS ALL IMMEDIATE; {_MOVE}; ROLLBACK TO unmoved"
# A row's `published_at` is when its pass began, so a pass that is open holds this back.
_LOGGED_UNTIL = f"""
    SELECT least(now(), min(coalesce(xact_start, now() - interval '2 minutes')))
           - interval '1 microsecond'
    FROM pg_locks LEFT JOIN pg_stat_activity USING (pid)
    WHERE locktype = 'advisory' AND (classid::int, objid::int) = ({PUBLISHING_LOCK})
      AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
"""
# The planner expects next to nothing to be outstanding, and the outbox has no index on the
# event's id. Left alone, it would scan the whole outbox once for each outstanding event.
BY_HASHING = "SET LOCAL enable_nestloop = off; SET LOCAL jit = off; SET LOCAL work_mem = '64MB'"
# Stricter than `fanline.outstanding`: a row also stays while its event is dead or back in the
# outbox, since a message in a queue may still refer to this row for its payload. A done
# event's row stays until the lane has passed it, since its message may be a copy. Another
# service's stays until that has stored all up to it.
_EXPIRE = """
    WITH met AS MATERIALIZED (
        SELECT ctid AS place, published_at, id, event_id, event_type, target, vip
        FROM fanline.event_log
        WHERE (published_at, id) > (%(at)s::timestamptz, %(id)s) AND published_at < %(cutoff)s
        ORDER BY published_at, id LIMIT %(rows)s
    ), kept AS MATERIALIZED (
        SELECT event_type, min(oldest) AS since
        FROM (SELECT name, fanline.oldest_unstored(name) AS oldest
              FROM fanline.subscribers OFFSET 0) subscribed
        JOIN fanline.subscriber_types ON subscriber = name AND flowing GROUP BY 1
    ), wanted AS MATERIALIZED (
        SELECT consumer, event_type, since, vip, passed_at
        FROM fanline.subscriptions JOIN fanline.consumers ON name = consumer AND retired_at IS NULL
        CROSS JOIN (VALUES (true), (false)) AS lane (vip)
        LEFT JOIN fanline.watermarks USING (consumer, vip)
    ), removed AS (
        DELETE FROM fanline.event_log WHERE ctid = ANY(ARRAY(
            SELECT place FROM met LEFT JOIN kept USING (event_type)
            WHERE (target IS NULL AND published_at >= kept.since) IS NOT TRUE
            EXCEPT
            SELECT place FROM met JOIN wanted USING (event_type, vip)
            WHERE coalesce(target = consumer, published_at >= since)
              AND NOT (coalesce(passed_at > published_at, false) AND EXISTS (
                  SELECT FROM fanline.inbox
                  WHERE consumer = wanted.consumer AND event_id = met.event_id OFFSET 0))))
        RETURNING 1
    )
    SELECT (SELECT count(*) FROM removed), (
        SELECT json_build_array(published_at, id) FROM met
        ORDER BY published_at, id OFFSET %(rows)s - 1)
"""
_HAS_BACKLOG = """
    SELECT count(*) = 1000 AND min(published_at - occurred_at) > interval '1 second' FROM (
        SELECT published_at, occurred_at FROM fanline.event_log
        WHERE published_at > statement_timestamp() - interval '1 second'
        ORDER BY published_at DESC, id DESC LIMIT 1000) latest
"""
expire = walking(_EXPIRE, at="-infinity", id=0)


class Position(NamedTuple):
    """The key of a row. With the id `MAX_BIGINT` it lies after all rows of that time."""

    published_at: datetime
    id: int


async def move_and_commit(db: Connection, places: list[str], sent: list[packs.Sent]) -> None:
    """Moves the claimed outbox rows with these ctids to the log, in one round trip."""
    script = f"{_MOVE}; {packs.ADD if sent else ''}; COMMIT"
    await run_script(db, script, {"places": array_literal(places), "packs": packs.rows(sent)})


async def try_move(db: Connection, places: list[str]) -> None:
    """Raises what the move would raise, and changes nothing."""
    await run_script(db, _TRY_MOVE, {"places": array_literal(places)})


async def is_taking_backlog(db: Connection) -> bool:
    """Whether the last second has brought a thousand events that each had waited longer."""
    return cast(bool, (await fetch_by_index(db, _HAS_BACKLOG, {}))[0][0])


async def logged_until(db: Connection) -> datetime:
    """Every pass that began by this time has ended."""
    return cast(datetime, await fetch_value(db, _LOGGED_UNTIL))


@asynccontextmanager
async def linear_snapshot(db: Connection) -> AsyncIterator[None]:
    """The transaction for statements on `fanline.outstanding`: each reads each table once."""
    async with db.transaction():
        await db.execute(f"SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; {BY_HASHING}")
        yield
