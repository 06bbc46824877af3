"""Puts a limited handler's events in line. They run once a worker takes them under the limits.

All of them go this way, and at the speed of an insert. So no backlog of one `per` value stands
before another's event in the lane.
"""

from contextlib import suppress
from dataclasses import dataclass

from fanline.errors import ServerAway
from fanline.store import held
from fanline.store.recalls import EARLY_HEADER
from fanline.worker.batching import Waiting
from fanline.worker.delivery import Delivery, Held, Results
from fanline.worker.runner import Runner

# More would keep the event loop from starting other events on time.
_AT_ONCE = 250


@dataclass
class Admission(Runner):
    async def serve(self, waiting: Waiting) -> None:
        while await waiting.ready():
            if batch := waiting.take(_AT_ONCE):
                await self.run(batch)

    async def run(self, batch: list[Delivery]) -> None:
        limit, results = self.handler.limit, Results()
        assert limit is not None
        # Neither a copy nor an event that must wait for its key is to use up a limit.
        batch = await self.not_void(self.in_order(batch), results)
        batch = await self.not_in_inbox(batch, results)
        batch = await self.in_turn(batch, results)
        if limit.per is None:
            results.held += [Held(delivery, False, "") for delivery in batch]
        else:
            whole = await self.with_payloads(batch, results)
            for delivery, event in self.decode(whole, results).items():
                try:
                    results.held.append(Held(delivery, False, limit.value_for(event)))
                except (Exception, SystemExit) as error:
                    results.fail([delivery], error)
        await self._end_pauses(results.held)
        await self.settle(results)

    async def _end_pauses(self, events: list[Held]) -> None:
        """An event that an operator has sent early must not wait out its gate's `Retry-After`."""
        early = [each for each in events if EARLY_HEADER in (each.delivery.headers or ())]
        with suppress(ServerAway):
            for value in {each.value for each in early if not each.for_key}:
                async with self.pools.connection() as db:
                    await held.end_pause(db, self.consumer, self.handler.key, value)
