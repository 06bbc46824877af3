"""Turns posts into deliveries: a row and an event for each device that is to be notified.

A batch is one statement. It takes a bounded chunk of each post's audience, and the event for the
next chunk commits with it, so a crash resumes and other posts get their turn in between.
"""

from fanline import Event, emit_many_async
from fanline.consumers.push.events import PLAN, Audience
from fanline.postgres.arrays import array_literal
from fanline.postgres.database import Connection

# A chunk ends at whichever comes first. Followers bound the work when few of them have a device.
# Devices bound the sends that another post finds ahead of it in the queue.
CHUNK_FOLLOWERS = 20_000
CHUNK_DEVICES = 1000
# The posts of a large batch share these, down to `_SMALLEST_CHUNK` each.
_BATCH_FOLLOWERS = 1_000_000
_BATCH_DEVICES = 20_000
# The next chunk repeats the last follower, so this has to exceed one user's devices.
_SMALLEST_CHUNK = 200

_PLAN = "SELECT * FROM fanline.plan_pushes(%s, %s, %s, %s, %s, %s)"


async def plan(events: list[Event[Audience]], db: Connection) -> None:
    batch = [
        array_literal([int(event.data.post_id) for event in events]),
        array_literal([int(event.data.first_follower) for event in events]),
        array_literal([event.vip for event in events]),
        min(event.occurred_at for event in events),
        min(CHUNK_FOLLOWERS, max(_SMALLEST_CHUNK, _BATCH_FOLLOWERS // len(events))),
        min(CHUNK_DEVICES, max(_SMALLEST_CHUNK, _BATCH_DEVICES // len(events))),
    ]
    cursor = await db.execute(_PLAN, batch)
    unfinished = [(events[place - 1], follower) for place, follower in await cursor.fetchall()]
    for vip in {event.vip for event, _ in unfinished}:
        lane = [(event, follower) for event, follower in unfinished if event.vip == vip]
        await emit_many_async(
            db,
            PLAN,
            [Audience(str(event.data.post_id), str(follower)) for event, follower in lane],
            event_ids=[event.follow_up_id(PLAN) for event, _ in lane],
            target="push",
            vip=vip,
        )
