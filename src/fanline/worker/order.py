"""Keeps each key's events in commit order: one runs only when all before it are finished."""

from collections.abc import Iterable
from operator import attrgetter

from fanline.errors import ServerAway
from fanline.store import places
from fanline.worker.delivery import Delivery, Held, Results
from fanline.worker.pools import Pools


class Order:
    def __init__(self, consumer: str, pools: Pools) -> None:
        self._consumer = consumer
        self._pools = pools
        self._reached: dict[str, tuple[int, int]] = {}
        """By key, the generation and the number that `places` has yet to be told of."""
        self._freed: set[str] = set()

    @property
    def has_news(self) -> bool:
        return bool(self._reached or self._freed)

    async def in_turn(
        self, batch: list[Delivery], results: Results, *, one_each: bool
    ) -> list[Delivery]:
        """Those that may run now, in the order given, which `by_number` has made. Others are held.

        one_each: they do not commit together, so no event may rely on another in the batch.
        """
        if not (numbered := [delivery for delivery in batch if delivery.seq]):
            return batch
        if one_each:
            numbered = list({each.key: each for each in reversed(numbered)}.values())
        last = {delivery.key: delivery.seq for delivery in numbered}
        try:
            async with self._pools.connection() as db:
                in_hand = [delivery.seq for delivery in numbered]
                generation, blockers = await places.blockers(db, self._consumer, last, in_hand)
        except ServerAway as away:
            results.fail(batch, away)
            return []
        ready = []
        for delivery in batch:
            key, seq = delivery.key, delivery.seq
            if seq and seq > blockers.get(key, last[key]):
                results.held.append(Held(delivery, True, key))
            else:
                delivery.generation = generation
                ready.append(delivery)
        if blockers:  # Or a long history would be searched again for each event behind a dead one.
            for key, seq in {each.key: each.seq for each in reversed(numbered)}.items():
                if seq > blockers.get(key, seq):
                    self._reach(key, generation, blockers[key] - 1)
        return ready

    def finished(self, results: Results) -> None:
        for delivery in results.done:
            if delivery.seq:
                self._reach(delivery.key, delivery.generation, delivery.seq)
                self._freed.add(delivery.key)
        # The worker that did it may have died before it could say so.
        self._freed.update([delivery.key for delivery in results.duplicate if delivery.seq])

    async def write(self) -> set[str]:
        """Returns the handlers that have events held behind those that were finished."""
        reached, freed = self._reached, self._freed
        self._reached, self._freed = {}, set()
        try:
            async with self._pools.connection() as db:
                return await places.advance(db, self._consumer, reached, freed)
        except ServerAway:
            self._freed |= freed
            raise

    def _reach(self, key: str, generation: int, seq: int) -> None:
        self._reached[key] = max((generation, seq), self._reached.get(key, (0, 0)))


def by_number(batch: list[Delivery]) -> list[Delivery]:
    """Numbers rise with time across all keys, so this is close to the order of arrival."""
    return sorted(batch, key=attrgetter("seq"))


def behind(first: Iterable[Delivery], batch: Iterable[Delivery]) -> list[Held]:
    """Those of the batch that come after one of `first` in their key's order."""
    lowest = {each.key: each.seq for each in by_number(list(first))[::-1] if each.seq}
    return [
        Held(each, True, each.key) for each in batch if each.seq > lowest.get(each.key, each.seq)
    ]
