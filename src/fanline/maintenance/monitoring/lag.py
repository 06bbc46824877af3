"""How long a consumer's oldest waiting event has waited."""

from contextlib import suppress

import psycopg

from fanline.maintenance.monitoring.depths import ConsumerDepths
from fanline.postgres.database import Connection
from fanline.postgres.queries import fetch_by_index

_HURRY = "SET LOCAL statement_timeout = '1s'"
# A lane is first in, first out, so its head is where the log turns from handled to not handled.
# Bisecting the time finds that in some forty lookups, however long the backlog is.
_HEAD_OF_LANE = """
    WITH RECURSIVE search (handled, head, found) AS (
        SELECT min(published_at) - interval '1 millisecond', now(), false FROM fanline.event_log
        WHERE published_at >= coalesce((SELECT published_at FROM fanline.watermarks
                                        WHERE consumer = %(name)s AND vip = %(vip)s), '-infinity')
        UNION ALL
        SELECT CASE WHEN waits THEN handled ELSE middle END,
               CASE WHEN waits THEN published_at ELSE head END, found OR waits IS TRUE
        FROM search
        CROSS JOIN LATERAL (SELECT handled + (head - handled) / 2 AS middle) halved
        LEFT JOIN LATERAL (
            SELECT published_at, coalesce(
                (SELECT false FROM fanline.inbox
                 WHERE consumer = %(name)s AND event_id = log.event_id),
                (SELECT false FROM fanline.dead_letters
                 WHERE consumer = %(name)s AND event_id = log.event_id),
                true) AS waits
            FROM fanline.event_log log
            WHERE published_at > handled AND published_at <= middle AND vip = %(vip)s
              AND event_type = ANY(%(types)s)
              AND (target = %(name)s OR target IS NULL AND published_at >= (
                   SELECT since FROM fanline.subscriptions
                   WHERE consumer = %(name)s AND event_type = log.event_type))
            ORDER BY published_at DESC, id DESC LIMIT 1
        ) latest ON true
        WHERE head - handled > interval '1 millisecond'
    )
    SELECT extract(epoch FROM now() - min(head))::float FROM search WHERE found
"""
# An event waited in its lane before it was held, and the log knows since when.
_OLDEST_HELD = """
    SELECT extract(epoch FROM now() - min(coalesce(
        (SELECT max(published_at) FROM fanline.event_log
         WHERE event_id = head.event_id AND coalesce(target, %(name)s) = %(name)s),
        held_at)))::float
    FROM (SELECT id FROM fanline.gates WHERE consumer = %(name)s AND events > 0
          ORDER BY since LIMIT 10) gates, LATERAL (
        SELECT event_id, held_at FROM fanline.held WHERE gate = gates.id AND taken_by IS NULL
        ORDER BY rank, id LIMIT 1
    ) head
"""


async def backlog_age(db: Connection, consumer: ConsumerDepths) -> float | None:
    """Of its oldest event. None without a backlog, or if the log does not tell in time."""
    if not consumer.queues:
        return None
    where = {"name": consumer.name, "types": consumer.event_types}
    rows = await fetch_by_index(db, _OLDEST_HELD, where) if consumer.held else []
    for vip, lane in ((True, consumer.queues.vip), (False, consumer.queues.normal)):
        if lane.ready:
            with suppress(psycopg.errors.QueryCanceled):
                rows += await fetch_by_index(db, _HEAD_OF_LANE, where | {"vip": vip}, _HURRY)
    return max((age for (age,) in rows if age is not None), default=None)
