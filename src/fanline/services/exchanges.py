"""Takes a plain exchange's messages into the outbox: insert, commit, and only then acknowledge."""

from collections import deque
from functools import partial

from fanline.amqp.subscription import Received, Subscription
from fanline.amqp.throttle import Throttle
from fanline.dead_letters import foreign
from fanline.event import Malformed
from fanline.lifecycle import in_background, repeat, wait_any
from fanline.logs import log
from fanline.postgres.database import Connection
from fanline.postgres.queries import UNLESS_FROZEN, read_committed
from fanline.services.link import Link, add_to_outbox
from fanline.services.plain_messages import event_of
from fanline.services.turn import Turn
from fanline.store import sources
from fanline.topology.neighbours import Neighbours, bind_exchange, declare_part, forget_source

_PREFETCH = 1000
_WAITING_BYTES = 32 * 1024 * 1024
_TRANSACTION_BYTES = 4 * 1024 * 1024
# An exchange that is deleted and declared again has lost our bindings.
_BIND_SECONDS = 5
_UNBOUND_SECONDS = 1


class ExchangeIntake:
    def __init__(self, link: Link, wanted: sources.Wanted) -> None:
        self._link, self._wanted, self._source = link, wanted, wanted.source
        self._names = Neighbours(link.layout)
        self._queue_name = self._names.intake(self._source)
        self._waiting: deque[Received] = deque()
        self._bytes = 0

    async def run(self, turn: Turn) -> None:
        link = self._link
        if not self._wanted.types:
            async with link.connection() as db:
                return await forget_source(db, link.broker, self._names, self._source)
        await declare_part(link.broker, self._names.for_source(self._source))
        await turn.wait()
        queue = Subscription(await link.broker.channel(), self._queue_name, prefetch=_PREFETCH)
        await queue.start(on_message=partial(self._receive, Throttle(queue, _WAITING_BYTES)))
        async with in_background(repeat(self._bind, _BIND_SECONDS)):
            while not queue.failure:
                queue.arrived.clear()
                if self._waiting:
                    queue.ack(await self._store_some(), multiple=True)
                else:
                    await wait_any(queue.arrived)
        raise queue.failure

    def _receive(self, throttle: Throttle, message: Received) -> None:
        size = len(message.body)
        if not throttle.refuses(message.tag, size, has_room=self._bytes < _WAITING_BYTES):
            self._waiting.append(message)
            self._bytes += size

    async def _bind(self) -> float | None:
        async with self._link.connection() as db:
            is_bound = await bind_exchange(db, self._link.broker, self._names, self._source)
        return None if is_bound else _UNBOUND_SECONDS

    async def _store_some(self) -> int:
        """Returns the last one's tag."""
        events, messages, unreadable, size = [], {}, [], 0
        while self._waiting and size < _TRANSACTION_BYTES:
            size += len((message := self._waiting.popleft()).body)
            try:
                events.append(event := event_of(message, self._source, self._wanted.types))
                messages[id(event)] = message
            except Malformed as error:
                unreadable.append((message, str(error)))
        types = {self._source.plain(event.type) for event in events}
        async with self._link.connection() as db, read_committed(db, UNLESS_FROZEN):
            await add_to_outbox(
                db, events, lambda e, why: self._set_aside(db, messages[id(e)], why)
            )
            for each in unreadable:
                await self._set_aside(db, *each)
            await sources.note_stored(db, self._source, len(events), types)
        self._bytes -= size
        self._link.hint_relay()
        return message.tag

    async def _set_aside(self, db: Connection, message: Received, error: str) -> None:
        name, label = self._queue_name, self._source.label
        await foreign.set_aside(db, message, queue=name, exchange=name, source=label, error=error)
        log.error("A message became a dead letter", source=label, error=error)
