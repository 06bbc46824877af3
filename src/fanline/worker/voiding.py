"""Finds the copies that must go no further, since they were recalled or their event is erased."""

from collections.abc import Sequence

from fanline.store import recalls
from fanline.worker.delivery import Delivery
from fanline.worker.pools import Pools


async def void_among(pools: Pools, consumer: str, deliveries: Sequence[Delivery]) -> set[Delivery]:
    copies = [(each.event_id, each.state.due) for each in deliveries]
    async with pools.connection() as db:
        return {deliveries[index] for index in await recalls.void(db, consumer, copies)}
