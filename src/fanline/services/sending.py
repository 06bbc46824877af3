"""The source's side: it sends each subscriber parcels of the log, and reads their receipts.

The broker may lose any message. A parcel goes again when its subscriber is idle and lacks it.
"""

import asyncio
import time
from collections import deque
from contextlib import suppress
from datetime import datetime
from fnmatch import fnmatchcase

import msgspec

from fanline.amqp.subscription import Received, subscribed
from fanline.amqp.transport import Denied, Refused
from fanline.event import FROM
from fanline.lifecycle import in_background
from fanline.logs import log
from fanline.postgres.queries import clock
from fanline.services import messages
from fanline.services.link import Link
from fanline.services.messages import Answer, Knock, Receipt, Unreadable
from fanline.services.turn import Turn
from fanline.store import parcels, subscribers
from fanline.store.parcels import Parcel
from fanline.topology.neighbours import Neighbours, declare_part

_POLL_SECONDS = 2
# History and a new type are copied from the log in one statement.
_FILLING_SECONDS = 1800


class Sender:
    def __init__(self, link: Link, has_published: asyncio.Event) -> None:
        self._link = link
        self._names = Neighbours(link.layout)
        self._wake = has_published
        self._subscribers: list[str] = []
        self._listed_at = 0.0

    async def run(self, turn: Turn) -> None:
        link = self._link
        await declare_part(link.broker, self._names.for_subscribers())
        for name in await self._list():
            # Before anything is sent, and also for one that is silent.
            async with link.connection() as db, subscribers.locked(db, name):
                await subscribers.let_flow(db, name, self._may_leave)
            # Even if it is away: a parcel for a missing exchange would end the channel.
            await link.broker.declare(self._names.exchange_to(name))
            await self._open_way_to(name)
        async with in_background(self._keep_sending()):
            await self._keep_reading(await turn.wait())

    async def _keep_reading(self, priority: int) -> None:
        broker, name = self._link.broker, self._names.subscribers_queue
        async with subscribed(broker, name, prefetch=20, priority=priority) as queue:
            while True:
                if await queue.wait(3600):
                    message = queue.received.popleft()
                    try:
                        await self._receive(message)
                    except Unreadable as error:
                        log.warning(
                            "A subscriber is not understood", by=message.exchange, error=str(error)
                        )
                    queue.ack(message.tag)

    def _may_leave(self, event_type: str) -> bool:
        """Neither fanline's own events nor those that came from elsewhere are passed on."""
        if FROM in event_type or event_type.startswith("fanline."):
            return False
        return any(fnmatchcase(event_type, each) for each in self._link.settings.exports)

    async def _list(self) -> list[str]:
        if time.monotonic() > self._listed_at + _POLL_SECONDS / 2:
            async with self._link.connection() as db:
                self._subscribers, self._listed_at = await subscribers.active(db), time.monotonic()
        return self._subscribers

    async def _keep_sending(self) -> None:
        """A pass of this relay wakes it. The poll is for what another relay has left."""
        while True:
            self._wake.clear()
            turns = deque(await self._list())
            while turns:
                await self._link.publisher.ready()
                async with self._link.connection() as db:
                    parcel, is_full = await parcels.cut(db, name := turns.popleft())
                if parcel:
                    await self._send(name, [parcel])
                if is_full:
                    self._wake.set()
            with suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS):
                    await self._wake.wait()

    async def _send(self, name: str, some: list[Parcel]) -> None:
        exchange = self._names.to(name)
        await self._link.publisher.offer([m for p in some for m in messages.parts_of(p, exchange)])

    async def _receive(self, message: Received) -> None:
        """Only the exchange says who speaks: no other service can write to it."""
        if message.exchange == self._names.knock:
            await self._open_way_to(messages.read(message, Knock).service)
        elif name := self._names.owner_of(message.exchange):
            await self._take_receipt(name, messages.read(message, Receipt))

    async def _open_way_to(self, name: str) -> None:
        try:
            await self._link.broker.bind(self._names.receipts_from(name))
        except Refused:  # It is not there yet, and knocks when it is.
            return
        except Denied as denied:
            log.warning("A service may not subscribe", service=name, error=str(denied))
            return
        await self._link.broker.declare(self._names.exchange_to(name))

    async def _take_receipt(self, name: str, receipt: Receipt) -> None:
        async with self._link.connection(_FILLING_SECONDS) as db:
            # If its clock is ahead of ours, its times would skip events.
            now = await clock(db)
            ahead = max(receipt.now, now) - now
            types = {each: min(since - ahead, now) for each, since in receipt.types.items()}
            allowed = list(filter(self._may_leave, types))
            requests = list(map(msgspec.structs.asdict, receipt.history))
            async with subscribers.locked(db, name):
                stored, ordered = receipt.stored, receipt.ordered
                if not await subscribers.subscribe(db, name, types, ordered=ordered, stored=stored):
                    raise Unreadable(
                        f"There are {subscribers.MAX_SUBSCRIBERS} subscribers already."
                    )
                await subscribers.let_flow(db, name, self._may_leave)
                await subscribers.serve_history(db, name, requests)
                lacking = await subscribers.note_stored(db, name, stored, idle=receipt.idle)
            await subscribers.fill_in(db, name)
            waiting = await subscribers.waiting(db, name)
        if name not in self._subscribers and types:
            log.info("A service subscribes", service=name, event_types=sorted(types)[:20])
            await self._open_way_to(name)
            self._listed_at = 0
        answer = Answer(
            sending=allowed,
            refused=sorted(types.keys() - allowed),
            served=[each.id for each in receipt.history],
            waiting=waiting,
        )
        await self._link.publisher.offer([answer.to(self._names.to(name))])
        if lacking:
            await self._resend(name, *lacking)
        self._wake.set()

    async def _resend(self, name: str, after: datetime, until: datetime) -> None:
        log.warning("Resending what a subscriber lacks", service=name)
        while True:
            async with self._link.connection() as db:
                lacking = await parcels.unstored(db, name, after, until)
            if not lacking:
                return
            await self._send(name, list(lacking.values()))
            after = max(lacking)
