"""The subscriber's side: it stores a service's parcels in the outbox, and sends receipts.

A parcel and the note that it is the last commit together, so each is stored exactly once.
"""

import time
from contextlib import suppress
from functools import partial

import msgspec
from pika import BasicProperties
from psycopg.errors import SerializationFailure

from fanline.amqp.publisher import Publisher
from fanline.amqp.subscription import Received, Subscription, subscribed
from fanline.amqp.transport import Denied, Refused
from fanline.dead_letters.archiver import archive
from fanline.dead_letters.arrivals import arrival_of
from fanline.event import FROM, MAX_TYPE_BYTES, Envelope, encode_envelope, is_name
from fanline.headers import of_the_app
from fanline.logs import log
from fanline.postgres.database import Connection
from fanline.postgres.queries import UNLESS_FROZEN, read_committed
from fanline.services import messages
from fanline.services.assembling import Assembly
from fanline.services.link import REFUSALS, Link, add_to_outbox
from fanline.services.messages import Answer, HistoryRequest, Knock, Receipt, Sent, Unreadable
from fanline.services.turn import Turn
from fanline.store import parcels, sources
from fanline.topology.neighbours import Neighbours, declare_part, forget_source

_PREFETCH = 32
_FIRST_TICK_SECONDS, _TICK_SECONDS = 0.2, 1.0
_TRANSACTION_BYTES = 2 * parcels.PARCEL_BYTES


class Receiver:
    def __init__(self, link: Link, wanted: sources.Wanted) -> None:
        self._link, self._wanted, self._source = link, wanted, wanted.source
        self._names = Neighbours(link.layout)
        self._assembly = Assembly()
        self._last = ""
        self._bytes_to_confirm = 0
        self._began = time.monotonic()
        self._has_asked = False

    async def run(self, turn: Turn) -> None:
        link, name = self._link, self._names.intake(self._source)
        await declare_part(link.broker, self._names.for_source(self._source))
        priority, self._began = await turn.wait(), time.monotonic()
        async with subscribed(link.broker, name, prefetch=_PREFETCH, priority=priority) as queue:
            next_tick = 0.0
            while True:
                is_filling_window = self._bytes_to_confirm > parcels.WINDOW_BYTES / 4
                if (now := time.monotonic()) >= next_tick or is_filling_window:
                    await self._report(queue, at_once=is_filling_window or not self._has_asked)
                    next_tick = now + (
                        _FIRST_TICK_SECONDS if now < self._began + 5 else _TICK_SECONDS
                    )
                if await queue.wait(next_tick - time.monotonic()):
                    await self._take(
                        [queue.received.popleft() for _ in range(len(queue.received))], queue
                    )
                self._assembly.drop_stale()

    async def _take(self, batch: list[Received], queue: Subscription) -> None:
        answers = []
        try:
            for message in batch:
                if message.key == messages.PARCEL:
                    self._assembly.add(messages.read_part(message), message.body)
                elif message.key == Answer.key:
                    answers.append(messages.read(message, Answer))
            while await self._store_next() or await self._catch_up():
                pass
            for answer in answers[-1:]:
                await self._take_answer(answer)
        except Unreadable as error:  # It is not confirmed, so the source keeps it.
            log.error("A source is not understood", source=self._source.name, error=str(error))
            async with self._link.connection() as db:
                await sources.note_problem(db, self._source, str(error))
        queue.ack(batch[-1].tag, multiple=True)

    async def _catch_up(self) -> bool:
        """Returns whether parcels wait only because another relay has stored earlier ones."""
        before = self._last
        if self._assembly:
            async with self._link.connection() as db:
                self._last = await sources.last_stored(db, self._source)
        return self._last != before

    async def _store_next(self) -> bool:
        last, size, events = self._last, 0, list[Sent]()
        while size < _TRANSACTION_BYTES and (parcel := self._assembly.take(last)):
            last, size = parcel.id, size + max(len(parcel.body), 4096)
            events += messages.read_events(parcel.body)
        if not size:
            return False
        types = {each for each in {event.type for event in events} if is_name(each, MAX_TYPE_BYTES)}
        suffix = FROM + self._source.label
        for event in events:
            event.id, event.type = event.id + suffix, event.type + suffix
            event.key = event.key and event.key + suffix
            event.headers = event.headers and of_the_app(event.headers)
        async with self._link.connection() as db:
            if not await self._store(db, events, types, after=self._last, last=last):
                last = await sources.last_stored(db, self._source)
        self._last = last
        self._bytes_to_confirm += size
        self._link.hint_relay()
        return True

    async def _store(
        self, db: Connection, events: list[Sent], types: set[str], **ends: str
    ) -> bool:
        """False if another relay was first."""
        with suppress(*REFUSALS, SerializationFailure):
            return await sources.store(db, self._source, events, types, **ends)
        async with read_committed(db, UNLESS_FROZEN):
            if is_next := await sources.note_stored(db, self._source, len(events), types, **ends):
                await add_to_outbox(db, events, partial(self._set_aside, db))
        return is_next

    async def _set_aside(self, db: Connection, event: Sent, error: str) -> None:
        body = encode_envelope(Envelope(event.id, event.type, event.at, msgspec.Raw(event.data)))
        arrival = arrival_of(self._link.layout, "", BasicProperties(headers=event.headers), body)
        arrival.reason, arrival.error_type, arrival.error = "malformed", "Malformed", error
        await archive(db, [(arrival, body)])

    async def _take_answer(self, answer: Answer) -> None:
        async with self._link.connection() as db:
            await sources.note_answer(
                db,
                self._source,
                refused=answer.refused,
                served=answer.served,
                waiting=answer.waiting,
            )
            if not (self._wanted.types or answer.sending or answer.refused):
                await forget_source(db, self._link.broker, self._names, self._source)

    async def _report(self, queue: Subscription, *, at_once: bool) -> None:
        age = time.monotonic() - self._began
        async with self._link.connection() as db:
            standing = await sources.begin_receipt(db, self._source, at_once=at_once, age=age)
        if standing is None:
            return
        was_asked, self._has_asked, self._bytes_to_confirm = self._has_asked, True, 0
        if not (standing.has_answered and was_asked) and not await self._introduce():
            return
        receipt = Receipt(
            now=standing.now,
            types=standing.types,
            stored=standing.stored,
            idle=standing.is_quiet and not (await queue.inspect())[0] and not queue.received,
            ordered=standing.ordered,
            history=[HistoryRequest(**each) for each in standing.history],
        )
        await self._link.publisher.offer([receipt.to(self._names.to(self._source.name))])

    async def _introduce(self) -> bool:
        """Has the source read our receipts, and returns whether we can read its parcels."""
        link, name, problem = self._link, self._source.name, None
        try:
            # A connection of its own, since RabbitMQ closes the channel if nobody is there.
            async with Publisher(link.settings) as visitor:
                await visitor.offer(
                    [Knock(service=link.settings.service).to(self._names.knock_at(name))]
                )
            await link.broker.bind(*self._names.parcels_from(name))
        except Denied as denied:
            problem = str(denied)
        except Refused:
            pass
        else:
            return True
        async with link.connection() as db:
            await sources.note_problem(db, self._source, problem)
            if not self._wanted.types:
                await forget_source(db, link.broker, self._names, self._source)
        return False
