"""Discards open letters, and deletes resolved ones."""

from collections.abc import AsyncIterator
from dataclasses import replace
from datetime import datetime

from fanline.database import Connection
from fanline.errors import UsageError
from operations.dead_letters.actions import Action, Progress, turn
from operations.dead_letters.browse import count
from operations.dead_letters.selection import Selection
from operations.dead_letters.storing import mark_all_done

_BATCH = 2000
_IDS = f"""
    SELECT array_agg(id ORDER BY id) FROM (
        SELECT id FROM fanline.dead_letters letter
        WHERE {{condition}} AND id > %(after)s ORDER BY id LIMIT {_BATCH}) batch
"""
# The inbox row makes a late copy change nothing. If a worker wrote it first, the event is done.
# The order is the workers', so that the two cannot deadlock.
_DISCARD = """
    WITH chosen AS MATERIALIZED (
        SELECT id, consumer, event_id FROM fanline.dead_letters
        WHERE id = ANY(%(batch)b::bigint[]) AND state = 'open' AND opened_at <= %(began_at)s
    ), barred AS (
        INSERT INTO fanline.inbox (consumer, event_id, discarded)
        SELECT consumer, event_id, true FROM chosen
        WHERE (consumer, event_id) IS NOT NULL ORDER BY consumer, event_id
        ON CONFLICT DO NOTHING RETURNING consumer, event_id
    )
    UPDATE fanline.dead_letters
    SET state = 'discarded', resolved_at = now(), action_ids = action_ids || %(action)s::bigint
    WHERE id = ANY(ARRAY(
        SELECT id FROM chosen WHERE consumer IS NULL OR event_id IS NULL
           OR (consumer, event_id) IN (SELECT * FROM barred)))
"""
_OLD_ENOUGH = "letter.state <> 'open' AND resolved_at <= coalesce(%(resolved_before)s, now())"
_COUNT_OLD = (
    f"SELECT count(*) FROM fanline.dead_letters letter WHERE {{condition}} AND {_OLD_ENOUGH}"
)
_PURGE = f"""
    DELETE FROM fanline.dead_letters letter WHERE id = ANY(%(batch)b::bigint[]) AND {_OLD_ENOUGH}
"""
_EXPIRE = """
    DELETE FROM fanline.dead_letters WHERE state <> 'open' AND id = ANY(ARRAY(
        SELECT id FROM fanline.dead_letters WHERE state <> 'open' AND resolved_at < %s
        ORDER BY resolved_at LIMIT %s))
"""


async def discard(
    db: Connection,
    selection: Selection,
    *,
    actor: str,
    note: str = "",
    dry_run: bool = False,
    progress: Progress | None = None,
) -> int:
    """Gives up on the open letters among these, for good. Returns how many."""
    selection = replace(selection, state="open")
    if dry_run:
        return await count(db, selection)
    action, total = await Action.begin(db, "discard", selection, actor, note), 0
    values = action.parameters(selection)
    async for batch in _batches(db, selection.condition, values):
        total += await _apply(db, action, _DISCARD, values | {"batch": batch})
        if progress:
            progress(total)
    return total


async def purge(
    db: Connection,
    selection: Selection,
    *,
    actor: str,
    resolved_before: datetime | None = None,
    note: str = "",
    dry_run: bool = False,
    progress: Progress | None = None,
) -> int:
    """Deletes the resolved letters among these. Returns how many."""
    if selection.state == "open":
        raise UsageError("Open letters are never purged. Replay or discard them first.")
    await mark_all_done(db)
    values = selection.parameters | {"resolved_before": resolved_before}
    if dry_run:
        query = _COUNT_OLD.format(condition=selection.condition)
        ((found,),) = await (await db.execute(query, values, prepare=False)).fetchall()
        return int(found)
    described = f"{selection} state={selection.state}"
    if resolved_before:
        described += f" resolved_before={resolved_before}"
    action, total = await Action.begin(db, "purge", described, actor, note), 0
    async for batch in _batches(db, f"{selection.condition} AND {_OLD_ENOUGH}", values):
        total += await _apply(db, action, _PURGE, values | {"batch": batch})
        if progress:
            progress(total)
    return total


async def expire(db: Connection, resolved_before: datetime, *, limit: int = 5000) -> int:
    """Deletes up to `limit` letters that were resolved before that time, and returns how many."""
    async with turn(db):
        return (await db.execute(_EXPIRE, [resolved_before, limit], prepare=False)).rowcount


async def _batches(
    db: Connection, condition: str, values: dict[str, object]
) -> AsyncIterator[list[int]]:
    """The search runs outside the writers' turn, so each change checks its rows again."""
    query, after = _IDS.format(condition=condition), 0
    while True:
        cursor = await db.execute(query, values | {"after": after}, prepare=False, binary=True)
        ((ids,),) = await cursor.fetchall()
        if not ids:
            return
        yield ids
        after = ids[-1]


async def _apply(db: Connection, action: Action, change: str, values: dict[str, object]) -> int:
    async with turn(db):
        changed = (await db.execute(change, values, prepare=False)).rowcount
        await action.record(db, changed)
    return changed
