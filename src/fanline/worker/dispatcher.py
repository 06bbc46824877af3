"""Hands each delivery to a feeder: its handler's usual one, or one that runs it apart."""

from collections import defaultdict
from collections.abc import Awaitable, Callable
from functools import partial

from fanline.consumer import MAX_IN_FLIGHT
from fanline.errors import Crashed, NotNow
from fanline.event import Malformed, decode_envelope
from fanline.handler import Handler
from fanline.worker.context import Context
from fanline.worker.crashes import SILENT_SECONDS, Suspicion
from fanline.worker.delivery import Delivery, Results
from fanline.worker.external import External
from fanline.worker.feeder import Feeder, RunMode
from fanline.worker.settle import Settler
from fanline.worker.shared_lock import SharedLock
from fanline.worker.transactional import Transactional
from fanline.worker.waiting import Spill, Waiting

MOST_SIDE_BY_SIDE = 20
"""How many events of a batch that ran out of time may run at once. Each takes a connection."""
# SQLAlchemy's pool has 15 by default.
_MOST_SIDE_BY_SIDE_ON_ORM = 10
# What one handler leaves of the prefetch for the others, even while it runs all that it may.
_RESERVED = 200

# A consumer's workers together take at most a quarter of the free connections.
_SPARE_CONNECTIONS = """
    SELECT (current_setting('max_connections')::integer - sum(numbackends)) / 4 / greatest(1, (
        SELECT count(*) FROM fanline.workers
        WHERE consumer = %s AND seen_at > now() - interval '5 seconds'))
    FROM pg_stat_database
"""
_SUBSCRIBED = "SELECT event_type FROM fanline.subscriptions WHERE consumer = %s"


class Dispatcher:
    def __init__(
        self, context: Context, settler: Settler, start: Callable[[Awaitable[None]], None]
    ) -> None:
        """`start` runs a feeder until it is closed."""
        self._context = context
        self._settler = settler
        self._start = start
        self._spill = Spill()
        self._worker_lock = SharedLock()
        self._handler_lock: dict[Handler, SharedLock] = defaultdict(SharedLock)
        self._feeders: dict[tuple[Handler, RunMode], Feeder] = {}
        self.feeders = self._feeders.values()
        self._spare_connections = 0
        """Read when it is first needed."""
        self._unusual = Waiting(self._spill)
        self._usual = {
            event_type: self._waiting(handler, self._usual_mode(handler))
            for event_type, handler in context.consumer.handlers.items()
        }
        start(self._sort_out())

    def put(self, delivery: Delivery) -> None:
        is_plain = not (delivery.suspect or delivery.journey.runs_singly)
        usual = self._usual.get(delivery.envelope.event_type) if is_plain else None
        (self._unusual if usual is None else usual).put(delivery)

    def hurry(self) -> None:
        for feeder in self.feeders:
            feeder.waiting.hurry()

    def close(self) -> None:
        self._unusual.close()
        for feeder in self.feeders:
            feeder.waiting.close()

    def _waiting(self, handler: Handler, mode: RunMode) -> Waiting:
        if (handler, mode) not in self._feeders:
            kind = Transactional if handler.transactional else External
            feeder = self._feeders[handler, mode] = Feeder(
                self._context,
                handler,
                mode,
                Waiting(self._spill),
                partial(kind, self._context, handler, self._settler),
                (self._handler_lock[handler], self._worker_lock),
            )
            self._start(feeder.serve())
        return self._feeders[handler, mode].waiting

    def _usual_mode(self, handler: Handler) -> RunMode:
        is_only = all(each is handler for each in self._context.consumer.handlers.values())
        limit = handler.capacity if is_only else min(handler.capacity, MAX_IN_FLIGHT - _RESERVED)
        return RunMode(limit, separately=not handler.transactional)

    def _mode(self, handler: Handler, delivery: Delivery, suspicion: Suspicion | None) -> RunMode:
        mode, journey = self._usual_mode(handler), delivery.journey
        # An event that was only in a batch when an outage struck can be in one again after it.
        breaker = self._context.heartbeat.breakers[handler]
        is_cleared = journey.is_untried and breaker.has_recovered_since(journey.due)
        if (
            handler.transactional
            and handler.capacity > 1
            and journey.runs_singly
            and not is_cleared
        ):
            most = _MOST_SIDE_BY_SIDE_ON_ORM if handler.has_orm else MOST_SIDE_BY_SIDE
            mode = RunMode(min(most, self._spare_connections), separately=True)
            if journey.blocked:
                mode = RunMode(1, separately=False, alone_in_handler=True)
        if suspicion:
            return mode._replace(limit=suspicion.group_size(mode.limit), alone_in_worker=True)
        return mode

    async def _sort_out(self) -> None:
        """Takes what cannot go straight to its handler's usual feeder."""
        handlers = self._context.consumer.handlers
        while await self._unusual.ready():
            results, unknown, known = Results(), [], []
            for delivery in self._unusual.take(MAX_IN_FLIGHT):
                if delivery.envelope.event_type in handlers:
                    known.append(delivery)
                elif delivery.event_id:
                    unknown.append(delivery)
                else:
                    results.fail([delivery], _why_malformed(delivery.body))
            if unknown:
                await self._sort_unknown(unknown, results)
            if known:
                await self._sort_known(known, results)
            await self._settler.settle(results)

    async def _sort_unknown(self, unknown: list[Delivery], results: Results) -> None:
        # Read anew each time: a newer worker may have subscribed a moment ago.
        async with self._context.connection() as db:
            cursor = await db.execute(_SUBSCRIBED, [self._context.consumer.name])
            subscribed = {event_type for (event_type,) in await cursor.fetchall()}
        for delivery in unknown:
            if (event_type := delivery.envelope.event_type) in subscribed:
                results.fail([delivery], NotNow(f"This worker has no handler for {event_type}."))
            else:
                results.ignored.append(delivery)

    async def _sort_known(self, known: list[Delivery], results: Results) -> None:
        context, suspicions = self._context, {}
        if any(delivery.suspect for delivery in known):
            async with context.connection() as db:
                suspicions = await context.marks.count(db, known)
        if not self._spare_connections and any(each.journey.runs_singly for each in known):
            async with context.connection() as db:
                cursor = await db.execute(_SPARE_CONNECTIONS, [context.consumer.name])
                [(spare,)] = await cursor.fetchall()
            self._spare_connections = max(spare, 1)
        for delivery in known:
            suspicion = suspicions.get(delivery.event_id)
            if suspicion and suspicion.is_fatal:
                results.fail([delivery], self._verdict(suspicion))
            elif not self._unusual.closed.is_set():
                handler = context.consumer.handlers[delivery.envelope.event_type]
                self._waiting(handler, self._mode(handler, delivery, suspicion)).put(delivery)

    def _verdict(self, suspicion: Suspicion) -> Exception:
        # Just after an outage of the database, all other workers look dead.
        if suspicion.maybe_alive or self._context.heartbeat.seconds_connected < SILENT_SECONDS:
            return NotNow("The workers that had it before may have died.")
        return Crashed(f"{suspicion.marks} processes died while handling it.")


def _why_malformed(body: bytes) -> Malformed:
    try:
        decode_envelope(body)
    except Malformed as error:
        return error.with_traceback(None)
    raise AssertionError("The same body was malformed when it arrived.")
