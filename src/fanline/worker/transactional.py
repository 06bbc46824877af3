"""A handler's transaction, in which the inbox rows and its effect commit together."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import psycopg

from fanline import Event
from fanline.diagnosis import Kind, diagnose
from fanline.errors import FanlineError, ServerAway
from fanline.handler import Handler
from fanline.logs import log
from fanline.postgres.database import deadline
from fanline.retry_state import summary
from fanline.store import inbox
from fanline.worker.delivery import Delivery, Results, hiding, ids_by_type
from fanline.worker.parts import InParts, Tried
from fanline.worker.pools import OWN_SECONDS
from fanline.worker.runner import Runner
from fanline.worker.time_limit import Abandoned
from fanline.worker.transactions.base import BrokenTransaction

# A deadlock, and a serialisation failure.
_CONFLICTS = ("40P01", "40001")
_CONFLICT_TRIES = 3
_LONGEST_LOCK_WAIT_SECONDS = 2
_LIMIT_LOCK_WAITS = "SELECT set_config('lock_timeout', %(limit)s, true)"


@dataclass
class Transactional(InParts):
    async def attempt(self, part: list[Delivery], began: float) -> Tried:
        return await commit(self, self.handler, part, side_by_side=self.slots.mode.separately)


async def commit(
    runner: Runner, handler: Handler, batch: list[Delivery], *, side_by_side: bool = False
) -> Tried:
    """Begins anew after a conflict with another transaction."""
    for _ in range(_CONFLICT_TRIES):
        results = Results()
        tried = await _transact(
            runner, handler, runner.decode(batch, results), results, side_by_side
        )
        if tried.failure is None or tried.failure[1].sqlstate not in _CONFLICTS:
            break
    return tried


async def _transact(
    runner: Runner,
    handler: Handler,
    events: dict[Delivery, Event],
    results: Results,
    side_by_side: bool,
) -> Tried:
    """One transaction: the inbox rows and the handler's effect commit together, or neither."""
    settings, tried, error = runner.pools.settings, Tried(results, events), None
    if not events:
        return tried
    assert handler.new_transaction is not None
    transaction = handler.new_transaction(runner.pools.side if side_by_side else runner.pools.lent)
    # It may have to wait for another worker that is running a copy of an event.
    seconds = handler.timeout + OWN_SECONDS
    rows = inbox.rows(runner.consumer, ids_by_type(events)) | {"idle_limit": f"{seconds:.3f}s"}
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
            error, _ = await runner.call(handler, done, [events[d] for d in done], transaction)
        if error is None and transaction.ended:
            error = _left_broken(handler.name)

        if error is None:
            try:
                async with deadline(settings, OWN_SECONDS):
                    await transaction.commit(inbox.CLOSE_BATCH)
            except (psycopg.errors.InvalidCursorName, psycopg.errors.InFailedSqlTransaction):
                error = _left_broken(handler.name)
            except ServerAway:
                raise
            except FanlineError as explained:  # A deferred trigger that lacks a right, say.
                error = explained.__cause__ or explained
            except Exception as refusal:  # A deferred constraint, or an ORM's listener.
                error = refusal
        if transaction.hooks:
            await _run_hooks(runner, handler, transaction.hooks, list(events))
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


async def _run_hooks(
    runner: Runner, handler: Handler, hooks: Sequence[Callable[[], object]], batch: list[Delivery]
) -> None:
    """The events are done, so a hook's failure can only be logged."""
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

    overdue = await runner.time_limit.call(handler.timeout, handler.threads.call, run_all)
    if overdue is not None:
        report(overdue)


def _left_broken(handler: str) -> BrokenTransaction:
    return BrokenTransaction(
        f"{handler} left its transaction aborted or ended. To roll back, raise an error. To "
        "catch a database error, do so outside a nested transaction block."
    )
