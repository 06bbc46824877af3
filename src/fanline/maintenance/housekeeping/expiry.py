"""Removes old rows: one function for each table, which does one bounded step.

Their statements are unprepared, since a plan made for an empty table would scan a full one.
"""

from datetime import datetime, timedelta
from typing import Any

from fanline import dead_letters
from fanline.maintenance.housekeeping.lanes import note_how_far_lanes_are
from fanline.postgres import database
from fanline.postgres.database import Connection
from fanline.settings import Settings
from fanline.store import expiry
from fanline.store.expiry import Expiry as Expiry
from fanline.store.expiry import Step, until_none_left
from fanline.store.expiry import deleting as deleting

STEP_PAGES = 10_000

# Stricter than `fanline.outstanding`: a row also stays while its event is dead or back in the
# outbox, since a message in a queue may still refer to this row for its payload. A done
# event's row stays until the lane has passed it, since its message may be a copy.
_EVENT_LOG = """
    WITH met AS MATERIALIZED (
        SELECT ctid AS place, published_at, id, event_id, event_type, target, vip
        FROM fanline.event_log
        WHERE (published_at, id) > (%(at)s::timestamptz, %(id)s) AND published_at < %(cutoff)s
        ORDER BY published_at, id LIMIT %(rows)s
    ), removed AS (
        DELETE FROM fanline.event_log WHERE ctid = ANY(ARRAY(
            SELECT place FROM met WHERE NOT EXISTS (
                SELECT FROM fanline.subscriptions wanted
                JOIN fanline.consumers ON name = wanted.consumer AND retired_at IS NULL
                WHERE wanted.event_type = met.event_type
                  AND coalesce(met.target = wanted.consumer, met.published_at >= wanted.since)
                  AND NOT EXISTS (
                      SELECT FROM fanline.watermarks JOIN fanline.inbox USING (consumer)
                      WHERE consumer = wanted.consumer AND event_id = met.event_id
                        AND vip = met.vip AND passed_at > met.published_at OFFSET 0)
                OFFSET 0)))
        RETURNING 1
    )
    SELECT (SELECT count(*) FROM removed), (
        SELECT json_build_array(published_at, id) FROM met
        ORDER BY published_at, id OFFSET %(rows)s - 1)
"""

# The inbox has no index on its age, so this reads its pages in order. A row guards against a
# second effect for as long as anything could send the event again, or a copy may be on its way.
# Another publisher's copy is in no table, so the retention counts from where the lanes have got to.
# EXCEPT reads the outbox once, whatever the planner believes its size to be.
_INBOX = """
    WITH met AS MATERIALIZED (
        SELECT ctid AS place, consumer, event_id, done_at FROM fanline.inbox
        WHERE ctid > %(after)s::tid AND ctid < %(before)s::tid AND done_at < %(cutoff)s
        LIMIT %(rows)s
    ), reached AS MATERIALIZED (
        SELECT name AS consumer,
               min(coalesce(passed_at, 'epoch')) - (now() - %(cutoff)s) AS cutoff
        FROM fanline.consumers LEFT JOIN fanline.watermarks ON consumer = name
        WHERE retired_at IS NULL GROUP BY name
    ), forgotten AS MATERIALIZED (
        SELECT place, event_id FROM met LEFT JOIN reached USING (consumer)
        WHERE (done_at >= cutoff) IS NOT TRUE
          AND (consumer, event_id) NOT IN (
              SELECT consumer, json_array_elements_text(report -> 'held') COLLATE "C"
              FROM fanline.workers, json_array_elements(answer) report)
          AND NOT EXISTS (
              SELECT FROM fanline.expected
              WHERE consumer = met.consumer AND event_id = met.event_id OFFSET 0)
          AND NOT EXISTS (
              SELECT FROM fanline.held
              WHERE consumer = met.consumer AND event_id = met.event_id OFFSET 0)
          AND NOT EXISTS (SELECT FROM fanline.event_log WHERE event_id = met.event_id OFFSET 0)
          AND NOT EXISTS (SELECT FROM fanline.dead_letters WHERE event_id = met.event_id OFFSET 0)
    ), unsent AS MATERIALIZED (
        SELECT event_id FROM forgotten
        EXCEPT SELECT event_id FROM fanline.outbox WHERE EXISTS (SELECT FROM forgotten)
    ), removed AS (
        DELETE FROM fanline.inbox WHERE ctid = ANY(ARRAY(
            SELECT place FROM forgotten WHERE (event_id IN (SELECT * FROM unsent)) IS TRUE))
        RETURNING 1
    )
    SELECT (SELECT count(*) FROM removed), count(*), max(place)::text,
           pg_relation_size('fanline.inbox') / current_setting('block_size')::integer
    FROM met
"""

_ATTEMPTS = """
    WITH met AS MATERIALIZED (
        SELECT ctid AS place, consumer, event_id, last_at FROM fanline.attempts
        WHERE (consumer, event_id) > (%(consumer)s, %(event_id)s)
        ORDER BY consumer, event_id FETCH FIRST %(rows)s ROWS WITH TIES
    ), removed AS (
        DELETE FROM fanline.attempts WHERE ctid = ANY(ARRAY(
            SELECT place FROM met WHERE last_at < %(cutoff)s AND NOT EXISTS (
                SELECT FROM fanline.event_log WHERE event_id = met.event_id
                UNION ALL SELECT FROM fanline.dead_letters WHERE event_id = met.event_id
                UNION ALL SELECT FROM fanline.inbox
                WHERE consumer = met.consumer AND event_id = met.event_id
                UNION ALL SELECT FROM fanline.expected
                WHERE consumer = met.consumer AND event_id = met.event_id
                UNION ALL SELECT FROM fanline.held
                WHERE consumer = met.consumer AND event_id = met.event_id OFFSET 0)))
        RETURNING 1
    )
    SELECT (SELECT count(*) FROM removed), (
        SELECT json_build_array(consumer, event_id) FROM met
        ORDER BY consumer, event_id OFFSET %(rows)s - 1 LIMIT 1)
"""

