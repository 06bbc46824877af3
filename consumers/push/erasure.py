"""Removes what the push consumer holds about an erased user."""

from fanline import Event, emit_many_async
from fanline.consumers.push.events import ErasedUser
from fanline.postgres.database import Connection

CHUNK_ROWS = 50_000

# It never waits for a row that a sender is recording, so the two cannot deadlock.
_DELETE_CHUNK = """
    DELETE FROM fanline.push_deliveries WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM fanline.push_deliveries
        WHERE user_id = ANY (%(users)s::bigint[]) OR author_id = ANY (%(users)s::bigint[])
        LIMIT %(limit)s FOR UPDATE SKIP LOCKED
    ))
"""
_STILL_KNOWN = """
    SELECT id FROM unnest(%(users)s::bigint[]) AS id
    WHERE (SELECT true FROM fanline.push_deliveries WHERE user_id = id OR author_id = id LIMIT 1)
"""
# An import that ran beside the erasure can have added some.
_DELETE_DEVICES = """
    SELECT id, fanline.delete_devices_of(id) FROM fanline.users
    WHERE id = ANY (%s::bigint[]) AND erased_at IS NOT NULL
"""


async def purge(events: list[Event[ErasedUser]], db: Connection) -> None:
    causes = {int(event.data.user_id): event for event in events}
    erased = await db.execute(_DELETE_DEVICES, [list(causes)])
    chunk = {"users": [row[0] for row in await erased.fetchall()], "limit": CHUNK_ROWS}
    await db.execute(_DELETE_CHUNK, chunk, prepare=False)
    remaining = await db.execute(_STILL_KNOWN, chunk, prepare=False)
    if users := [user for (user,) in await remaining.fetchall()]:
        await emit_many_async(
            db,
            "user.erased",
            [ErasedUser(str(user)) for user in users],
            event_ids=[causes[user].follow_up_id("push.purge") for user in users],
            target="push",
        )
