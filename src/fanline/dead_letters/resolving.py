"""Closes letters whose event is done, discards open ones, and purges resolved ones."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import Unpack

from fanline.dead_letters.browse import count
from fanline.dead_letters.selection import Selection, pinned, scan
from fanline.errors import UsageError
from fanline.event import MAX_BIGINT
from fanline.postgres.database import Connection
from fanline.store import dead_letters as store
from fanline.store.dead_letter_actions import Action, ActionOptions

_FIND_DONE = f"""
    SELECT count(*), min(id), array_agg(id) FILTER (WHERE (SELECT true FROM {store.INBOX_ROW}))
    FROM (SELECT id, consumer, event_id, event_type, reason FROM fanline.dead_letters
          WHERE state = 'open' AND id < %s ORDER BY id DESC LIMIT %s) letter
"""
_FIND_ALL_DONE = f"""
    SELECT id FROM fanline.dead_letters letter
    WHERE state = 'open' AND EXISTS (SELECT FROM {store.INBOX_ROW}) LIMIT %s
"""


async def mark_done(db: Connection, before: int | None = None, limit: int = 5000) -> int | None:
    """Closes the letters whose event a late copy has completed, among the newest `limit` open ones.

    Returns the `before` with which to go on, or None after the oldest.
    """
    [(seen, oldest, done)] = await store.fetch(db, _FIND_DONE, [before or MAX_BIGINT, limit])
    if done:
        await store.mark_done(db, done)
    return int(oldest) if seen == limit else None


async def pinned_for_purge(db: Connection, selection: Selection, batch: int = 50_000) -> Selection:
    """`pinned`, after closing all the letters whose event is done, so that those count."""
    while not selection.as_of and (rows := await store.fetch(db, _FIND_ALL_DONE, [batch])):
        await store.mark_done(db, [letter_id for (letter_id,) in rows])
        if len(rows) < batch:
            break
    return await pinned(db, selection)


async def discard(
    db: Connection, selection: Selection, and_purge: bool = False, **options: Unpack[ActionOptions]
) -> int:
    """Gives up on the open letters among these, for good. Returns how many."""
    selection = await pinned(db, replace(selection, state="open"))
    action, total = Action("discard", str(selection), selection.as_of, **options), 0
    if action.dry_run:
        return await count(db, selection)
    purging = Action("purge", str(selection), **options)
    async for rows in scan(db, selection):
        discarded = await store.discard(db, action, [letter_id for (letter_id,) in rows])
        if and_purge:
            await store.purge(db, purging, discarded)
        action.progress(total := total + len(discarded))
    return total


async def purge(db: Connection, selection: Selection, **options: Unpack[ActionOptions]) -> int:
    """Deletes the resolved letters among these. Returns how many."""
    if selection.state == "open":
        raise UsageError("Open letters are never purged. Replay or discard them first.")
    selection, total = await pinned_for_purge(db, selection), 0
    action = Action("purge", f"{selection} state={selection.state}", selection.as_of, **options)
    selection = replace(selection, resolved_before=selection.resolved_before or selection.as_of)
    if action.dry_run:
        return await count(db, selection)
    async for rows in scan(db, selection):
        total += len(await store.purge(db, action, [letter_id for (letter_id,) in rows]))
        action.progress(total)
    return total


async def purge_older(
    db: Connection, pin: Selection, age: timedelta, open_too: bool, **options: Unpack[ActionOptions]
) -> dict[str, int]:
    """Purges what was resolved `age` before the pin. Counts the `purged` and the `discarded`.

    `open_too` adds the open and the discarded letters that died that long ago.
    """
    cutoff = (pin.as_of or datetime.now(UTC)) - age
    purged = await purge(db, replace(pin, resolved_before=cutoff), **options)
    if not open_too:
        return {"purged": purged, "discarded": 0}
    long_dead = replace(pin, until=min(cutoff, pin.until or cutoff), state="discarded")
    purged += await purge(db, long_dead, **options)
    if options.get("dry_run"):  # It has counted these twice.
        purged -= await count(db, replace(long_dead, resolved_before=cutoff))
    discarded = await discard(db, long_dead, and_purge=True, **options)
    return {"purged": purged + discarded, "discarded": discarded}
