"""Runs a transactional handler's batch, and takes one that fails apart.

Each part is settled as it ends, and only the failure of an event that ran alone counts.
"""

import asyncio
import random
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import psycopg
from msgspec.structs import replace

from fanline import Event
from fanline.diagnosis import Diagnosis, Kind, diagnose
from fanline.errors import FanlineError, NotNow, ServerAway, TimeLimitExceeded
from fanline.lifecycle import task_group
from fanline.logs import log
from fanline.postgres.database import RelayHint, deadline
from fanline.retry_state import summary
from fanline.splitting import culprit_among, split
from fanline.store import inbox
from fanline.worker.breaker import RUN_THAT_OPENS
from fanline.worker.delivery import Delivery, Failed, Results, hiding, ids_by_type
from fanline.worker.pools import OWN_SECONDS
from fanline.worker.runner import Runner
from fanline.worker.time_limit import Abandoned
from fanline.worker.transactions.base import BrokenTransaction

# A deadlock, and a serialisation failure.
_CONFLICTS = ("40P01", "40001")
_CONFLICT_TRIES = 3
_LOCK_TIMEOUT = "55P03"
_LONGEST_LOCK_WAIT_SECONDS = 2
_LIMIT_LOCK_WAITS = "SELECT set_config('lock_timeout', %(limit)s, true)"
# Splitting goes on for this long, or for the shorter time while every part fails as in an outage.
_SPLITTING_SECONDS = 30
_SPLITTING_IN_VAIN_SECONDS = 1


@dataclass
class _Tried:
    """How one transaction went. Its `results` hold only if it has no failure."""

    results: Results
    events: dict[Delivery, Event]
    known: list[Delivery] = field(default_factory=list)
    """Their ids were in the inbox already."""
    failure: tuple[BaseException, Diagnosis] | None = None
    reached_handler: bool = True
    """False if the failure is that of the worker's own statements, which no split can mend."""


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
        for delivery in part:
            began = delivery.state.batch_began or self.began
            delivery.state = replace(delivery.state, runs_singly=True, batch_began=began)
        self.apart.fail(part, NotNow(f"It is to run alone, after {summary(error, hiding(part))}"))


