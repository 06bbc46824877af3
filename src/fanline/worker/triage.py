"""Sorts the deliveries that cannot join their handler's usual batches.

They are malformed, of a type without a handler, redelivered, or out of a batch that hung.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fanline.consumer import MAX_IN_FLIGHT, Consumer
from fanline.errors import Crashed, NotNow
from fanline.event import Malformed, decode_envelope
from fanline.handler import Handler
from fanline.postgres.queries import fetch
from fanline.store import workers
from fanline.worker.batching import Waiting
from fanline.worker.crashes import Marks, Suspicion
from fanline.worker.delivery import Delivery, Results
from fanline.worker.heartbeat import Heartbeat
from fanline.worker.pools import Pools
from fanline.worker.runner import RunMode
from fanline.worker.settle import Settler
from fanline.worker.voiding import passed_on_among

MOST_SIDE_BY_SIDE = 20
"""How many events of a batch that ran out of time may run at once. Each takes a connection."""
# SQLAlchemy's pool has 15 by default.
_MOST_SIDE_BY_SIDE_ON_ORM = 10

# A consumer's workers together take at most a quarter of the free connections.
_SPARE_CONNECTIONS = f"""
    SELECT (current_setting('max_connections')::integer - sum(numbackends)) / 4 / greatest(1, (
        SELECT count(*) FROM fanline.workers WHERE consumer = %s AND {workers.LIVE}))
    FROM pg_stat_database
"""
_SUBSCRIBED = "SELECT event_type FROM fanline.subscriptions WHERE consumer = %s"


@dataclass
class Triage:
    consumer: Consumer
    pools: Pools
    heartbeat: Heartbeat
    marks: Marks
    settler: Settler
    _spare_connections: int = 0
    """Read when it is first needed."""

    async def run(self, unusual: Waiting, queue_of: Callable[[Handler, RunMode], Waiting]) -> None:
        handlers = self.consumer.handlers
        while await unusual.ready():
            results, unknown, known = Results(), [], []
            batch = unusual.take(MAX_IN_FLIGHT)
            passed_on = await passed_on_among(self.pools, self.consumer.name, batch)
            for delivery in batch:
                if delivery in passed_on:
                    results.repeated.append(delivery)
                elif delivery.envelope.event_type in handlers:
                    known.append(delivery)
                elif delivery.event_id:
                    unknown.append(delivery)
                else:
                    results.fail([delivery], _why_malformed(delivery.body))
            if unknown:
                await self._sort_unknown(unknown, results)
            suspicions = await self.marks.count(known)
            if not self._spare_connections and any(each.state.runs_singly for each in known):
                self._spare_connections = max(*await self._read(_SPARE_CONNECTIONS), 1)
            for delivery in known:
                suspicion = suspicions.get(delivery.event_id)
                if suspicion and suspicion.is_fatal:
                    results.fail([delivery], self._verdict(suspicion))
                elif await self._is_for_another_version(delivery):
                    results.fail([delivery], NotNow("A worker with other code is to try it."))
                elif not unusual.closed.is_set():
                    handler = handlers[delivery.envelope.event_type]
                    queue_of(handler, self._mode(handler, delivery, suspicion)).put(delivery)
            await self.settler.settle(results)

    async def _sort_unknown(self, unknown: list[Delivery], results: Results) -> None:
        # Read anew each time: a newer worker may have subscribed a moment ago.
        subscribed = await self._read(_SUBSCRIBED)
        for delivery in unknown:
            if (event_type := delivery.envelope.event_type) in subscribed:
                results.fail([delivery], NotNow(f"This worker has no handler for {event_type}."))
            else:
                results.ignored.append(delivery)

    async def _is_for_another_version(self, delivery: Delivery) -> bool:
        failed_in, heartbeat = set(delivery.state.failed_in), self.heartbeat
        return heartbeat.version in failed_in and bool(await heartbeat.live_versions() - failed_in)

    def _mode(self, handler: Handler, delivery: Delivery, suspicion: Suspicion | None) -> RunMode:
        mode, state = RunMode.usual(self.consumer, handler), delivery.state
        # An event that was only in a batch when an outage struck can be in one again after it.
        breaker = self.heartbeat.breakers[handler]
        is_cleared = state.is_untried and breaker.has_recovered_since(state.due)
        if (handler.batch_size or 1) > 1 and state.runs_singly and not is_cleared:
            most = _MOST_SIDE_BY_SIDE_ON_ORM if handler.has_orm else MOST_SIDE_BY_SIDE
            mode = RunMode(min(most, self._spare_connections), separately=True)
            if state.blocked or handler.limit:
                mode = RunMode(1, separately=False, alone_in_handler=True)
        if suspicion:
            return mode._replace(
                limit=suspicion.group_size(mode.limit), alone_in_worker=True, batches=1
            )
        return mode

    def _verdict(self, suspicion: Suspicion) -> Exception:
        if suspicion.maybe_alive or not self.heartbeat.can_tell_who_is_dead:
            return NotNow("The workers that had it before may have died.")
        return Crashed(f"{suspicion.marks} processes died while handling it.")

    async def _read(self, query: str) -> set[Any]:
        async with self.pools.connection() as db:
            return {value for (value,) in await fetch(db, query, [self.consumer.name])}


def _why_malformed(body: bytes) -> Malformed:
    try:
        decode_envelope(body)
    except Malformed as error:
        return error.with_traceback(None)
    raise AssertionError("The same body was malformed when it arrived.")
