"""Lists pending timers, and cancels them."""

from dataclasses import dataclass
from datetime import datetime

from fanline import cancel_async
from fanline.errors import UsageError
from fanline.event import MAX_KEY_BYTES, is_name
from fanline.postgres.database import Connection
from fanline.postgres.queries import fetch

_PENDING = """
    SELECT timer, available_at, event_id, event_type, key, occurred_at FROM fanline.outbox
    WHERE timer IS NOT NULL AND starts_with(timer, %s) AND event_type = coalesce(%s, event_type)
    ORDER BY available_at LIMIT %s
"""


@dataclass(frozen=True)
class Timer:
    timer: str
    due_at: datetime
    event_id: str
    event_type: str
    key: str | None
    set_at: datetime


async def list_timers(
    db: Connection, prefix: str, event_type: str | None, limit: int
) -> list[Timer]:
    """The soonest first."""
    if not all(is_name(text, MAX_KEY_BYTES) for text in (prefix, event_type) if text):
        raise UsageError(f"A timer's name, and a type, are at most {MAX_KEY_BYTES} bytes of text.")
    rows = await fetch(db, _PENDING, [prefix, event_type, limit], prepare=False)
    return [Timer(*row) for row in rows]


async def cancel_timers(db: Connection, names: list[str]) -> dict[str, bool]:
    """All in one transaction. Says of each whether it was still pending."""
    async with db.transaction():
        return {name: await cancel_async(db, name) for name in sorted(set(names))}
