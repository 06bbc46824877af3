"""Puts lost events back into the outbox, for the consumer that lost them."""

from collections.abc import Sequence

import structlog

from fanline.outbox_relay.accounting.ledger import Ledger, keys_of
from fanline.outbox_relay.accounting.verdict import Candidate
from fanline.postgres.database import hint_relay
from fanline.retry_state import JOURNEY_HEADER, read_journey

log = structlog.get_logger()

_LOGGED_IDS = 10
_TAKE_TURN = """
    SELECT set_config('idle_in_transaction_session_timeout', '20s', true),
           pg_advisory_xact_lock(hashtext('fanline.repair'), hashtext(%s))
"""
# A retry keeps its attempt, unless the headers have no room for that, and its time.
_RESEND = """
    WITH lost AS MATERIALIZED (
        SELECT log.*, attempt, due_at,
               coalesce(headers, '{}') || jsonb_strip_nulls(
                   jsonb_build_object(%(header)s::text, journey)) AS with_journey
        FROM unnest(%(times)s::timestamptz[], %(ids)s::bigint[], %(dues)s::timestamptz[],
                    %(journeys)s::text[], %(attempts)s::integer[])
             AS given (at, row_id, due_at, journey, attempt),
        LATERAL (SELECT * FROM fanline.event_log
                 WHERE published_at = at AND id = row_id OFFSET 0) log
    ), noted AS (
        INSERT INTO fanline.attempts AS known
            (consumer, event_id, attempt, outcome, next_try_at, error)
        SELECT DISTINCT ON (event_id) %(name)s, event_id, attempt, 'lost', greatest(due_at, now()),
               'It was in no queue, and was sent again.'
        FROM lost ORDER BY event_id
        ON CONFLICT (consumer, event_id, replay_id, attempt, outcome) DO UPDATE
        SET times = known.times + 1, last_at = now(), next_try_at = excluded.next_try_at
    )
    INSERT INTO fanline.outbox
        (event_id, event_type, payload, occurred_at, vip, target, available_at, headers)
    SELECT event_id, event_type, payload, occurred_at, vip, %(name)s, greatest(due_at, now()),
           CASE WHEN octet_length(with_journey::text) <= 8192 THEN nullif(with_journey, '{}')
                ELSE headers END
    FROM lost ORDER BY published_at, id
"""


async def resend(ledger: Ledger, lost: Sequence[Candidate]) -> int:
    """Returns how many it sent: none that another relay or an audit has sent meanwhile."""
    db, name = ledger.db, ledger.consumer
    async with db.transaction():
        await db.execute("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
        await db.execute(_TAKE_TURN, [name])
        if not (lost := await ledger.not_sent_again(lost)):
            return 0
        where = keys_of(lost) | {
            "name": name,
            "header": JOURNEY_HEADER,
            "dues": [each.due_at for each in lost],
            "journeys": [each.journey for each in lost],
            "attempts": [_attempt(each.journey) for each in lost],
        }
        await db.execute(_RESEND, where, prepare=False)
        await ledger.forget(lost)
    await hint_relay(db)
    some = [each.event_id for each in lost[:_LOGGED_IDS]]
    log.warning("Resent events that were lost", consumer=name, events=len(lost), event_ids=some)
    return len(lost)


def _attempt(journey: str | None) -> int:
    return read_journey({JOURNEY_HEADER: journey} if journey else None).attempt
