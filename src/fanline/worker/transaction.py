"""One transaction: the inbox rows and the handler's effect commit together or not at all."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import psycopg
import structlog

from fanline import Event
from fanline.diagnosis import Diagnosis, Kind, diagnose
from fanline.errors import FanlineError, ServerAway
from fanline.handler import Handler
from fanline.postgres import database
from fanline.retry_state import summary
from fanline.store import inbox
from fanline.worker import events
from fanline.worker.attempts import attempt
from fanline.worker.context import Context
from fanline.worker.delivery import Delivery, Results, ids_by_type
from fanline.worker.time_limit import Abandoned
from fanline.worker.transactions.base import BrokenTransaction, Hook, Transaction

log = structlog.get_logger()

# On top of the handler's limit, for waiting on another worker that has a copy of an event.
_OWN_SECONDS = 30
_LONGEST_LOCK_WAIT_SECONDS = 2
CONFLICTS = ("40P01", "40001")
"""A deadlock, and a serialisation failure."""
_LIMIT_LOCK_WAITS = "SELECT set_config('lock_timeout', %(limit)s, true)"
_CLOSE_BATCH = "SELECT fanline.close_batch()"


@dataclass
class Tried:
    results: Results = field(default_factory=Results)
    """It holds only if there is no failure."""
    events: dict[Delivery, Event] = field(default_factory=dict)
    known: list[Delivery] = field(default_factory=list)
    """Their ids were in the inbox already."""
    failure: tuple[BaseException, Diagnosis] | None = None
    reached_handler: bool = True
    """False if the failure is that of the worker's own statements, which no split can mend."""


async def transact(
    context: Context, handler: Handler, batch: list[Delivery], side_by_side: bool
) -> Tried:
    tried = Tried()
    tried.events = events.decode(context, handler, batch, tried.results)
    if not tried.events:
        return tried
    assert handler.new_transaction is not None
    transaction = handler.new_transaction(context.side_pool if side_by_side else context.pool)
    error, done, seconds = None, tried.results.done, handler.timeout + _OWN_SECONDS
    try:
        async with database.deadline(context.settings, seconds):
            name, deliveries = context.consumer.name, list(tried.events)
            rows = inbox.rows(name, ids_by_type(deliveries)) | {"idle_limit": f"{seconds:.3f}s"}
            known = set(await transaction.begin(inbox.OPEN_BATCH, rows))
            if side_by_side:  # One that hangs may hold a lock, and must not make the others fail.
                wait = min(handler.timeout / 4, _LONGEST_LOCK_WAIT_SECONDS)
                await transaction.execute(_LIMIT_LOCK_WAITS, {"limit": f"{wait:.3f}s"})
        for delivery in deliveries:
            (tried.known if delivery.event_id in known else done).append(delivery)
        if done:
            fresh = [tried.events[delivery] for delivery in done]
            error = await attempt(context, handler, done, fresh, transaction)
        if error is None:
            error = await _commit(context, handler, transaction)
    except ServerAway as away:
        tried.reached_handler = getattr(away.__cause__, "sqlstate", None) in CONFLICTS
        error = away.__cause__ if tried.reached_handler else away
    finally:
        reconnect = not tried.reached_handler
        if error is not None:
            tried.failure = error, (diagnosis := diagnose(error))
            reconnect |= diagnosis.kind is Kind.AWAY and diagnosis.sqlstate is not None
        with suppress(ServerAway, psycopg.Error):  # Then the server rolls back by itself.
            async with database.deadline(context.settings, _OWN_SECONDS):
                await transaction.close(in_use=type(error) is Abandoned, reconnect=reconnect)
    return tried


async def _commit(
    context: Context, handler: Handler, transaction: Transaction
) -> BaseException | None:
    if transaction.ended:
        return _left_broken(handler)
    try:
        async with database.deadline(context.settings, _OWN_SECONDS):
            emitted, hooks = await transaction.commit(_CLOSE_BATCH)
    except (psycopg.errors.InvalidCursorName, psycopg.errors.InFailedSqlTransaction):
        return _left_broken(handler)
    except FanlineError:
        raise
    except Exception as error:  # A deferred constraint, or an ORM's listener.
        return error
    if emitted:
        context.relay_hint.nudge()
    if hooks:
        await _run_hooks(context, handler, hooks)
    return None


async def _run_hooks(context: Context, handler: Handler, hooks: Sequence[Hook]) -> None:
    """The events are done, so a hook's failure can only be logged."""
    assert handler.threads is not None

    def report(error: BaseException) -> None:
        log.error("An on_commit hook failed", handler=handler.name, error=summary(error))

    def run_all() -> None:
        for hook in hooks:
            try:
                hook()
            except Exception as error:
                report(error)

    overdue = await context.time_limit.call(handler.timeout, handler.threads.call, run_all)
    if overdue is not None:
        report(overdue)


def _left_broken(handler: Handler) -> BrokenTransaction:
    return BrokenTransaction(
        f"{handler.name} left its transaction aborted or ended. To roll back, raise an error. To "
        "catch a database error, do so outside a nested transaction block."
    )
