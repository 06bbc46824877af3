"""Counts per author and hour. They commit with the inbox rows, which makes them exact."""

from datetime import datetime
from typing import Annotated

from msgspec import Meta, Struct

from fanline import Consumer, Event, Permanent
from fanline.postgres.arrays import array_literal
from fanline.postgres.database import Connection
from fanline.producers.ids import ErasedUser, WireId

analytics = Consumer("analytics", importance="low", database_defaults=False)

# Each type's column, and the field that says whose count it is.
_COUNTED = {
    "post.created": ("posts", "author_id"),
    "post.deleted": ("deletes", "author_id"),
    "follow.created": ("follows_gained", "followee_id"),
    "follow.deleted": ("follows_lost", "followee_id"),
    "push.sent": ("pushes", "by_author"),
}
_COUNT = """
    SELECT fanline.count_activity(%s, ARRAY(SELECT to_timestamp(unnest(%s::float8[]))), %s, %s)
"""


class Activity(Struct):
    author_id: WireId | None = None
    followee_id: WireId | None = None
    by_author: list[tuple[WireId, Annotated[int, Meta(ge=0, lt=2**31)]]] | None = None
    created_at: Annotated[datetime, Meta(tz=True)] | None = None
    """Set for a post that came with a time of its own."""


# One handler for all types, since two would wait for each other's row of the current hour.
@analytics.transactional(*_COUNTED, data=Activity)
async def count(events: list[Event[Activity]], db: Connection) -> None:
    rows = []
    for event in events:
        measure, field = _COUNTED[event.event_type]
        if (whose := getattr(event.data, field)) is None:
            raise Permanent(f"The data of {event.event_type} lacks {field}.")
        time = (event.data.created_at or event.occurred_at).timestamp()
        for author, amount in whose if isinstance(whose, list) else [(whose, 1)]:
            rows.append((int(author), time, measure, amount))
    if rows:
        await db.execute(_COUNT, [array_literal(column) for column in zip(*rows, strict=True)])


@analytics.transactional("user.erased", data=ErasedUser, batch_size=100)
async def erase(events: list[Event[ErasedUser]], db: Connection) -> None:
    users = [int(event.data.user_id) for event in events]
    await db.execute("SELECT fanline.erase_counts(%s::bigint[])", [users])
