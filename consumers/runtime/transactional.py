"""Runs a transactional handler: the inbox rows and its effect commit together or not at all."""

from contextlib import suppress

import psycopg
from psycopg.pq import TransactionStatus

from consumers.runtime import events, inbox
from consumers.runtime.context import Context
from consumers.runtime.crashes import Floor
from consumers.runtime.delivery import Delivery, Results
from consumers.runtime.settle import Settler
from consumers.runtime.time_limit import Abandoned
from consumers.runtime.waiting import Waiting
from fanline import database
from fanline.consumer import Handler
from fanline.errors import ServerAway

_CONFLICTS = (psycopg.errors.DeadlockDetected, psycopg.errors.SerializationFailure)
_CONFLICT_TRIES = 3
# On top of the handler's limit, for waiting on another worker that has a copy of an event.
_OWN_SECONDS = 30

# While the cursor is open a COMMIT fails, and after a ROLLBACK it is gone, so that a handler
# cannot end the transaction unnoticed. The timeout frees the locks of a frozen worker.
_BEGIN = """
    BEGIN;
    SET LOCAL idle_in_transaction_session_timeout = {idle_ms};
    DECLARE fanline_guard CURSOR WITH HOLD FOR SELECT fanline.refuse_commit()
"""
_COMMIT = """
    SELECT pg_stat_get_xact_tuples_inserted('fanline.outbox'::regclass) > 0;
    CLOSE fanline_guard;
    COMMIT
"""


class BrokenTransaction(Exception):
    """The handler returned, but left its transaction aborted or ended."""


class Transactional:
    def __init__(self, context: Context, handler: Handler, settler: Settler) -> None:
        self._context = context
        self._handler = handler
        self._settler = settler
        self._breaker = context.heartbeat.breaker
        self._begin = _BEGIN.format(idle_ms=round((handler.timeout + _OWN_SECONDS) * 1000))

    async def serve(self, waiting: Waiting, floor: Floor) -> None:
        while await waiting.ready():
            await floor.enter()
            try:
                await self.process(waiting.take(self._handler.capacity))
            finally:
                floor.leave()

    async def process(self, batch: list[Delivery]) -> None:
        context, results = self._context, Results()
        suspects = [delivery for delivery in batch if delivery.suspect]
        if suspects:
            async with context.connection() as db:
                await context.marks.set(db, suspects)
        batch = await events.without_duplicates(context, batch, results)
        batch = await events.with_payloads(context, batch, results)
        await self._sift([d for d in batch if not d.journey.timed_out], results)
        # In a batch, one that hangs again would cost the whole time limit at every split.
        for delivery in batch:
            if delivery.journey.timed_out and self._may_go_on():
                await self._sift([delivery], results)
        if suspects:
            with suppress(ServerAway):
                async with context.connection() as db:
                    await context.marks.clear(db, suspects, results)
        await context.processed.remember([delivery.event_id for delivery in results.done])
        await self._settler.settle(results, self._handler)

    async def _sift(self, batch: list[Delivery], results: Results) -> None:
        """Halves a failed batch until the bad event stands alone. Only that failure counts."""
        if not batch:
            return
        for _ in range(_CONFLICT_TRIES):
            tried = Results()
            try:
                error = await self._transact(batch, tried)
            except ServerAway as away:
                results.fail(batch, away)
                self._breaker.failed(batch[0].event_id, away)
                return
            if not isinstance(error, _CONFLICTS):
                break
        if error is None:
            results.done += tried.done
            results.duplicate += tried.duplicate
            results.failed += tried.failed
            if tried.done:
                self._breaker.succeeded(len(tried.done))
        elif len(batch) == 1:
            results.fail(batch, error)
            self._breaker.failed(batch[0].event_id, error)
        else:
            for half in (batch[: len(batch) // 2], batch[len(batch) // 2 :]):
                if self._may_go_on():
                    await self._sift(half, results)

    def _may_go_on(self) -> bool:
        return not self._context.stop.is_set() and self._context.heartbeat.mode != "hold"

    async def _transact(self, batch: list[Delivery], results: Results) -> BaseException | None:
        """Returns the batch's failure. `results` holds only if there is none."""
        context = self._context
        decoded = events.decode(self._handler, batch, results)
        if not decoded:
            return None
        with database.explained(context.settings):
            db = await context.pool.getconn()
        try:
            async with database.deadline(context.settings, self._handler.timeout + _OWN_SECONDS):
                await db.execute(self._begin.encode(), prepare=False)
                known = await inbox.add(db, context.consumer.name, [d.event_id for d in decoded])
            for delivery in decoded:
                (results.duplicate if delivery.event_id in known else results.done).append(delivery)
            error = None
            if results.done:
                fresh = [decoded[delivery] for delivery in results.done]
                error = await context.time_limit.call(
                    self._handler.timeout, self._handler.function, fresh, db
                )
            if error is None:
                return await self._commit(db)
            if isinstance(error, Abandoned):
                await db.close()
            return events.as_outage(error)
        except _CONFLICTS as conflict:
            return conflict
        finally:
            await self._give_back(db)

    async def _commit(self, db: database.Connection) -> BaseException | None:
        if not db.broken and db.info.transaction_status != TransactionStatus.INTRANS:
            return BrokenTransaction(
                f"{self._handler.name} left its transaction aborted or ended. Let database errors "
                "propagate, or catch them outside `async with db.transaction():`."
            )
        try:
            async with database.deadline(self._context.settings, _OWN_SECONDS):
                cursor = await db.execute(_COMMIT, prepare=False)
        except psycopg.errors.InvalidCursorName:
            return BrokenTransaction(f"{self._handler.name} rolled back. Raise an error instead.")
        except psycopg.Error as error:  # A deferred constraint, for one.
            return error
        assert cursor.pgresult is not None
        if cursor.pgresult.get_value(0, 0) == b"t":  # Whatever row factory the handler has set.
            self._context.relay_hint.nudge()
        return None

    async def _give_back(self, db: database.Connection) -> None:
        try:
            if not db.closed and db.info.transaction_status != TransactionStatus.IDLE:
                async with database.deadline(self._context.settings, _OWN_SECONDS):
                    await db.rollback()
        except (ServerAway, psycopg.Error):
            await db.close()
        finally:
            db.row_factory = psycopg.rows.tuple_row
            await self._context.pool.putconn(db)
