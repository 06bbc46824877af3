"""The events that have failed and are to be tried again, and how their handlers fare otherwise."""

from dataclasses import dataclass
from datetime import datetime

from fanline.postgres.database import Connection
from fanline.postgres.queries import fetch_by_index
from fanline.retry_state import RETRY_STATE_HEADER

MOST_READ = 2500
"""From each end of a consumer's events that are due back."""

# A wait that is longer than any retry queue's is a row in the outbox. An index has only those.
_DEFERRED = f"fanline.outbox WHERE headers ? '{RETRY_STATE_HEADER}'"
# `unanswered`: its handler has had no success since. A success in its own batch may be noted a
# moment before it, so the event must be younger than the success, or have failed well after it.
# An event that is overdue while others succeed only waits behind them in its lane.
_FAILURES = f"""
    WITH successes AS MATERIALIZED (
        SELECT handler, to_timestamp((state ->> 'succeeded_at')::float) AS at
        FROM fanline.breakers WHERE consumer = %(name)s
    ), copies AS (
        (SELECT event_id, due_at FROM fanline.expected WHERE consumer = %(name)s
         ORDER BY due_at LIMIT {MOST_READ})
        UNION
        (SELECT event_id, due_at FROM fanline.expected WHERE consumer = %(name)s
         ORDER BY due_at DESC LIMIT {MOST_READ})
        UNION
        (SELECT event_id, available_at FROM {_DEFERRED} AND target = %(name)s
         ORDER BY available_at LIMIT {2 * MOST_READ})
    ), due AS (
        SELECT event_id, max(due_at) AS due_at FROM copies GROUP BY event_id
    ), pending AS (
        SELECT latest.*, due_at, published_at, (
            SELECT handlers ->> event_type FROM fanline.workers WHERE consumer = %(name)s
            ORDER BY seen_at DESC LIMIT 1) AS handler
        FROM (SELECT * FROM due WHERE NOT EXISTS (
                  SELECT FROM fanline.inbox WHERE consumer = %(name)s AND event_id = due.event_id
                  UNION ALL
                  SELECT FROM fanline.dead_letters WHERE event_id = due.event_id
                  AND consumer = %(name)s AND (state = 'open') IS TRUE OFFSET 0) OFFSET 0) due
        CROSS JOIN LATERAL (
            SELECT outcome, error, last_at, min(first_at) OVER journey AS first_at,
                   sum(times) OVER journey AS times
            FROM fanline.attempts
            WHERE consumer = %(name)s AND event_id = due.event_id AND outcome <> 'lost'
            WINDOW journey AS (PARTITION BY replay_id) ORDER BY last_at DESC LIMIT 1
        ) latest
        LEFT JOIN LATERAL (
            SELECT event_type, published_at FROM fanline.event_log WHERE event_id = due.event_id
            LIMIT 1
        ) log ON true
        WHERE outcome <> 'dead'
    ), judged AS (
        SELECT pending.*, (success.at < published_at OR success.at < last_at - interval '2 s')
               IS TRUE AS unanswered
        FROM pending, LATERAL (
            SELECT coalesce(max(at), '-infinity') AS at FROM successes
            WHERE handler = coalesce(pending.handler, handler)) success
        WHERE NOT (success.at > last_at AND due_at < now() - interval '10 seconds')
    )
    SELECT CASE WHEN outcome = 'retried' THEN 'retried'
                WHEN starts_with(error, 'RetryAfter:') THEN 'asked' ELSE 'parked' END,
           unanswered, count(*), sum(times)::bigint, max(times), min(first_at), max(last_at),
           (array_agg(error ORDER BY last_at DESC))[1],
           (SELECT count(*) FROM copies) < 2 * {MOST_READ}
    FROM judged GROUP BY 1, 2, handler
"""
_WITH_ANY = f"""
    SELECT name FROM fanline.consumers WHERE retired_at IS NULL
    AND coalesce((SELECT min(due_at) FROM fanline.expected WHERE consumer = name),
                 (SELECT min(available_at) FROM {_DEFERRED} AND target = name)) IS NOT NULL
"""


@dataclass(frozen=True)
class Failures:
    """Events of one handler that are in the same plight."""

    outcome: str
    """Of their latest try: retried, parked, or asked if the handler itself named the wait."""
    unanswered: bool
    """Their handler has had no success since."""
    events: int
    tries: int
    most_tries: int
    first_at: datetime
    last_at: datetime
    error: str
    complete: bool
    """False if there are more than were read."""


async def read_failures(db: Connection) -> dict[str, list[Failures]]:
    """By consumer."""
    return {
        name: [Failures(*row) for row in await fetch_by_index(db, _FAILURES, {"name": name})]
        for (name,) in await fetch_by_index(db, _WITH_ANY, {})
    }
