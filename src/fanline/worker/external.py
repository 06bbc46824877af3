"""Runs an external handler: lease, check the inbox, handle, write the inbox row, release.

Events run one by one and many at once, but each step around them serves a whole batch.
"""

import asyncio
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

from fanline import Event
from fanline.diagnosis import Kind, diagnose
from fanline.errors import NotNow, ServerAway, SomeFailed
from fanline.lifecycle import keep_running, task_group
from fanline.sequels import given, results_by_id
from fanline.store import inbox
from fanline.worker.delivery import Delivery, Results, ids_by_type
from fanline.worker.parts import InParts, Tried
from fanline.worker.runner import Runner
from fanline.worker.transactional import commit

THEN_CONNECTIONS = 4
"""How many calls of one `then` run at once in a worker."""
_JOINING_SECONDS = 0.02


@dataclass
class External(Runner):
    _finished: Results = field(default_factory=Results)
    _recording: asyncio.Lock = field(default_factory=asyncio.Lock)
    _committing: asyncio.Semaphore = field(
        default_factory=lambda: asyncio.Semaphore(THEN_CONNECTIONS)
    )

    async def run(self, batch: list[Delivery]) -> None:
        skipped = Results()
        ready = await self.in_turn(
            await self.without_copies(self.in_order(batch), skipped), skipped
        )
        leased = await self._lease(ready, skipped)
        fresh = leased and await self.not_in_inbox(leased, skipped)
        events = self.decode(await self.prepare(fresh, skipped), skipped)
        self.learn_from(skipped)
        await self._release([delivery for delivery in leased if delivery not in events])
        with self.breaker.batch(has_untried=any(d.state.is_untried for d in batch)) as began:
            async with task_group() as running:
                for delivery, event in events.items():
                    running.create_task(self._handle(delivery, event, began))
                await self.settle(skipped)
                self.slots.free([delivery for delivery in batch if delivery not in events])

    async def _lease(self, batch: list[Delivery], skipped: Results) -> list[Delivery]:
        assert self.leases is not None
        try:
            won = await self.leases.acquire([each.event_id for each in batch]) if batch else set()
        except NotNow as error:
            skipped.fail(batch, error)
            return []
        lost = [delivery for delivery in batch if delivery.event_id not in won]
        skipped.fail(lost, NotNow("Another worker holds its lease."))
        return [delivery for delivery in batch if delivery.event_id in won]

    async def _release(self, leased: list[Delivery]) -> None:
        if leased and self.leases:
            await self.leases.release([delivery.event_id for delivery in leased])

    async def _call_out(
        self, batch: list[Delivery], argument: Event | list[Event]
    ) -> tuple[BaseException | None, Any]:
        assert self.leases is not None
        # With any limit, since an operator can add a `max_running`.
        with self.leases.calling(self.heartbeat.worker_id) if self.handler.limit else nullcontext():
            return await self.call(self.handler, batch, argument)

    async def _handle(self, delivery: Delivery, event: Event, began: float) -> None:
        own = Results()
        if not self.handler.limit or await self.holding.pacing.wait_for_slot([delivery], own):
            error, result = await self._call_out([delivery], event)
            if error is not None:
                own.failed.append(self.blame(delivery, error, diagnose(error), began))
            else:
                self.breaker.succeeded()
                if not await self._follow_up(delivery, result, own, began):
                    await self._release([delivery])
                    self.slots.free([delivery])
                    return
        # A group commit: the first to finish records all that have joined it when its turn comes.
        is_first = not self._finished
        self._finished.add(own)
        if is_first:
            async with self._recording:
                if 1 < self.slots.busy <= self.handler.capacity // 2 and not self._is_awaited:
                    await asyncio.sleep(_JOINING_SECONDS)  # No waiting event needs its slot.
                finished, self._finished = self._finished, Results()
                recorded = await self._record(finished.done)
                await self._release(finished.deliveries)
                if recorded:
                    await self.settle(finished)
                self.slots.free(finished.deliveries)

    @property
    def _is_awaited(self) -> bool:
        """Whether a held event may be waiting for one that has finished."""
        limit = self.handler.limit
        return bool(limit and limit.max_running) or any(each.seq for each in self._finished.done)

    async def _follow_up(
        self, delivery: Delivery, result: object, results: Results, began: float
    ) -> bool:
        """Commits the result, if the handler has a `then`. False if a stop came before it could."""
        if (then := self.handler.then) is None:
            results.done.append(delivery)
            return True
        outcome: list[Tried] = []

        async def write() -> None:
            async with self._committing:
                tried = await commit(self, given(then, result), [delivery])
            # The effect has happened, so its result is kept until the database is back.
            if tried.failure and tried.database_is_away:
                raise ServerAway(str(tried.failure[0]))
            outcome.append(tried)

        await keep_running(write, self.stop)
        for tried in outcome:
            if tried.failure:
                results.failed.append(self.blame(delivery, *tried.failure, began))
            else:
                results.add(tried.results)
                results.duplicate += tried.known
        return bool(outcome)

    async def _record(self, done: list[Delivery]) -> bool:
        """Writes the inbox rows. False if a stop came before it could."""
        recorded = not done or self.handler.then is not None

        async def write() -> None:
            nonlocal recorded
            async with self.pools.connection() as db:
                await inbox.add(db, self.consumer, ids_by_type(done))
            recorded = True

        if not recorded:
            # The effects have happened, so the leases are held until the database is back.
            await keep_running(write, self.stop)
        return recorded


@dataclass
class ExternalBatches(InParts, External):
    """For a handler that takes a list."""

    async def attempt(self, part: list[Delivery], began: float) -> Tried:
        results = Results()
        leased = await self._lease(part, results)
        try:
            events = self.decode(leased and await self.not_in_inbox(leased, results), results)
            tried = Tried(results, events)
            if events:
                await self._call(tried, began)
            if not await self._record(results.done):
                results.done.clear()
            return tried
        finally:
            await self._release(leased)

    async def _call(self, tried: Tried, began: float) -> None:
        batch, errors = list(tried.events), dict[str, BaseException]()
        error, returned = await self._call_out(batch, list(tried.events.values()))
        ids = [event.event_id for event in tried.events.values()]
        if isinstance(error, SomeFailed):
            errors, returned, error = error.errors, error.results, error.flaw_for(ids)
        if error is not None:
            tried.failure = error, (diagnosis := diagnose(error))
            tried.concerns_all = diagnosis.kind in (Kind.AWAY, Kind.LATER)
            return
        results = results_by_id(ids, returned)
        async with task_group() as following:
            for each, event_id in zip(batch, ids, strict=True):
                if (own := errors.get(event_id)) is not None:
                    tried.results.failed.append(self.blame(each, own, diagnose(own), began))
                else:
                    result = results.get(event_id)
                    following.create_task(self._follow_up(each, result, tried.results, began))
