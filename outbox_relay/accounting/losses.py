"""Finds a consumer's lost events in bounded steps, and resends them.

A search yields an empty list for a step in which only the last observation finds some lost.
"""

from collections.abc import AsyncIterator, Sequence
from datetime import UTC, datetime, timedelta

from fanline.event import MAX_BIGINT
from fanline.logs import log
from fanline.outbox_relay.accounting.locating import (
    GRACE,
    LONG_AGO,
    Observation,
    Unfinished,
    has_suspects,
    locate_all,
)
from fanline.outbox_relay.accounting.owed import OwedEvents, keys_of
from fanline.postgres.queries import read_committed
from fanline.retry_state import RETRY_STATE_HEADER, read_retry_state
from fanline.store import attempts, expected, outbox
from fanline.store.event_log import Position

FIRST_STEP_ROWS = 2_000
"""Small, since behind a backlog every round reads the first step again."""
STEP_ROWS = 20_000
WATERMARK_LAG = timedelta(seconds=2)
"""A watermark stays this far behind, for a pass that has begun and does not have its lock yet."""
FAR_AHEAD = datetime(9999, 12, 30, tzinfo=UTC)
_LOGGED_IDS = 10

RESENDING_LOCK = "hashtext('fanline.repair'), hashtext(%(name)s)"
# A retry keeps its attempt, unless the headers have no room for that, and its time.
_COPIES = """
    SELECT event_id, event_type, payload, occurred_at, vip, %(name)s AS target, due_at, key, seq,
           CASE WHEN octet_length(with_state::text) <= 8192 THEN nullif(with_state, '{}')
                ELSE headers END AS headers
    FROM lost, LATERAL (SELECT coalesce(headers, '{}') || jsonb_strip_nulls(
                             jsonb_build_object(%(header)s::text, state))) AS added (with_state)
    ORDER BY published_at, id
"""
_RESEND = f"""
    WITH lost AS MATERIALIZED (
        SELECT * FROM unnest(%(times)s::timestamptz[], %(ids)s::bigint[], %(dues)s::timestamptz[],
                             %(states)s::text[], %(attempts)s::integer[])
                      AS given (at, row_id, due_at, state, attempt),
        LATERAL (SELECT * FROM fanline.event_log
                 WHERE published_at = at AND id = row_id OFFSET 0) log
    ), noted AS ({attempts.NOTE_LOST})
    {outbox.requeue(_COPIES, available_at="greatest(due_at, now())")}
"""


def just_before(event: Unfinished) -> Position:
    return Position(event.published_at, event.id - 1)


async def in_lane(
    owed: OwedEvents,
    vip: bool,
    observations: Sequence[Observation],
    after: Position,
    *,
    surplus_rows: int | None = None,
    advance: bool = False,
) -> AsyncIterator[list[Unfinished]]:
    """Yields those that were lost from the lane, up to the step with one that may be queued.

    With `advance` it moves the watermark, so the caller must resend all that it is given.
    """
    until, rows, surplus = observations[-1].logged_until, FIRST_STEP_ROWS, None
    while True:
        end = await owed.end_of_step(after, until, rows)
        events = await owed.unfinished(vip, after, end)
        located = locate_all(events, observations)
        if located["queued"] and surplus is None:
            start = just_before(events[0])
            surplus = min([await owed.surplus(vip, start, o, surplus_rows) for o in observations])
        if located["lost"] or surplus:
            located = locate_all(await owed.not_sent_again(events), observations, surplus or 0)
            surplus = surplus and max(surplus - len(located["lost"] + located["elsewhere"]), 0)
        if located["lost"] or has_suspects(located, observations[-1]):
            yield located["lost"]
        last = bool(located["queued"]) or end.id == MAX_BIGINT
        if advance:
            waiting = located["queued"] + located["elsewhere"]
            if waiting and not last:
                # A slow event must not make every round longer, so the watermark passes it.
                await owed.run(expected.EXPECT_NOW, vip=vip, events=[e.event_id for e in waiting])
                waiting = []
            limit = Position(until - WATERMARK_LAG, MAX_BIGINT)
            await owed.advance(vip, min(end, limit, *map(just_before, waiting)))
        if last:
            return
        after, rows = end, STEP_ROWS


async def in_expected(
    owed: OwedEvents, observations: Sequence[Observation], *, tidy: bool = False
) -> AsyncIterator[list[Unfinished]]:
    """Yields the lost among those that are overdue, or due later than any retry queue waits.

    With `tidy` it deletes the spent rows that it meets.
    """
    seen = observations[-1]
    deaths = seen.archived_until > LONG_AGO  # Without an archiver there may be any number.
    for start, end in ((LONG_AGO, seen.logged_until), (seen.retries_end_at + GRACE, FAR_AHEAD)):
        after, rows = (start, ""), FIRST_STEP_ROWS
        while found := await owed.expected(after, end, rows, deaths=deaths):
            if tidy:
                await owed.stop_expecting([event for event, spent in found if spent])
            located = locate_all([event for event, spent in found if not spent], observations)
            if located["lost"] and (lost := await owed.not_sent_again(located["lost"])):
                yield lost
            elif has_suspects(located, seen):
                yield []
            if len(found) < rows or len(located["queued"]) > rows / 2:
                break
            last, _ = found[-1]
            after, rows = (last.due_at or end, last.event_id), STEP_ROWS


async def resend(owed: OwedEvents, lost: Sequence[Unfinished]) -> int:
    """Returns how many it queued: none that another relay or an audit has sent meanwhile."""
    if not lost:
        return 0
    async with read_committed(owed.db):
        await owed.run(f"SELECT pg_advisory_xact_lock({RESENDING_LOCK})")
        if not (lost := await owed.not_sent_again(lost)):
            return 0
        states = [event.retry_state for event in lost]
        await owed.run(
            _RESEND,
            **keys_of(lost),
            dues=[event.due_at for event in lost],
            states=states,
            attempts=[_attempt(state) for state in states],
            header=RETRY_STATE_HEADER,
        )
        await owed.stop_expecting(lost)
    name, some = owed.consumer, [event.event_id for event in lost[:_LOGGED_IDS]]
    log.warning("Resent events that were lost", consumer=name, events=len(lost), event_ids=some)
    return len(lost)


def _attempt(state: str | None) -> int:
    return read_retry_state({RETRY_STATE_HEADER: state} if state else None).attempt
