"""Finds how far each lane has got, so that expiry keeps the guard against a copy in it."""

from contextlib import suppress

from fanline.errors import ServerAway
from fanline.outbox_relay.accounting.looking import look_twice
from fanline.outbox_relay.accounting.verdict import NEVER, Look
from fanline.postgres import database
from fanline.settings import Settings
from fanline.store import consumers as registry

_NOTE = """
    INSERT INTO fanline.watermarks (consumer, vip, passed_at) VALUES (%s, %s, %s)
    ON CONFLICT (consumer, vip) DO UPDATE SET passed_at = excluded.passed_at
"""


async def note_how_far_lanes_are(settings: Settings) -> None:
    """For expiry. A lane that cannot be seen has got nowhere, so its consumer keeps its rows."""
    async with database.connection(settings) as db:
        names = [consumer.name for consumer in await registry.active(db)]
        looks: dict[str, list[Look]] = {}
        with suppress(ServerAway):
            looks = await look_twice(settings, db, names) if names else {}
        for name in names:
            for vip in (True, False):
                times = [
                    look.lanes[vip].passed_at if look.lanes[vip].ready else look.logged_until
                    for look in looks.get(name, [])
                ]
                await db.execute(_NOTE, [name, vip, min(times, default=NEVER)])
