"""A stored event is published at once, so no failover may undo what its message names."""

import pytest

from fanline.event import MAX_INLINE_BYTES
from fanline.postgres.queries import fetch_value
from fanline.services.messages import Sent
from fanline.sources import Source
from fanline.store import sources


@pytest.mark.parametrize(
    ("key", "data", "waits"),
    [
        (None, "{}", "off"),
        ("order:7", "{}", "on"),
        (None, f'"{"é" * (MAX_INLINE_BYTES // 2)}"', "on"),
    ],
    ids=["plain", "keyed", "large"],
)
async def test_a_parcel_with_a_key_or_a_large_payload_waits_for_the_standby(db, key, data, waits):
    shop, events = Source("shop"), [Sent("1", "order.paid", None, data, key)]
    await sources.register(db, {shop: []})
    async with db.transaction():
        await db.execute("SET LOCAL synchronous_commit = on")
        after = await sources.last_stored(db, shop)
        assert await sources.store(db, shop, events, ["order.paid"], after=after, last="a")
        assert await fetch_value(db, "SHOW synchronous_commit") == waits
