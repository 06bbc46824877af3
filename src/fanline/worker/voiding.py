"""Finds the copies that must go no further."""

from collections.abc import Sequence

from fanline.store import attempts, recalls
from fanline.worker.delivery import Delivery
from fanline.worker.pools import Pools


async def void_among(pools: Pools, consumer: str, deliveries: Sequence[Delivery]) -> set[Delivery]:
    """They were recalled, or their event is erased."""
    copies = [(each.event_id, each.state.due) for each in deliveries]
    async with pools.connection() as db:
        return {deliveries[index] for index in await recalls.void(db, consumer, copies)}


async def passed_on_among(pools: Pools, consumer: str, batch: Sequence[Delivery]) -> set[Delivery]:
    """Members of a redelivered pack that have gone on alone.

    If such a copy never reached its queue, its row has the accounting resend it.
    """
    members = {each: (each.event_id, each.packed_at) for each in batch if each.packed_at}
    if not members:
        return set()
    async with pools.connection() as db:
        indexes = set(await attempts.passed_on(db, consumer, list(members.values())))
    return {each for index, each in enumerate(members) if index in indexes}
