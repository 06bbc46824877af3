"""Home timelines: fan-out on write, with celebrities' posts merged in when they are read.

The SQL functions of writes.sql read the current state, so events may come twice or out of order.
"""

from typing import Annotated, Any

from msgspec import Meta, Struct

from fanline import Consumer, Event, emit_async
from fanline.postgres.arrays import array_literal
from fanline.postgres.database import Connection
from fanline.postgres.queries import fetch
from fanline.producers.ids import ErasedUser, WireId

timeline = Consumer("timeline", importance="high", database_defaults=False)


class Post(Struct):
    post_id: WireId


class Chunk(Post):
    after_follower: WireId | None = None


class Follow(Struct):
    follower_id: WireId
    followee_id: WireId


class Audience(Struct):
    follower_ids: Annotated[list[WireId], Meta(max_length=1000)]


@timeline.transactional("post.created", data=Post)
async def fan_out(events: list[Event[Post]], db: Connection) -> None:
    await _apply_to_audiences("SELECT fanline.fan_out_posts(%s)", events, db)


@timeline.transactional("post.deleted", data=Post)
async def withdraw(events: list[Event[Post]], db: Connection) -> None:
    await _apply_to_audiences("SELECT fanline.withdraw_posts(%s)", events, db)


# One to a transaction, so that a chunk's size bounds what a crash repeats and a delete waits for.
@timeline.transactional("timeline.chunk", data=Chunk, batch_size=1)
async def continue_audience(events: list[Event[Chunk]], db: Connection) -> None:
    for event in events:
        after = event.data.after_follower
        cursor = await db.execute(
            "SELECT last FROM fanline.timeline_chunk(%s, %s) last WHERE last IS NOT NULL",
            [int(event.data.post_id), -1 if after is None else int(after)],
        )
        for (last,) in await cursor.fetchall():
            await _emit_chunk(db, event, str(last))


@timeline.transactional("follow.created", "follow.deleted", data=Follow, batch_size=250)
async def apply_follows(events: list[Event[Follow]], db: Connection) -> None:
    followers = array_literal([int(event.data.follower_id) for event in events])
    followees = array_literal([int(event.data.followee_id) for event in events])
    await db.execute("SELECT fanline.apply_follows(%s, %s)", [followers, followees])


@timeline.transactional("user.erased", data=ErasedUser, batch_size=100)
async def erase(events: list[Event[ErasedUser]], db: Connection) -> None:
    users = array_literal([int(event.data.user_id) for event in events])
    await db.execute("SELECT fanline.erase_timelines(%s)", [users])


@timeline.transactional("audience.erased", data=Audience, batch_size=5)
async def prune(events: list[Event[Audience]], db: Connection) -> None:
    users = array_literal([int(user) for event in events for user in event.data.follower_ids])
    await db.execute("SELECT fanline.await_timeline_writers()")
    await db.execute("SELECT fanline.prune_timelines(%s)", [users])


async def _apply_to_audiences(query: str, events: list[Event[Post]], db: Connection) -> None:
    """Runs the statement for the batch, and starts the chunks of the posts that it returns."""
    by_post = {int(event.data.post_id): event for event in events}
    for (post_id,) in await fetch(db, query, [array_literal(list(by_post))]):
        await _emit_chunk(db, by_post[post_id], None)


async def _emit_chunk(db: Connection, cause: Event[Any], after: str | None) -> None:
    chunk, event_id = Chunk(str(cause.data.post_id), after), cause.follow_up_id("chunk")
    await emit_async(
        db, "timeline.chunk", chunk, event_id=event_id, target=timeline.name, vip=cause.vip
    )
