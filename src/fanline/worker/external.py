"""Runs an external handler: lease, check the inbox, handle, write the inbox row, release.

Events run one by one and many at once, but each step around them serves a whole batch.
"""

import asyncio

from fanline import Event
from fanline.diagnosis import diagnose
from fanline.errors import NotNow, ServerAway
from fanline.handler import Handler
from fanline.lifecycle import keep_running, task_group
from fanline.store import inbox
from fanline.worker import events
from fanline.worker.attempts import attempt, blame
from fanline.worker.context import Context
from fanline.worker.delivery import Delivery, Results, ids_by_type
from fanline.worker.feeder import Slots
from fanline.worker.settle import Settler

_JOINING_SECONDS = 0.02


class External:
    def __init__(self, context: Context, handler: Handler, settler: Settler, slots: Slots) -> None:
        assert context.leases is not None
        self._context = context
        self._leases = context.leases
        self._handler = handler
        self._settler = settler
        self._slots = slots
        self._breaker = context.heartbeat.breakers[handler]
        self._processed = events.Processed(context)
        self._finished = Results()
        self._recording = asyncio.Lock()

    async def run(self, batch: list[Delivery]) -> None:
        skipped = Results()
        leased = await self._lease(batch, skipped)
        claimed = await self._check(leased, skipped)
        self._processed.learn_from(skipped)
        if unclaimed := [delivery for delivery in leased if delivery not in claimed]:
            await self._leases.release([delivery.event_id for delivery in unclaimed])
        with self._breaker.batch() as began:
            async with task_group() as running:
                for delivery, event in claimed.items():
                    running.create_task(self._handle(delivery, event, began))
                await self._settler.settle(skipped, self._handler)
                self._slots.free([delivery for delivery in batch if delivery not in claimed])

    async def _lease(self, batch: list[Delivery], skipped: Results) -> list[Delivery]:
        batch = await self._processed.leave_out(batch, skipped)
        batch = events.without_repeats(batch, skipped)
        if not batch:
            return []
        try:
            won = await self._leases.acquire([delivery.event_id for delivery in batch])
        except NotNow as error:
            skipped.fail(batch, error)
            return []
        lost = [delivery for position, delivery in enumerate(batch) if position not in won]
        skipped.fail(lost, NotNow("Another worker holds its lease."))
        return [delivery for position, delivery in enumerate(batch) if position in won]

    async def _check(self, leased: list[Delivery], skipped: Results) -> dict[Delivery, Event]:
        context, fresh = self._context, leased
        if not leased:
            return {}
        try:
            async with context.connection() as db:
                fresh = await events.leave_out_known(db, context.consumer.name, leased, skipped)
                if any(delivery.suspect for delivery in fresh):
                    await context.marks.set(db, fresh, alone=self._slots.is_alone)
        except ServerAway as error:
            skipped.fail(fresh, error)
            return {}
        fresh = await events.with_payloads(context, fresh, skipped)
        return events.decode(context, self._handler, fresh, skipped)

    async def _handle(self, delivery: Delivery, event: Event, began: float) -> None:
        error = await attempt(self._context, self._handler, [delivery], event)
        if error is None:
            self._finished.done.append(delivery)
            self._breaker.succeeded()
        else:
            failure = blame(self._breaker, delivery, error, diagnose(error), began)
            self._finished.failed.append(failure)
        # A group commit: the first to finish records all that have joined it when its turn comes.
        if len(self._finished.done) + len(self._finished.failed) == 1:
            async with self._recording:
                if 1 < self._slots.busy <= self._handler.capacity // 2:
                    await asyncio.sleep(_JOINING_SECONDS)  # No waiting event needs its slot.
                finished, self._finished = self._finished, Results()
                await self._record(finished)

    async def _record(self, finished: Results) -> None:
        context = self._context
        deliveries = [*finished.done, *(failure.delivery for failure in finished.failed)]
        recorded = not finished.done

        async def write() -> None:
            nonlocal recorded
            async with context.connection() as db:
                await inbox.add(db, context.consumer.name, ids_by_type(finished.done))
            recorded = True

        if not recorded:
            # The effects have happened, so the leases are held until the database is back.
            await keep_running(write, context.stop)
        await self._leases.release([delivery.event_id for delivery in deliveries])
        if recorded:
            context.processed.remember(ids_by_type(finished.done))
            await self._settler.settle(finished, self._handler)
        self._slots.free(deliveries)
