"""The writer of `reading_turn`: which relay reads what other services and exchanges send."""

from datetime import datetime

from fanline.postgres.database import Connection
from fanline.postgres.queries import fetch

# Two readers at once are only slower, so this is not worth a flush to disk.
_LIGHTLY = "set_config('synchronous_commit', 'off', true)"
_CLAIM = f"""
    INSERT INTO fanline.reading_turn AS turn (holder, until) VALUES (%s, now() + interval '8 s')
    ON CONFLICT (singleton) DO UPDATE SET holder = excluded.holder, until = excluded.until
    WHERE turn.holder = excluded.holder
       OR turn.until NOT BETWEEN now() AND now() + interval '1 minute' -- The clock may go back.
    RETURNING now(), {_LIGHTLY}
"""
_LEAVE = f"DELETE FROM fanline.reading_turn WHERE holder = %s RETURNING {_LIGHTLY}"


async def claim(db: Connection, holder: str) -> datetime | None:
    """Takes the turn if it is free, or prolongs it. Returns the time, if it is the holder's now."""
    return next((now for now, _ in await fetch(db, _CLAIM, [holder])), None)


async def leave(db: Connection, holder: str) -> None:
    await db.execute(_LEAVE, [holder])
