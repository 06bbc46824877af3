"""Goes through a consumer's unfinished events in bounded steps, and yields those that are lost."""

from collections.abc import AsyncIterator, Sequence
from datetime import UTC, datetime

from fanline.outbox_relay.accounting.ledger import SETTLING, Ledger
from fanline.outbox_relay.accounting.verdict import GRACE, NEVER, Candidate, Look, Position, judge
from fanline.producers.ids import MAX_ID

FIRST_STEP_ROWS = 2_000
"""Small, since behind a backlog every round reads the first step again."""
STEP_ROWS = 20_000
_FAR_AHEAD = datetime(9999, 12, 30, tzinfo=UTC)


def before(candidate: Candidate) -> Position:
    return Position(candidate.published_at, candidate.id - 1)


async def lost_from_lane(
    ledger: Ledger,
    vip: bool,
    looks: Sequence[Look],
    after: Position,
    *,
    reach: int | None = None,
    advance: bool = False,
) -> AsyncIterator[list[Candidate]]:
    """Ends at the step in which an event may still be queued. `reach` bounds `Ledger.surplus`.

    With `advance` it moves the watermark, so the caller must resend all that it is given.
    """
    until, rows, surplus = looks[-1].logged_until, FIRST_STEP_ROWS, None
    while True:
        end = await ledger.end_of_step(after, until, rows)
        candidates = await ledger.candidates(vip, after, end)
        judged = judge(candidates, looks)
        if judged["queued"] and surplus is None:
            start = before(candidates[0])
            surplus = min([await ledger.surplus(vip, start, look, reach) for look in looks])
        if judged["lost"] or surplus:
            judged = judge(await ledger.not_sent_again(candidates), looks, surplus or 0)
            surplus = surplus and max(surplus - len(judged["lost"] + judged["elsewhere"]), 0)
        if judged["lost"]:
            yield judged["lost"]
        last = bool(judged["queued"]) or end.id == MAX_ID
        if advance:
            waiting = judged["queued"] + judged["elsewhere"]
            if waiting and not last:  # A slow event must not make every round longer.
                await ledger.expect(vip, waiting)
                waiting = []
            settled = Position(until - SETTLING, MAX_ID)
            await ledger.advance(vip, min(end, settled, *map(before, waiting)))
        if last:
            return
        after, rows = end, STEP_ROWS


async def lost_from_expected(
    ledger: Ledger, looks: Sequence[Look], *, tidy: bool = False
) -> AsyncIterator[list[Candidate]]:
    """Those that are overdue, and those that are due later than any retry queue holds a message.

    With `tidy` it deletes the spent rows that it meets.
    """
    look = looks[-1]
    deaths = look.archived_until > NEVER  # Without an archiver there may be any number.
    for start, end in ((NEVER, look.logged_until), (look.retries_end_at + GRACE, _FAR_AHEAD)):
        after, rows = (start, ""), FIRST_STEP_ROWS
        while found := await ledger.expected(after, end, rows, deaths=deaths):
            if tidy:
                await ledger.forget([each for each, spent in found if spent])
            judged = judge([each for each, spent in found if not spent], looks)
            if judged["lost"] and (lost := await ledger.not_sent_again(judged["lost"])):
                yield lost
            last, _ = found[-1]
            if len(found) < rows or len(judged["queued"]) > rows / 2:
                break
            after, rows = (last.due_at or end, last.event_id), STEP_ROWS
