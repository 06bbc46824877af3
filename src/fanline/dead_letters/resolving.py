"""Discards open letters, and deletes resolved ones."""

from collections.abc import AsyncIterator
from dataclasses import replace
from datetime import datetime

from fanline.dead_letters.actions import Action, Progress, turn
from fanline.dead_letters.browse import count
from fanline.dead_letters.selection import INBOX_ROW, WAS_COUNTED, Selection, pinned
from fanline.dead_letters.storing import mark_all_done
from fanline.errors import UsageError
from fanline.postgres.database import Connection

_BATCH = 2000
_IDS = f"""
    SELECT array_agg(id ORDER BY id) FROM (
        SELECT id FROM fanline.dead_letters letter
        WHERE {{condition}} AND id > %(after)s ORDER BY id LIMIT {_BATCH}) batch
"""
_CHOSEN = f"id = ANY(%(batch)b::bigint[]) AND state = 'open' AND {WAS_COUNTED}"
# The inbox row makes a late copy change nothing. If a worker wrote it first, the event is done.
# The order is the workers', so that the two cannot deadlock. A reused id is left to its owner.
_BAR = f"""
    INSERT INTO fanline.inbox (consumer, event_id, event_type, discarded)
    SELECT consumer, event_id, event_type, true FROM fanline.dead_letters letter
    WHERE {_CHOSEN} AND (consumer, event_id) IS NOT NULL AND reason <> 'id_reused'
    ORDER BY consumer, event_id
    ON CONFLICT DO NOTHING
"""
_DISCARD = f"""
    WITH given_up AS (
        UPDATE fanline.dead_letters letter
        SET state = 'discarded', resolved_at = now(), action_ids = action_ids || %(action)s::bigint
        WHERE {_CHOSEN} AND NOT EXISTS (SELECT FROM {INBOX_ROW} AND NOT discarded OFFSET 0)
        RETURNING id, consumer, event_id, event_type, reason
    ), withdrawn AS (
        INSERT INTO fanline.withdrawn (consumer, event_id, event_type)
        SELECT consumer, event_id, event_type FROM given_up letter
        WHERE (consumer, event_id) IS NOT NULL AND NOT EXISTS (SELECT FROM {INBOX_ROW} OFFSET 0)
        ON CONFLICT DO NOTHING
    )
    SELECT id FROM given_up
"""
_DELETE = "DELETE FROM fanline.dead_letters WHERE id = ANY(%b::bigint[])"
_OLD_ENOUGH = "letter.state <> 'open' AND resolved_at <= coalesce(%(resolved_before)s, now())"
_COUNT_OLD = (
    f"SELECT count(*) FROM fanline.dead_letters letter WHERE {{condition}} AND {_OLD_ENOUGH}"
)
_PURGE = f"""
    DELETE FROM fanline.dead_letters letter
    WHERE id = ANY(%(batch)b::bigint[]) AND {_OLD_ENOUGH} AND {WAS_COUNTED}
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
    and_purge: bool = False,
) -> int:
    """Gives up on the open letters among these, for good. Returns how many."""
    selection = await pinned(db, replace(selection, state="open"))
    if dry_run:
        return await count(db, selection)
    action, total = await Action.begin(db, "discard", selection, actor, note), 0
    purging = await Action.begin(db, "purge", selection, actor, note) if and_purge else None
    values = action.parameters(selection)
    async for batch in _batches(db, selection.condition, values):
        async with turn(db):
            await db.execute(_BAR, values | {"batch": batch}, prepare=False)
            cursor = await db.execute(_DISCARD, values | {"batch": batch}, prepare=False)
            discarded = [letter_id for (letter_id,) in await cursor.fetchall()]
            await action.record(db, len(discarded))
            if purging:
                await db.execute(_DELETE, [discarded], prepare=False)
                await purging.record(db, len(discarded))
        total += len(discarded)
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
    selection = await pinned_for_purge(db, selection)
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
        async with turn(db):
            purged = (await db.execute(_PURGE, values | {"batch": batch}, prepare=False)).rowcount
            await action.record(db, purged)
        total += purged
        if progress:
            progress(total)
    return total


async def pinned_for_purge(db: Connection, selection: Selection) -> Selection:
    """`pinned`, after closing the letters whose events are done, so that those count."""
    if not selection.as_of:
        await mark_all_done(db)
    return await pinned(db, selection)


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
