"""Who did what to dead letters: one row for each command, however many letters it touched."""

from datetime import datetime

from fanline.postgres.database import Connection

_EXPIRE = """
    DELETE FROM fanline.dead_letter_actions WHERE id = ANY(ARRAY(
        SELECT id FROM fanline.dead_letter_actions
        WHERE at < %s AND id NOT IN (SELECT DISTINCT unnest(action_ids) FROM fanline.dead_letters)
        LIMIT %s))
"""


async def expire(db: Connection, cutoff: datetime, limit: int) -> int:
    """Deletes old actions that no letter refers to."""
    return (await db.execute(_EXPIRE, [cutoff, limit], prepare=False)).rowcount
