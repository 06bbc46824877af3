"""Runs an external handler: lease, check the inbox, handle, write the inbox row, release.

Events run one by one and many at once, but each step around them serves a whole batch.
"""

import asyncio
from dataclasses import dataclass, field

from fanline import Event
from fanline.diagnosis import diagnose
from fanline.errors import NotNow
from fanline.lifecycle import keep_running, task_group
from fanline.store import inbox
from fanline.worker.delivery import Delivery, Results, ids_by_type
from fanline.worker.redis_keys import Leases
from fanline.worker.runner import Runner

_JOINING_SECONDS = 0.02


@dataclass
class External(Runner):
    leases: Leases
    _finished: Results = field(default_factory=Results)
    _recording: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def run(self, batch: list[Delivery]) -> None:
        skipped = Results()
        leased = await self._lease(await self.without_copies(batch, skipped), skipped)
        fresh = leased and await self.not_in_inbox(leased, skipped)
        events = self.decode(await self.prepare(fresh, skipped), skipped)
        self.learn_from(skipped)
        if unused := [delivery.event_id for delivery in leased if delivery not in events]:
            await self.leases.release(unused)
        with self.breaker.batch(has_untried=any(d.state.is_untried for d in batch)) as began:
            async with task_group() as running:
                for delivery, event in events.items():
                    running.create_task(self._handle(delivery, event, began))
                await self.settle(skipped)
                self.slots.free([delivery for delivery in batch if delivery not in events])

    async def _lease(self, batch: list[Delivery], skipped: Results) -> list[Delivery]:
        try:
            won = await self.leases.acquire([each.event_id for each in batch]) if batch else set()
        except NotNow as error:
            skipped.fail(batch, error)
            return []
        lost = [delivery for delivery in batch if delivery.event_id not in won]
        skipped.fail(lost, NotNow("Another worker holds its lease."))
        return [delivery for delivery in batch if delivery.event_id in won]

    async def _handle(self, delivery: Delivery, event: Event, began: float) -> None:
        error = await self.call([delivery], event)
        if error is None:
            self._finished.done.append(delivery)
            self.breaker.succeeded()
        else:
            self._finished.failed.append(self.blame(delivery, error, diagnose(error), began))
        # A group commit: the first to finish records all that have joined it when its turn comes.
        if len(self._finished.done) + len(self._finished.failed) == 1:
            async with self._recording:
                if 1 < self.slots.busy <= self.handler.capacity // 2:
                    await asyncio.sleep(_JOINING_SECONDS)  # No waiting event needs its slot.
                finished, self._finished = self._finished, Results()
                await self._record(finished)

    async def _record(self, finished: Results) -> None:
        deliveries = [*finished.done, *(failure.delivery for failure in finished.failed)]
        recorded = not finished.done

        async def write() -> None:
            nonlocal recorded
            async with self.pools.connection() as db:
                await inbox.add(db, self.consumer, ids_by_type(finished.done))
            recorded = True

        if not recorded:
            # The effects have happened, so the leases are held until the database is back.
            await keep_running(write, self.stop)
        await self.leases.release([delivery.event_id for delivery in deliveries])
        if recorded:
            await self.settle(finished)
        self.slots.free(deliveries)
