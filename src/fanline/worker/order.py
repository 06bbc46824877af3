"""Keeps each key's events in commit order: one runs only when all before it are finished.

PostgreSQL decides that, at the cost of a few lookups for each key. Under load, most events name a
predecessor that some worker has just finished. So the workers tell each other those numbers, and
ask only about the rest.
"""

import asyncio
import time
from collections.abc import Iterable
from contextlib import suppress
from operator import attrgetter

from fanline.errors import ServerAway
from fanline.store import places
from fanline.worker.delivery import Delivery, Held, Results
from fanline.worker.pools import Pools

# For fewer events, telling and reading would cost more than the lookups.
_WORTH_SHARING = 50
_PAUSES_SECONDS = (0, 0.005, 0.01)
_REMEMBERED = 50_000
# A rewind makes events unfinished, so what was read counts only for a moment.
_FRESH_SECONDS = 0.5
# One in so many events moves its place though nobody had to ask, which bounds the next search.
_PLACE_EVERY = 61


class Order:
    def __init__(self, consumer: str, worker: str, pools: Pools) -> None:
        self._consumer = consumer
        self._worker = worker
        self._pools = pools
        self._generation = self._read_up_to = 0
        self._read_at = 0.0
        self._recent: set[int] = set()
        self._older: set[int] = set()
        """Both have numbers that were finished in turn, in this generation."""
        self._asked: set[str] = set()
        self._news = places.Finished()

    @property
    def has_news(self) -> bool:
        return bool(self._news.freed)

    async def split_ready(self, batch: list[Delivery]) -> tuple[list[Delivery], list[Delivery]]:
        """What can run now, and the few whose predecessors another worker is likely to have."""
        if len(batch) < _WORTH_SHARING or not batch[-1].seq:
            return batch, []
        await self._catch_up()
        _, below = self._chains(batch, one_each=False)
        later = [each for each in batch if each.key in below]
        if len(later) > len(batch) // 2:
            return batch, []
        return [each for each in batch if each.key not in below], later

    async def wait_for(self, later: list[Delivery]) -> None:
        """Gives the other workers a moment, which costs less than to hold these."""
        for pause in _PAUSES_SECONDS:
            await asyncio.sleep(pause)
            await self._catch_up()
            if not self._chains(later, one_each=False)[1]:
                return

    async def _catch_up(self) -> None:
        with suppress(ServerAway):
            async with self._pools.connection() as db:
                read = await places.read_shared(db, self._consumer, self._worker, self._read_up_to)
            generation, self._read_up_to, numbers = read
            self._enter(generation)
            self._remember(numbers)
            self._read_at = time.monotonic()

    async def in_turn(
        self, batch: list[Delivery], results: Results, *, one_each: bool
    ) -> list[Delivery]:
        """Those that may run now, in the order given, which `by_number` has made. Others are held.

        one_each: they do not commit together, so no event may rely on another in the batch.
        """
        (last, below), blockers = self._chains(batch, one_each), dict[str, int]()
        # What was known when the batch was judged. A rewind may begin before the answer comes.
        generation = self._generation
        if below:
            in_hand = list(last.values()) if one_each else [each.seq for each in batch]
            try:
                async with self._pools.connection() as db:
                    latest, blockers = await places.blockers(db, self._consumer, below, in_hand)
            except ServerAway as away:
                results.fail(batch, away)
                return []
            self._enter(latest)
            if len(self._asked) > _REMEMBERED:
                self._asked.clear()
            self._asked.update(below)
        ready = []
        for each in batch:
            if each.seq and each.seq > blockers.get(each.key, last[each.key]):
                results.held.append(Held(each, True, each.key))
            else:
                each.generation = generation
                ready.append(each)
        return ready

    def finished(self, results: Results) -> None:
        news, asked = self._news, self._asked
        done = [each for each in results.done if each.seq]
        numbers = [each.seq for each in done if each.generation == self._generation]
        self._remember(numbers)
        news.numbers += numbers
        for each in done:
            if each.key in asked or not each.seq % _PLACE_EVERY:
                news.places[each.key] = each.generation, each.seq
        keys = {each.key for each in done}
        asked -= keys
        # The worker that did a duplicate may have died before it could say so.
        news.freed.update(keys, [each.key for each in results.duplicate if each.seq])

    async def write(self) -> set[str]:
        """Returns the handlers that have events held behind those that were finished."""
        news, self._news = self._news, places.Finished()
        if len(news.numbers) < _WORTH_SHARING:
            news.numbers.clear()
        try:
            generation = self._generation
            async with self._pools.connection() as db:
                return await places.record(db, self._consumer, self._worker, generation, news)
        except ServerAway:
            self._news.freed |= news.freed
            raise

    def _chains(
        self, batch: list[Delivery], one_each: bool
    ) -> tuple[dict[str, int], dict[str, int]]:
        """Each key's last number that may run, and the number below which it needs a look."""
        last: dict[str, int] = {}
        below: dict[str, int] = {}
        is_fresh = time.monotonic() < self._read_at + _FRESH_SECONDS
        recent, older = (self._recent, self._older) if is_fresh else (set(), set())
        for each in batch:
            key, previous = each.key, each.envelope.previous
            if not each.seq or (one_each and key in last):
                continue
            if not (previous == last.get(key, 0) or previous in recent or previous in older):
                below[key] = each.seq if previous is None else min(previous + 1, each.seq)
            last[key] = each.seq
        return last, below

    def _remember(self, numbers: Iterable[int]) -> None:
        if len(self._recent) > _REMEMBERED:
            self._older, self._recent = self._recent, set()
        self._recent.update(numbers)

    def _enter(self, generation: int) -> None:
        if generation != self._generation:
            self._generation, self._recent, self._older = generation, set(), set()
            self._news.numbers.clear()


def by_number(batch: list[Delivery]) -> list[Delivery]:
    """Numbers rise with time across all keys, so this is close to the order of arrival."""
    return sorted(batch, key=attrgetter("seq"))


def behind(first: Iterable[Delivery], batch: Iterable[Delivery]) -> list[Held]:
    """Those of the batch that come after one of `first` in their key's order."""
    lowest = {each.key: each.seq for each in by_number(list(first))[::-1] if each.seq}
    return [
        Held(each, True, each.key) for each in batch if each.seq > lowest.get(each.key, each.seq)
    ]
