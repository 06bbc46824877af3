"""The writer of `crash_marks`: which workers began a redelivered event and never settled it."""

from collections.abc import Iterable
from datetime import timedelta

from fanline.postgres.database import Connection
from fanline.store.expiry import old_rows

# However short the retention, a mark may belong to work that is still going on.
expire = old_rows("crash_marks", "marked_at < %(cutoff)s", keep_at_least=timedelta(days=1))

_ADD = """
    INSERT INTO fanline.crash_marks (consumer, event_id, worker, alone)
    SELECT %s, unnest(%s::text[]), %s, %s ON CONFLICT DO NOTHING
"""
_CLEAR = """
    DELETE FROM fanline.crash_marks WHERE ctid = ANY(ARRAY(
        SELECT ctid FROM fanline.crash_marks
        WHERE consumer = %s AND event_id = ANY(%s) AND (worker = %s OR event_id = ANY(%s))
        FOR UPDATE SKIP LOCKED))
"""
_CLEAR_LETTERS = """
    DELETE FROM fanline.crash_marks mark USING fanline.dead_letters letter
    WHERE letter.id = ANY(%s)
      AND (letter.consumer, letter.event_id) = (mark.consumer, mark.event_id)
"""


async def add(db: Connection, consumer: str, worker: str, ids: list[str], alone: bool) -> None:
    await db.execute(_ADD, [consumer, ids, worker, alone])


async def clear(
    db: Connection, consumer: str, worker: str, ids: Iterable[str], innocent: Iterable[str]
) -> None:
    """Removes this worker's marks on `ids`, and every worker's on the innocent among them."""
    await db.execute(_CLEAR, [consumer, list(ids), worker, list(innocent)])


async def clear_letters(db: Connection, letter_ids: list[int]) -> None:
    await db.execute(_CLEAR_LETTERS, [letter_ids])
