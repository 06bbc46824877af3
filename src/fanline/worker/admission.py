"""Puts a limited handler's events in line. They run once a worker takes them under the limits.

All of them go this way, and at the speed of an insert. So no backlog of one `per` value stands
before another's event in the lane.
"""

from dataclasses import dataclass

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
        batch = await self.not_in_inbox(self.in_order(batch), results)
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
        await self.settle(results)
