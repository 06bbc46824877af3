"""Runs a transactional handler's batch, and takes one that fails apart. Each part is settled as it
ends, and only the failure of an event that ran alone counts.
"""

import asyncio
import random
import time
from dataclasses import dataclass, field

from msgspec.structs import replace

from fanline.diagnosis import Diagnosis
from fanline.errors import NotNow, ServerAway, TimeLimitExceeded
from fanline.handler import Handler
from fanline.lifecycle import task_group
from fanline.retry_state import summary
from fanline.splitting import split, suspect_among
from fanline.worker import events
from fanline.worker.attempts import blame
from fanline.worker.breaker import RUN_THAT_OPENS
from fanline.worker.context import Context
from fanline.worker.delivery import Delivery, Failed, Results, ids_by_type
from fanline.worker.feeder import Slots
from fanline.worker.settle import Settler
from fanline.worker.transaction import CONFLICTS, Tried, transact

_CONFLICT_TRIES = 3
_LOCK_TIMEOUT = "55P03"
# Splitting goes on for this long, or for the shorter time while every part fails as in an outage.
_SPLITTING_SECONDS = 30
_SPLITTING_IN_VAIN_SECONDS = 1


@dataclass
class _Splitting:
    began: float
    """On the breaker's clock."""
    settling: asyncio.TaskGroup
    """A failure waits for the broker's confirm, and the next part need not."""
    until: float = field(default_factory=lambda: time.monotonic() + _SPLITTING_SECONDS)
    in_vain_at: float = field(default_factory=lambda: time.monotonic() + _SPLITTING_IN_VAIN_SECONDS)
    apart: Results = field(default_factory=Results)

    def is_too_slow(self, diagnosis: Diagnosis) -> bool:
        is_late = time.monotonic() > min(self.until, self.in_vain_at)
        return is_late or TimeLimitExceeded in diagnosis.classes

    def set_apart(self, part: list[Delivery], error: BaseException) -> None:
        """They come back through a retry queue, to run singly and side by side."""
        for delivery in part:
            began = delivery.journey.batch_began or self.began
            delivery.journey = replace(delivery.journey, runs_singly=True, batch_began=began)
        self.apart.fail(part, NotNow(f"It is to run alone, after {summary(error)}"))


class Transactional:
    def __init__(self, context: Context, handler: Handler, settler: Settler, slots: Slots) -> None:
        self._context = context
        self._handler = handler
        self._settler = settler
        self._slots = slots
        self._breaker = context.heartbeat.breakers[handler]
        self._processed = events.Processed(context)
        self._side_by_side = slots.mode.separately

    async def run(self, batch: list[Delivery]) -> None:
        with self._breaker.batch() as began:
            if not self._side_by_side:
                return await self._run(batch, began)
            async with task_group() as running:
                for delivery in batch:
                    running.create_task(self._run([delivery], began))
        return None

    async def _run(self, batch: list[Delivery], began: float) -> None:
        context, skipped = self._context, Results()
        fresh = await self._processed.leave_out(batch, skipped)
        fresh = events.without_repeats(fresh, skipped)
        if any(delivery.suspect for delivery in fresh):
            try:
                async with context.connection() as db:
                    await context.marks.set(db, fresh, alone=self._slots.is_alone)
            except ServerAway as away:
                skipped.fail(fresh, away)
                fresh = []
        fresh = await events.with_payloads(context, fresh, skipped)
        self._processed.learn_from(skipped)
        if len(fresh) < len(batch):
            await self._settle(skipped)
        if fresh:
            async with task_group() as settling:
                splitting = _Splitting(began, settling)
                await self._run_or_split(fresh, splitting)
            if apart := splitting.apart.failed:
                if sum(each.delivery.journey.is_untried for each in apart) >= RUN_THAT_OPENS:
                    self._breaker.withdraw({delivery.event_id for delivery in fresh})
                # Bad events often stand together, and the first few to run must not all be bad.
                random.shuffle(apart)
                await self._settle(splitting.apart)
        self._slots.free(batch)

    async def _run_or_split(
        self, part: list[Delivery], splitting: _Splitting, guess: bool = True
    ) -> None:
        for _ in range(_CONFLICT_TRIES):
            tried = await transact(self._context, self._handler, part, self._side_by_side)
            if tried.failure is None or tried.failure[1].sqlstate not in CONFLICTS:
                break
        if tried.failure is None or not tried.failure[1].suggests_outage:
            splitting.in_vain_at = time.monotonic() + _SPLITTING_IN_VAIN_SECONDS
        if tried.failure is None:
            return await self._finish(tried)
        error, diagnosis = tried.failure
        if self._side_by_side and diagnosis.sqlstate == _LOCK_TIMEOUT:
            part[0].journey = replace(part[0].journey, blocked=True)
            return splitting.set_apart(part, error)
        if not tried.reached_handler:
            self._breaker.met_outage(summary(error), {part[0].event_id: splitting.began})
            return await self._settle(
                Results(failed=[Failed(d, *tried.failure, None) for d in part])
            )
        if len(part) == 1:
            failure = blame(self._breaker, part[0], error, diagnosis, splitting.began)
            splitting.settling.create_task(self._settle(Results(failed=[failure])))
            return None
        if diagnosis.suggests_outage:
            self._breaker.met_outage(summary(error), {})
        held = suspect_among(list(tried.events.values()), error) if guess else None
        suspect = None if held is None else part.index(list(tried.events)[held])
        for smaller, worth_a_guess in split(part, suspect):
            if self._context.stop.is_set() or not self._context.heartbeat.may_consume:
                self._context.marks.given_back(smaller)
            elif splitting.is_too_slow(diagnosis):
                splitting.set_apart(smaller, error)
            else:
                await self._run_or_split(smaller, splitting, worth_a_guess)
        return None

    async def _finish(self, tried: Tried) -> None:
        context, results = self._context, tried.results
        if results.done:
            self._breaker.succeeded()
            context.processed.remember(ids_by_type(results.done))
        if tried.known:
            try:
                async with context.connection() as db:
                    gone = await events.leave_out_known(
                        db, context.consumer.name, tried.known, results
                    )
                results.fail(gone, NotNow("Its inbox row was removed meanwhile."))
            except ServerAway as away:
                results.fail(tried.known, away)
            self._processed.learn_from(results)
        await self._settle(results)

    async def _settle(self, results: Results) -> None:
        await self._settler.settle(results, self._handler)
