"""Sorts each delivery into the line that it has to wait in."""

from collections import defaultdict
from collections.abc import Awaitable, Callable
from functools import partial

from consumers.runtime.context import Context
from consumers.runtime.crashes import SILENT_SECONDS, Suspicion
from consumers.runtime.delivery import Delivery, Results
from consumers.runtime.external import External
from consumers.runtime.line import Line, Way
from consumers.runtime.settle import Settler
from consumers.runtime.transactional import Transactional
from consumers.runtime.turns import Turns
from consumers.runtime.waiting import Spill, Waiting
from fanline.consumer import MAX_IN_FLIGHT
from fanline.errors import Crashed, NotNow
from fanline.event import Malformed, decode_envelope
from fanline.handler import Handler

SIDE_BY_SIDE = 10
"""How many events of a batch that ran out of time run at once. Each takes a connection."""
# What one handler leaves of the prefetch for the others, even while it runs all that it may.
_RESERVED = 200

_SUBSCRIBED = "SELECT event_type FROM fanline.subscriptions WHERE consumer = %s"


class Lines:
    def __init__(
        self, context: Context, settler: Settler, start: Callable[[Awaitable[None]], None]
    ) -> None:
        """`start` runs a line until it is closed."""
        self._context = context
        self._settler = settler
        self._start = start
        self._spill = Spill()
        self._worker_turns = Turns()
        self._handler_turns: dict[Handler, Turns] = defaultdict(Turns)
        self._lines: dict[tuple[Handler, Way], Line] = {}
        self.all = self._lines.values()
        self._unusual = Waiting(self._spill)
        self._usual = {
            event_type: self._waiting(handler, self._usual_way(handler))
            for event_type, handler in context.consumer.handlers.items()
        }
        start(self._sort_out())

    def put(self, delivery: Delivery) -> None:
        is_plain = not (delivery.suspect or delivery.journey.timed_out)
        usual = self._usual.get(delivery.envelope.event_type) if is_plain else None
        (self._unusual if usual is None else usual).put(delivery)

    def hurry(self) -> None:
        for line in self.all:
            line.waiting.hurry()

    def close(self) -> None:
        self._unusual.close()
        for line in self.all:
            line.waiting.close()

    def _waiting(self, handler: Handler, way: Way) -> Waiting:
        if (handler, way) not in self._lines:
            kind = Transactional if handler.transactional else External
            line = self._lines[handler, way] = Line(
                self._context,
                handler,
                way,
                Waiting(self._spill),
                partial(kind, self._context, handler, self._settler),
                (self._handler_turns[handler], self._worker_turns),
            )
            self._start(line.serve())
        return self._lines[handler, way].waiting

    def _usual_way(self, handler: Handler) -> Way:
        is_only = all(each is handler for each in self._context.consumer.handlers.values())
        limit = handler.capacity if is_only else min(handler.capacity, MAX_IN_FLIGHT - _RESERVED)
        return Way(limit, separately=not handler.transactional)

    def _way(self, handler: Handler, delivery: Delivery, suspicion: Suspicion | None) -> Way:
        way = self._usual_way(handler)
        if handler.transactional and handler.capacity > 1 and delivery.journey.timed_out:
            way = Way(SIDE_BY_SIDE, separately=True)
            if delivery.journey.blocked:
                way = Way(1, separately=False, alone_in_handler=True)
        if suspicion:
            return way._replace(limit=suspicion.group_size(way.limit), alone_in_worker=True)
        return way

    async def _sort_out(self) -> None:
        """Takes what cannot go straight to its handler's usual line."""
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
        for delivery in known:
            suspicion = suspicions.get(delivery.event_id)
            if suspicion and suspicion.is_fatal:
                results.fail([delivery], self._verdict(suspicion))
            elif not self._unusual.closed.is_set():
                handler = context.consumer.handlers[delivery.envelope.event_type]
                self._waiting(handler, self._way(handler, delivery, suspicion)).put(delivery)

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