_IDEMPOTENCY_KEYS = "SELECT fanline.expire_idempotency_keys(now() - %(cutoff)s, %(rows)s)"

_LETTER_ACTIONS = """
    DELETE FROM fanline.dead_letter_actions WHERE id = ANY(ARRAY(
        SELECT id FROM fanline.dead_letter_actions
        WHERE at < %(cutoff)s
          AND id NOT IN (SELECT DISTINCT unnest(action_ids) FROM fanline.dead_letters)
        LIMIT %(rows)s))
"""
_WITHDRAWN = """
    DELETE FROM fanline.withdrawn WHERE ctid = ANY(ARRAY(
        SELECT ctid FROM fanline.withdrawn WHERE withdrawn_at < %(cutoff)s AND NOT EXISTS (
            SELECT FROM fanline.event_log WHERE event_id = withdrawn.event_id
            UNION ALL SELECT FROM fanline.dead_letters WHERE event_id = withdrawn.event_id OFFSET 0)
        LIMIT %(rows)s))
"""
_REWINDS = """
    DELETE FROM fanline.rewinds WHERE ctid = ANY(ARRAY(
        SELECT ctid FROM fanline.rewinds WHERE started_at < %(cutoff)s
        LIMIT %(rows)s FOR UPDATE SKIP LOCKED))
"""
_ORPHANS = """
    DELETE FROM fanline.orphans WHERE id = ANY(ARRAY(
        SELECT id FROM fanline.orphans WHERE set_aside_at < %(cutoff)s LIMIT %(rows)s))
"""
_CRASH_MARKS = """
    DELETE FROM fanline.crash_marks WHERE ctid = ANY(ARRAY(
        SELECT ctid FROM fanline.crash_marks WHERE marked_at < %(cutoff)s
        LIMIT %(rows)s FOR UPDATE SKIP LOCKED))
"""
_WORKERS = """
    DELETE FROM fanline.workers WHERE ctid = ANY(ARRAY(
        SELECT ctid FROM fanline.workers WHERE seen_at < now() - interval '1 hour'
        LIMIT %(rows)s FOR UPDATE SKIP LOCKED))
"""


async def event_log(settings: Settings, db: Connection, cutoff: datetime, after: Any) -> Step:
    if after is None:  # The first step of a run. The inbox's rule reads the result too.
        await note_how_far_lanes_are(settings)
    at, row_id = after or ("-infinity", 0)
    where = {"at": at, "id": row_id, "cutoff": cutoff, "rows": expiry.STEP_ROWS}
    [(removed, last)] = await (await db.execute(_EVENT_LOG, where, prepare=False)).fetchall()
    return Step(removed, last)


async def inbox(db: Connection, cutoff: datetime, after: Any) -> Step:
    after = after or "(0,0)"
    end_page = int(after[1:].partition(",")[0]) + STEP_PAGES
    where = {
        "after": after,
        "before": f"({end_page},0)",
        "cutoff": cutoff,
        "rows": expiry.STEP_ROWS,
    }
    # A sequential scan may begin in the middle of the table, beside another one.
    await db.execute("SET LOCAL enable_seqscan = off")
    cursor = await db.execute(_INBOX, where, prepare=False)
    [(removed, met, last, pages)] = await cursor.fetchall()
    await db.execute("SET LOCAL enable_seqscan TO DEFAULT")
    if met == expiry.STEP_ROWS:
        return Step(removed, last)
    return Step(removed, where["before"] if end_page < pages else None)


async def attempts(db: Connection, cutoff: datetime, after: Any) -> Step:
    consumer, event_id = after or ("", "")
    where = {"consumer": consumer, "event_id": event_id, "cutoff": cutoff, "rows": expiry.STEP_ROWS}
    [(removed, last)] = await (await db.execute(_ATTEMPTS, where, prepare=False)).fetchall()
    return Step(removed, last)


async def resolved_letters(
    settings: Settings, _db: Connection, cutoff: datetime, _after: Any
) -> Step:
    # It takes the archiver's turn, which must not last until the job's step commits.
    async with database.connection(settings) as own:
        return until_none_left(await dead_letters.expire(own, cutoff, limit=expiry.STEP_ROWS))


async def idempotency_keys(db: Connection, cutoff: datetime, _after: Any) -> Step:
    cursor = await db.execute(_IDEMPOTENCY_KEYS, {"cutoff": cutoff, "rows": expiry.STEP_ROWS})
    [(removed,)] = await cursor.fetchall()
    return until_none_left(removed)


async def uncounted_follows(db: Connection, _cutoff: datetime, _after: Any) -> Step:
    """What an import that was killed has left."""
    [(counted,)] = await (await db.execute("SELECT fanline.count_uncounted_follows()")).fetchall()
    return Step(int(counted), resume=counted or None)


letter_actions = deleting(_LETTER_ACTIONS)
withdrawn = deleting(_WITHDRAWN)
# However short the retention: these may belong to work that is still going on.
crash_marks = deleting(_CRASH_MARKS, keep_at_least=timedelta(days=1))
rewinds = deleting(_REWINDS, keep_at_least=timedelta(days=14))
orphans = deleting(_ORPHANS, keep_at_least=timedelta(days=30))
workers = deleting(_WORKERS)
