"""Runs a batch in one call, and takes one that fails apart.

Each part is settled as it ends, and only the failure of an event that ran alone counts.
"""

import asyncio
import random
import time
from abc import abstractmethod
from dataclasses import dataclass, field

from msgspec.structs import replace

from fanline import Event
from fanline.diagnosis import Diagnosis, Kind
from fanline.errors import NotNow, TimeLimitExceeded
from fanline.lifecycle import task_group
from fanline.postgres.driver_errors import as_psycopg
from fanline.retry_state import summary
from fanline.splitting import culprit_among, split
from fanline.worker.breaker import RUN_THAT_OPENS
from fanline.worker.delivery import Delivery, Failed, Results, hiding
from fanline.worker.order import behind
from fanline.worker.runner import Runner

_LOCK_TIMEOUT = "55P03"
# Splitting goes on for this long, or for the shorter time while every part fails as in an outage.
_SPLITTING_SECONDS = 30
_SPLITTING_IN_VAIN_SECONDS = 1


@dataclass
class Tried:
    """How one call went. Its `results` hold only if it has no failure."""

    results: Results
    events: dict[Delivery, Event]
    known: list[Delivery] = field(default_factory=list)
    """Their ids were in the inbox already."""
    failure: tuple[BaseException, Diagnosis] | None = None
    reached_handler: bool = True
    """False if the failure is that of the worker's own statements, which no split can mend."""
    concerns_all: bool = False
    """The failure is each event's, so that more calls would only add to it."""

    @property
    def database_is_away(self) -> bool:
        if self.failure is None:
            return False
        error, diagnosis = self.failure
        return not self.reached_handler or (diagnosis.kind is Kind.AWAY and bool(as_psycopg(error)))


class _Splitting:
    def __init__(self, began: float, settling: asyncio.TaskGroup) -> None:
        self.began = began
        """On the breaker's clock."""
        self.settling = settling
        """A failure waits for the broker's confirm, and the next part need not."""
        self.until = time.monotonic() + _SPLITTING_SECONDS
        self.in_vain_at = time.monotonic() + _SPLITTING_IN_VAIN_SECONDS
        self.apart = Results()

    def set_apart(self, part: list[Delivery], error: BaseException) -> None:
        """They come back through a retry queue, to run singly and side by side."""
        later = behind([*part, *(each.delivery for each in self.apart.failed)], part)
        self.apart.held += later
        waiting = {each.delivery for each in later}
        part = [delivery for delivery in part if delivery not in waiting]
        for delivery in part:
            began = delivery.state.batch_began or self.began
            delivery.state = replace(delivery.state, runs_singly=True, batch_began=began)
        self.apart.fail(part, NotNow(f"It is to run alone, after {summary(error, hiding(part))}"))


@dataclass
class InParts(Runner):
    @abstractmethod
    async def attempt(self, part: list[Delivery], began: float) -> Tried:
        """One call of the handler. Without a failure, what is `done` is in the inbox."""

    async def run(self, batch: list[Delivery]) -> None:
        with self.breaker.batch(has_untried=any(d.state.is_untried for d in batch)) as began:
            if self.slots.mode.separately:
                async with task_group() as running:
                    for delivery in batch:
                        running.create_task(self._run([delivery], began))
            else:
                await self._run(self.in_order(batch), began)

    async def _run(self, batch: list[Delivery], began: float) -> None:
        skipped = Results()
        fresh = await self.prepare(await self.without_copies(batch, skipped), skipped)
        self.learn_from(skipped)
        if len(fresh) < len(batch):
            await self.settle(skipped)
        if fresh:
            async with task_group() as settling:
                splitting = _Splitting(began, settling)
                order = self.holding.order if self.handler.transactional else None
                first, later = await order.split_ready(fresh) if order else (fresh, [])
                await self._run_part(first, splitting)
                if order and later:
                    await order.wait_for(later)
                    await self._run_part(later, splitting)
            if apart := splitting.apart.failed:
                if sum(each.delivery.state.is_untried for each in apart) >= RUN_THAT_OPENS:
                    # Enough of them will run singly to show an outage, so this batch need not.
                    self.breaker.withdraw({delivery.event_id for delivery in fresh})
                # Bad events often stand together, and the first few to run must not all be bad.
                random.shuffle(apart)
                await self.settle(splitting.apart)
        self.slots.free(batch)

    async def _run_part(
        self, part: list[Delivery], splitting: _Splitting, guess: bool = True
    ) -> None:
        # For each part anew, since an earlier one may have failed.
        waiting, given = Results(), len(part)
        part = await self.in_turn(part, waiting)
        pacing = self.holding.pacing
        if part and self.handler.limit and not await pacing.wait_for_slot(part, waiting):
            part = []
        if len(part) < given:
            splitting.settling.create_task(self.settle(waiting))
        if not part:
            return
        tried = await self.attempt(part, splitting.began)
        if tried.failure is None or not tried.failure[1].suggests_outage:
            splitting.in_vain_at = time.monotonic() + _SPLITTING_IN_VAIN_SECONDS
        if tried.failure is None:
            await self._finish(tried.results, tried.known)
            return
        error, diagnosis = tried.failure
        if self.slots.mode.separately and diagnosis.sqlstate == _LOCK_TIMEOUT:
            part[0].state = replace(part[0].state, blocked=True)
            splitting.set_apart(part, error)
        elif not tried.reached_handler:
            self.breaker.met_outage(summary(error), {part[0].event_id: splitting.began})
            await self.settle(Results(failed=[Failed(d, error, diagnosis, None) for d in part]))
        elif len(part) == 1 or tried.concerns_all:
            failed = [self.blame(each, error, diagnosis, splitting.began) for each in part]
            splitting.settling.create_task(self.settle(Results(failed=failed)))
        else:
            await self._split(part, tried, splitting, guess)

    async def _split(
        self, part: list[Delivery], tried: Tried, splitting: _Splitting, guess: bool
    ) -> None:
        assert tried.failure is not None
        error, diagnosis = tried.failure
        # One key's events are no witnesses for each other: only its first will run. Nor are
        # those that keep coming back, or they would keep each other from dying.
        untried = [each for each in tried.events if each.state.is_untried]
        witnesses = {each.key or each for each in untried if each not in tried.known}
        if diagnosis.suggests_outage and len(witnesses) > 1:
            self.breaker.batch_met_outage()
        held = culprit_among(list(tried.events.values()), error) if guess else None
        culprit = None if held is None else part.index(list(tried.events)[held])
        for smaller, worth_a_guess in split(part, culprit):
            is_late = time.monotonic() > min(splitting.until, splitting.in_vain_at)
            if self.stop.is_set() or not self.heartbeat.may_consume:
                self.marks.given_back(smaller)
            elif is_late or TimeLimitExceeded in diagnosis.classes:
                splitting.set_apart(smaller, error)
            else:
                await self._run_part(smaller, splitting, worth_a_guess)

    async def _finish(self, results: Results, known: list[Delivery]) -> None:
        if results.done:
            self.breaker.succeeded()
        if known:
            gone = await self.not_in_inbox(known, results)
            results.fail(gone, NotNow("Its inbox row was removed meanwhile."))
            self.learn_from(results)
        await self.settle(results)
