"""Turns posts into deliveries: a row and an event for each device that is to be notified.

A batch is one statement. It takes a bounded chunk of each post's audience, and the event for the
next chunk commits with it, so a crash resumes and other posts get their turn in between.
"""

from consumers.push.consent import OBJECTION
from consumers.push.events import PLAN, SEND, Audience
from fanline import Event, emit_many_async
from fanline.database import Connection

# A chunk ends at whichever comes first. Followers bound the work when few of them have a device.
# Devices bound the sends that another post finds ahead of it in the queue.
CHUNK_FOLLOWERS = 20_000
CHUNK_DEVICES = 1000
# The posts of a large batch share these, down to `_SMALLEST_CHUNK` each.
_BATCH_FOLLOWERS = 200_000
_BATCH_DEVICES = 20_000
# The next chunk repeats the last follower, so this has to exceed one user's devices.
_SMALLEST_CHUNK = 200

# Returns the events, by their place in the batch, whose audience goes on, and where it does.
_PLAN_CHUNKS = f"""
    WITH chunk AS MATERIALIZED (
        SELECT event.*, post.author_id
        FROM unnest(%(posts)b::bigint[], %(firsts)b::bigint[], %(vips)b::boolean[])
             WITH ORDINALITY AS event (post_id, first_follower, vip, place),
        LATERAL (
            SELECT author_id FROM fanline.posts WHERE id = event.post_id AND deleted_at IS NULL
            OFFSET 0
        ) post
        WHERE EXISTS (SELECT FROM fanline.devices WHERE disabled_at IS NULL)
    ), pair AS MATERIALIZED (
        SELECT chunk.place, chunk.post_id, chunk.author_id, chunk.vip, reached.*
        FROM chunk, LATERAL (
            SELECT follower.id AS user_id, device.id AS device_id
            FROM (
                SELECT follower_id AS id FROM fanline.follows
                WHERE followee_id = chunk.author_id AND follower_id >= chunk.first_follower
                ORDER BY follower_id LIMIT %(followers)s
            ) follower, LATERAL (
                -- OFFSET 0 keeps it a probe per follower, whatever the statistics say.
                SELECT id FROM fanline.devices WHERE user_id = follower.id AND disabled_at IS NULL
                OFFSET 0
            ) device
            ORDER BY follower.id LIMIT %(devices)s
        ) reached
    ), planned AS (
        INSERT INTO fanline.push_deliveries (post_id, device_id, user_id, author_id)
        SELECT post_id, device_id, user_id, author_id FROM pair
        WHERE user_id <> author_id AND {OBJECTION} IS NULL
        ORDER BY post_id, device_id
        ON CONFLICT DO NOTHING
        RETURNING post_id, device_id
    ), emitted AS (
        INSERT INTO fanline.outbox (event_id, event_type, payload, target, vip)
        SELECT 'push:' || post_id || ':' || device_id, '{SEND}',
               json_build_object('post_id', post_id::text, 'device_id', device_id::text),
               'push', post_id IN (SELECT post_id FROM chunk WHERE vip)
        FROM planned
    ), filled AS (
        SELECT place, max(user_id) AS last_follower FROM pair
        GROUP BY place HAVING count(*) = %(devices)s
    )
    SELECT place, last_follower FROM filled
    UNION ALL
    SELECT chunk.place, beyond.follower_id
    FROM chunk, LATERAL (
        SELECT follower_id FROM fanline.follows
        WHERE followee_id = chunk.author_id AND follower_id >= chunk.first_follower
        ORDER BY follower_id OFFSET %(followers)s LIMIT 1
    ) beyond
    WHERE chunk.place NOT IN (SELECT place FROM filled)
"""


async def plan(events: list[Event[Audience]], db: Connection) -> None:
    batch = {
        "posts": [int(event.data.post_id) for event in events],
        "firsts": [int(event.data.first_follower) for event in events],
        "vips": [event.vip for event in events],
        "followers": min(CHUNK_FOLLOWERS, max(_SMALLEST_CHUNK, _BATCH_FOLLOWERS // len(events))),
        "devices": min(CHUNK_DEVICES, max(_SMALLEST_CHUNK, _BATCH_DEVICES // len(events))),
    }
    # The limits make the statement look costly enough to compile, which takes longer than it runs.
    await db.execute("SET LOCAL jit = off")
    # Unprepared, since a plan made while the tables were empty would scan them for ever.
    cursor = await db.execute(_PLAN_CHUNKS, batch, prepare=False)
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
