"""The expiry of `keys`, whose writer is the outbox."""

from datetime import datetime
from typing import Any

from fanline.postgres.database import Connection
from fanline.postgres.queries import fetch
from fanline.store import expiry, outbox


async def expire(db: Connection, cutoff: datetime, after: Any) -> expiry.Step:
    """In two statements, so that the second sees each event whose writer had the key locked."""
    where = {"after": after or "", "cutoff": cutoff, "rows": expiry.STEP_ROWS}
    keys = [key for (key,) in await fetch(db, outbox.LOCK_OLD_KEYS, where, prepare=False)]
    deleted = await db.execute(outbox.DELETE_UNUSED_KEYS, {"keys": keys}, prepare=False)
    return expiry.Step(deleted.rowcount, keys[-1] if len(keys) == expiry.STEP_ROWS else None)
