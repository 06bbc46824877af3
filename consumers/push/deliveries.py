"""The only writer of `push_deliveries`, which has a row for each post and device to notify."""

from datetime import datetime

import msgspec

from fanline import Event, emit_many_async
from fanline.consumers.push.notification import Notification
from fanline.postgres.arrays import array_literal
from fanline.postgres.coalescing import Coalescer
from fanline.postgres.database import Connection, Pool
from fanline.postgres.queries import fetch, fetch_value
from fanline.producers.ids import ErasedUser, WireId

# A chunk ends at whichever comes first. Followers bound the work when few of them have a device.
# Devices bound the sends that another post finds ahead of it in the queue.
CHUNK_FOLLOWERS = 20_000
CHUNK_DEVICES = 1000
# The posts of a large batch share these, down to `_SMALLEST_CHUNK` each.
_BATCH_FOLLOWERS = 1_000_000
_BATCH_DEVICES = 20_000
# The next chunk repeats the last follower, so this has to exceed one user's devices.
_SMALLEST_CHUNK = 200
PURGE_ROWS = 50_000
MAX_TEXT_CHARACTERS = 4096

EXPIRE = """
    DELETE FROM fanline.push_deliveries WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM fanline.push_deliveries WHERE planned_at < %(cutoff)s
        ORDER BY planned_at LIMIT %(rows)s FOR UPDATE SKIP LOCKED))
"""
# It never waits for a row that a sender is recording, so the two cannot deadlock.
_PURGE = """
    DELETE FROM fanline.push_deliveries WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM fanline.push_deliveries
        WHERE user_id = ANY (%(users)s::bigint[]) OR author_id = ANY (%(users)s::bigint[])
        LIMIT %(rows)s FOR UPDATE SKIP LOCKED))
"""
_NOT_YET_PURGED = """
    SELECT id FROM unnest(%(users)s::bigint[]) AS id
    WHERE (SELECT true FROM fanline.push_deliveries WHERE user_id = id OR author_id = id LIMIT 1)
"""
# An import that ran beside the erasure can have added some.
_DELETE_DEVICES = """
    SELECT id, fanline.delete_devices_of(id) FROM fanline.users
    WHERE id = ANY (%s::bigint[]) AND erased_at IS NOT NULL
"""


class Audience(msgspec.Struct, frozen=True, gc=False):
    """The followers of a post's author, from one of them onwards."""

    post_id: WireId
    first_follower: WireId = 0


class PlannedPush(msgspec.Struct, frozen=True, gc=False):
    post_id: WireId
    device_id: WireId


class Checked(msgspec.Struct, frozen=True, gc=False):
    """A pending push, with either the reason to skip it or what to send."""

    post_id: int
    device_id: int
    objection: str | None
    notification: Notification | None


async def plan(events: list[Event[Audience]], db: Connection) -> None:
    """Adds a row and a `push.send` event for each device in a chunk of each post's audience.

    The event for the next chunk commits with them, so a crash resumes and other posts get a turn.
    """
    batch = [
        array_literal([int(event.data.post_id) for event in events]),
        array_literal([int(event.data.first_follower) for event in events]),
        array_literal([event.vip for event in events]),
        min(event.occurred_at for event in events),
        min(CHUNK_FOLLOWERS, max(_SMALLEST_CHUNK, _BATCH_FOLLOWERS // len(events))),
        min(CHUNK_DEVICES, max(_SMALLEST_CHUNK, _BATCH_DEVICES // len(events))),
    ]
    cursor = await db.execute("SELECT * FROM fanline.plan_pushes(%s, %s, %s, %s, %s, %s)", batch)
    unfinished = [(events[place - 1], follower) for place, follower in await cursor.fetchall()]
    for vip in {event.vip for event, _ in unfinished}:
        lane = [(event, follower) for event, follower in unfinished if event.vip == vip]
        chunks = [Audience(str(event.data.post_id), str(follower)) for event, follower in lane]
        ids = [event.follow_up_id("push.plan") for event, _ in lane]
        await emit_many_async(db, "push.plan", chunks, event_ids=ids, target="push", vip=vip)


async def purge(events: list[Event[ErasedUser]], db: Connection) -> None:
    """Deletes some of the rows to and from erased users, and emits an event for the rest."""
    causes = {int(event.data.user_id): event for event in events}
    erased = await db.execute(_DELETE_DEVICES, [list(causes)])
    chunk = {"users": [row[0] for row in await erased.fetchall()], "rows": PURGE_ROWS}
    await db.execute(_PURGE, chunk, prepare=False)
    if users := [user for (user,) in await fetch(db, _NOT_YET_PURGED, chunk, prepare=False)]:
        again = [ErasedUser(str(user)) for user in users]
        ids = [causes[user].follow_up_id("push.purge") for user in users]
        await emit_many_async(db, "user.erased", again, event_ids=ids, target="push")


class Deliveries:
    """The statements before and after a send. Sends that run at the same time share them."""

    def __init__(self, pool: Pool, max_age: float) -> None:
        self._pool = pool
        self._max_age = max_age
        self.check = Coalescer(self._check)
        self.record = Coalescer(self._record, linger=0.02)
        self.disable_device = Coalescer(self._disable_devices)

    async def aclose(self) -> None:
        for coalescer in (self.check, self.record, self.disable_device):
            await coalescer.aclose()

    async def _check(self, keys: list[tuple[int, int]]) -> list[Checked | None]:
        """For each post and device. None where the push is no longer pending."""
        wanted = [*map(array_literal, zip(*keys, strict=True)), self._max_age, MAX_TEXT_CHARACTERS]
        async with self._pool.connection() as db:
            document = await fetch_value(db, "SELECT fanline.check_pushes(%s, %s, %s, %s)", wanted)
        rows = msgspec.json.decode(document, type=list[Checked])
        found = {(row.post_id, row.device_id): row for row in rows}
        return [found.get(key) for key in keys]

    async def _record(self, results: list[tuple[int, int, str | None]]) -> list[None]:
        """Each is a post, a device, and why the push was skipped, or None if it was sent."""
        columns = [array_literal(column) for column in zip(*results, strict=True)]
        async with self._pool.connection() as db:
            await db.execute("SELECT fanline.settle_pushes(%s, %s, %s)", columns)
        return [None] * len(results)

    async def _disable_devices(self, devices: list[tuple[int, str, datetime]]) -> list[None]:
        """Each is a device, the provider's reply, and since when the device is gone."""
        statement = "SELECT fanline.disable_devices(%b::bigint[], %b::text[], %b::timestamptz[])"
        async with self._pool.connection() as db:
            await db.execute(statement, [list(column) for column in zip(*devices, strict=True)])
        return [None] * len(devices)