@dataclass
class Transactional(Runner):
    relay_hint: RelayHint

    async def run(self, batch: list[Delivery]) -> None:
        with self.breaker.batch(has_untried=any(d.state.is_untried for d in batch)) as began:
            if self.slots.mode.separately:
                async with task_group() as running:
                    for delivery in batch:
                        running.create_task(self._run([delivery], began))
            else:
                await self._run(batch, began)

    async def _run(self, batch: list[Delivery], began: float) -> None:
        skipped = Results()
        fresh = await self.prepare(await self.without_copies(batch, skipped), skipped)
        self.learn_from(skipped)
        if len(fresh) < len(batch):
            await self.settle(skipped)
        if fresh:
            async with task_group() as settling:
                splitting = _Splitting(began, settling)
                await self._run_part(fresh, splitting)
            if apart := splitting.apart.failed:
                if sum(each.delivery.state.is_untried for each in apart) >= RUN_THAT_OPENS:
                    # Enough of them will run singly to show an outage, so this batch need not.
                    self.breaker.withdraw({delivery.event_id for delivery in fresh})
                # Bad events often stand together, and the first few to run must not all be bad.
                random.shuffle(apart)
                await self.settle(splitting.apart)
        self.slots.free(batch)

    async def _transact(self, batch: list[Delivery]) -> _Tried:
        """One transaction: the inbox rows and the handler's effect commit together, or neither."""
        handler, settings, side_by_side = (
            self.handler,
            self.pools.settings,
            self.slots.mode.separately,
        )
        results, error = Results(), None
        tried = _Tried(results, events := self.decode(batch, results))
        if not events:
            return tried
        assert handler.new_transaction is not None
        transaction = handler.new_transaction(self.pools.side if side_by_side else self.pools.lent)
        # It may have to wait for another worker that is running a copy of an event.
        seconds = handler.timeout + OWN_SECONDS
        rows = inbox.rows(self.consumer, ids_by_type(events)) | {"idle_limit": f"{seconds:.3f}s"}
        try:
            async with deadline(settings, seconds):
                if handler.before:
                    await handler.before(list(events.values()))
                known = set(await transaction.begin(inbox.OPEN_BATCH, rows))
                if side_by_side:  # One that hangs may hold a lock, and must not fail the others.
                    wait = min(handler.timeout / 4, _LONGEST_LOCK_WAIT_SECONDS)
                    await transaction.execute(_LIMIT_LOCK_WAITS, {"limit": f"{wait:.3f}s"})
            for delivery in events:
                (tried.known if delivery.event_id in known else results.done).append(delivery)

            if done := results.done:
                error = await self.call(done, [events[delivery] for delivery in done], transaction)
            if error is None and transaction.ended:
                error = _left_broken(handler.name)

            if error is None:
                try:
                    async with deadline(settings, OWN_SECONDS):
                        if await transaction.commit(inbox.CLOSE_BATCH):  # It has emitted events.
                            self.relay_hint.nudge()
                except (psycopg.errors.InvalidCursorName, psycopg.errors.InFailedSqlTransaction):
                    error = _left_broken(handler.name)
                except ServerAway:
                    raise
                except FanlineError as explained:  # A deferred trigger that lacks a right, say.
                    error = explained.__cause__ or explained
                except Exception as refusal:  # A deferred constraint, or an ORM's listener.
                    error = refusal
            if transaction.hooks:
                await self._run_hooks(transaction.hooks, batch)
        except ServerAway as away:
            tried.reached_handler = getattr(away.__cause__, "sqlstate", None) in _CONFLICTS
            error = away.__cause__ if tried.reached_handler else away
        finally:
            reconnect = not tried.reached_handler
            if error is not None:
                tried.failure = error, (diagnosis := diagnose(error))
                reconnect |= diagnosis.kind is Kind.AWAY and diagnosis.sqlstate is not None
            with suppress(ServerAway, psycopg.Error):  # Then the server rolls back by itself.
                async with deadline(settings, OWN_SECONDS):
                    await transaction.close(in_use=type(error) is Abandoned, reconnect=reconnect)
        return tried

    async def _run_part(
        self, part: list[Delivery], splitting: _Splitting, guess: bool = True
    ) -> None:
        for _ in range(_CONFLICT_TRIES):
            tried = await self._transact(part)
            if tried.failure is None or tried.failure[1].sqlstate not in _CONFLICTS:
                break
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
        elif len(part) == 1:
            failure = self.blame(part[0], error, diagnosis, splitting.began)
            splitting.settling.create_task(self.settle(Results(failed=[failure])))
        else:
            if diagnosis.suggests_outage and len(tried.results.done) > 1:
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

    async def _run_hooks(
        self, hooks: Sequence[Callable[[], object]], batch: list[Delivery]
    ) -> None:
        """The events are done, so a hook's failure can only be logged."""
        handler = self.handler
        assert handler.threads is not None

        def report(error: BaseException) -> None:
            why = summary(error, hide := hiding(batch))
            log.error(
                "An on_commit hook failed", handler=handler.name, error=why, raised=error, hide=hide
            )

        def run_all() -> None:
            for hook in hooks:
                try:
                    hook()
                except Exception as error:
                    report(error)

        overdue = await self.time_limit.call(handler.timeout, handler.threads.call, run_all)
        if overdue is not None:
            report(overdue)


def _left_broken(handler: str) -> BrokenTransaction:
    return BrokenTransaction(
        f"{handler} left its transaction aborted or ended. To roll back, raise an error. To "
        "catch a database error, do so outside a nested transaction block."
    )
