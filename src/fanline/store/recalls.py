"""The writer of `recalls`: retries that an operator has sent early, or given up.

A message cannot be taken out of a retry queue. So the worker drops it when it comes back.
"""

from collections.abc import Mapping, Sequence
from typing import Literal

import msgspec

from fanline.postgres.database import Connection
from fanline.postgres.queries import fetch
from fanline.store.expiry import old_rows

GIVEN_UP = "given_up"
"""The `reason` of a dead letter that an operator has made."""
EARLY_HEADER = "fanline-early"
"""Marks the copy that was sent early. It ends the pause that its handler was asked for."""

Action = Literal["retry now", "give up"]

expire = old_rows(
    "recalls",
    """to_timestamp(due) < %(cutoff)s AND NOT EXISTS (
        SELECT FROM fanline.event_log WHERE event_id = recalls.event_id OFFSET 0)""",
)

_ADD = """
    INSERT INTO fanline.recalls (consumer, action, actor, event_id, due)
    SELECT %s, %s, %s, * FROM unnest(%s::text[], %s::float[]) ON CONFLICT DO NOTHING
"""
_VOID = "SELECT fanline.void_copies(%s, %s)"


async def add(
    db: Connection, consumer: str, action: Action, actor: str, dues: Mapping[str, float]
) -> None:
    await db.execute(_ADD, [consumer, action, actor, list(dues), list(dues.values())])


async def void(
    db: Connection, consumer: str, copies: Sequence[tuple[str, float | None]]
) -> list[int]:
    """Which of these, each an id and its `due`, are recalled or erased. Gives their indexes."""
    rows = await fetch(db, _VOID, [consumer, msgspec.json.encode(copies).decode()])
    return [index for (index,) in rows]
