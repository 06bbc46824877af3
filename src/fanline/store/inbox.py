"""The writer of `inbox`, which has a row for each event that a consumer is done with.

Ids travel as a JSON array, which costs a fraction of any driver's adaptation of a list.
"""

from collections.abc import Mapping, Sequence
from datetime import datetime
from itertools import chain
from typing import Any

import msgspec

from fanline.postgres.database import Connection
from fanline.postgres.queries import fetch, fetch_value
from fanline.store import expiry

STEP_PAGES = 10_000

_ROWS = "%(consumer)s, %(ids)s, %(type)s, %(other_types)s"
OPEN_BATCH = f"SELECT fanline.open_batch({_ROWS}, %(idle_limit)s)"
"""Adds `rows(...)` in a handler's transaction, and returns the ids that were there already."""
CLOSE_BATCH = "CLOSE fanline_guard"

# In the workers' order, so that the two cannot deadlock. If a worker was first, the event is done.
DISCARD = """
    INSERT INTO fanline.inbox (consumer, event_id, event_type, discarded)
    SELECT consumer, event_id, event_type, true FROM barred ORDER BY consumer, event_id
    ON CONFLICT DO NOTHING
"""
"""For a statement that has `barred (consumer, event_id, event_type)`."""
FREE_IDS = """
    DELETE FROM fanline.inbox USING replayed
    WHERE (inbox.consumer, inbox.event_id) = (replayed.consumer, replayed.event_id)
      AND discarded AND inbox.event_type <> replayed.event_type
    RETURNING inbox.*
"""
"""Takes the ids of `replayed` away from discarded events of another type."""

_FORGET = "DELETE FROM fanline.inbox WHERE consumer = %s AND event_id = ANY(%s) AND done_at < %s"
# Lateral, so that a plan made for an empty inbox still uses the key when it has millions of rows.
# For a row without a type, the log tells which one came first.
_FIND = """
    SELECT id, coalesce(found.event_type, (
        SELECT event_type FROM fanline.event_log log JOIN fanline.subscriptions USING (event_type)
        WHERE event_id = given.id AND consumer = %(consumer)s
          AND coalesce(target, consumer) = consumer
        ORDER BY (published_at, log.id) LIMIT 1))
    FROM json_array_elements_text(%(ids)s::json) AS given (id), LATERAL (
        SELECT event_type FROM fanline.inbox
        WHERE consumer = %(consumer)s AND event_id = given.id LIMIT 1
    ) found
"""
_OUTBOX_PAGES = "SELECT pg_relation_size('fanline.outbox') / current_setting('block_size')::integer"
# The inbox has no index on its age, so this reads its pages in order. A row guards against a
# second effect for as long as anything could send the event again, or a copy may be on its way.
# Another publisher's copy is in no table, so the retention counts from where the lanes have got to.
# `IS TRUE` hashes the step's ids, whatever the planner believes the outbox's size to be.
_EXPIRE = """
    WITH met AS MATERIALIZED (
        SELECT ctid AS place, consumer, event_id, done_at FROM fanline.inbox
        WHERE ctid > %(after)s::tid AND ctid < %(before)s::tid AND done_at < %(cutoff)s
        LIMIT %(rows)s
    ), reached AS MATERIALIZED (
        SELECT name AS consumer,
               min(coalesce(passed_at, 'epoch')) - (now() - %(cutoff)s) AS cutoff
        FROM fanline.consumers LEFT JOIN fanline.watermarks ON consumer = name
        WHERE retired_at IS NULL GROUP BY name
    ), old AS MATERIALIZED (
        SELECT place, consumer, event_id FROM met LEFT JOIN reached USING (consumer)
        WHERE (done_at >= cutoff) IS NOT TRUE
    ), unnamed AS MATERIALIZED (
        SELECT event_id FROM old EXCEPT (
            SELECT event_id FROM fanline.event_log
            WHERE event_id = ANY(ARRAY(SELECT event_id FROM old))
            UNION ALL
            SELECT event_id FROM fanline.dead_letters
            WHERE event_id = ANY(ARRAY(SELECT event_id FROM old))
            UNION ALL
            SELECT event_id FROM fanline.outbox
            WHERE EXISTS (TABLE old) AND (event_id IN (SELECT event_id FROM old)) IS TRUE)
    ), removed AS (
        DELETE FROM fanline.inbox WHERE ctid = ANY(ARRAY(
            SELECT place FROM old WHERE (event_id IN (TABLE unnamed)) IS TRUE
              AND (consumer, event_id) NOT IN (
                  SELECT consumer, json_array_elements_text(report -> 'held') COLLATE "C"
                  FROM fanline.workers, json_array_elements(answer) report)
              AND NOT EXISTS (
                  SELECT FROM fanline.expected
                  WHERE consumer = old.consumer AND event_id = old.event_id OFFSET 0)
              AND NOT EXISTS (
                  SELECT FROM fanline.held
                  WHERE consumer = old.consumer AND event_id = old.event_id OFFSET 0)))
        RETURNING 1
    )
    SELECT (SELECT count(*) FROM removed), count(*), max(place)::text,
           pg_relation_size('fanline.inbox') / current_setting('block_size')::integer
    FROM met
"""


def rows(consumer: str, ids_by_type: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """The parameters for adding these events. Their ids must be distinct."""
    usual, *others = sorted(ids_by_type, key=lambda event_type: -len(ids_by_type[event_type]))
    return {
        "consumer": consumer,
        "ids": _as_json(list(chain(*ids_by_type.values()))),
        "type": usual,
        "other_types": _as_json({id_: other for other in others for id_ in ids_by_type[other]}),
    }


async def add(db: Connection, consumer: str, ids_by_type: Mapping[str, Sequence[str]]) -> None:
    await db.execute(f"SELECT fanline.add_to_inbox({_ROWS})", rows(consumer, ids_by_type))


async def find(db: Connection, consumer: str, ids: list[str]) -> dict[str, str | None]:
    """The ids that have a row, each with its event's type if that is known."""
    return dict(await fetch(db, _FIND, {"consumer": consumer, "ids": _as_json(ids)}, prepare=False))


async def forget(db: Connection, consumer: str, ids: list[str], done_before: datetime) -> None:
    """Lets these events run again."""
    await db.execute(_FORGET, [consumer, ids, done_before], prepare=False)


async def expire(db: Connection, cutoff: datetime, after: Any) -> expiry.Step:
    # Each step reads the whole outbox, so a large one calls for large steps.
    worthwhile = 2 * await fetch_value(db, _OUTBOX_PAGES)
    after, rows = after or "(0,0)", min(max(worthwhile, expiry.STEP_ROWS), 20 * expiry.STEP_ROWS)
    end_page = int(after[1:].partition(",")[0]) + STEP_PAGES
    where = {"after": after, "before": f"({end_page},0)", "cutoff": cutoff, "rows": rows}
    # A sequential scan may begin in the middle of the table, beside another one.
    await db.execute("SET LOCAL enable_seqscan = off; SET LOCAL work_mem = '64MB'")
    [(removed, met, last, pages)] = await fetch(db, _EXPIRE, where, prepare=False)
    await db.execute("SET LOCAL enable_seqscan TO DEFAULT")
    if met == rows:
        return expiry.Step(removed, last)
    return expiry.Step(removed, where["before"] if end_page < pages else None)


def _as_json(value: object) -> str:
    return msgspec.json.encode(value).decode()
