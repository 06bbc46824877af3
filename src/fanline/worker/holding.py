"""Holds the events that may not run yet, and takes them back when their way is clear.

A held event is a row in PostgreSQL, and its message is acknowledged. So it spends no attempt and
fills no prefetch. It waits for its key's turn, for a limit, or for room in a worker, and then runs
from its row, without another pass through the broker.
"""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from fanline import Consumer
from fanline.consumer import MAX_IN_FLIGHT
from fanline.errors import FanlineError, ServerAway
from fanline.event import decode_envelope
from fanline.handler import Handler
from fanline.lifecycle import keep_running
from fanline.postgres.database import Connection
from fanline.retry_state import read_retry_state
from fanline.store import held
from fanline.topology.layout import Layout
from fanline.worker.delivery import BATCH_BYTES, Claim, Delivery, Held, Results
from fanline.worker.heartbeat import Heartbeat
from fanline.worker.order import Order
from fanline.worker.pacing import Pacing
from fanline.worker.pools import Pools
from fanline.worker.redis_keys import Leases

# A gate that is open and gave nothing is locked by another worker.
_CONTENDED_SECONDS = 0.01
_BREAKER_SECONDS = 0.1
_REOPEN_SECONDS = 5
_VIP_HEAD_START = 10**18


class Line(NamedTuple):
    """The gates of one kind in front of one handler, which is named by its `key`."""

    handler: str
    for_key: bool


class Outlet(NamedTuple):
    """Where taken events go: a session."""

    route: Callable[[Delivery], None]
    give_up: Callable[[FanlineError], None]


@dataclass(eq=False)
class HeldLane:
    """Stands in for the lane of the events that a worker has taken. A tag is a row's id."""

    holding: "Holding"
    vip: bool
    queue: str
    give_up: Callable[[FanlineError], None]
    is_open = True

    def acknowledge(self, tags: Collection[int], *, at_once: bool = False) -> None:
        self.holding.let_go(tags, settled=True)

    def give_back(self, tag: int) -> None:
        self.holding.let_go([tag], settled=False)


class Holding:
    def __init__(
        self, consumer: Consumer, pools: Pools, heartbeat: Heartbeat, leases: Leases | None
    ) -> None:
        self.order = Order(consumer.name, heartbeat.worker_id, pools) if consumer.ordered else None
        self._consumer = consumer
        self._pools = pools
        self._heartbeat = heartbeat
        self._leases = leases
        self._outlet: Outlet | None = None
        self._lanes: dict[bool, HeldLane] = {}
        self._taken: dict[int, tuple[Line, int, int]] = {}
        """By the row's id: its line, its gate and its size."""
        self._in_hand: Counter[Line] = Counter()
        self._bytes: Counter[Line] = Counter()
        self._leaving: list[tuple[int, int, bool]] = []
        self._open_at: dict[Line, float] = {}
        """On the monotonic clock."""
        self._asked_for: set[Line] = set()
        """To be tried at once, whatever an answer says that was read before the reason arose."""
        self._may_have_strays = False
        self._reopen_at = 0.0
        self._changed = asyncio.Event()
        self.pacing = Pacing(pools, heartbeat, self._changed.set)
        heartbeat.on_gates = self._merge_open_times

    def open(self, outlet: Outlet) -> None:
        layout, name = Layout(self._pools.settings.prefix), self._consumer.name
        self._outlet = outlet
        self._lanes = {
            vip: HeldLane(self, vip, layout.lane(name, vip=vip), outlet.give_up)
            for vip in (True, False)
        }
        self._changed.set()

    def stop_taking(self) -> None:
        self._outlet = None

    def give_all_back(self) -> None:
        """Once nothing runs any more."""
        self.let_go(list(self._taken), settled=False)

    def has_backlog(self, handler: Handler) -> bool:
        return Line(handler.key, False) in self._open_at

    async def hold(self, events: Sequence[Held]) -> list[Delivery]:
        """Returns those that are safe to acknowledge. If any is not, the session ends."""
        by_line, stored = defaultdict(list), []
        for each in events:
            handler = self._consumer.handlers[each.delivery.envelope.event_type]
            by_line[handler, each.for_key].append(each)
        try:
            for (handler, for_key), its in by_line.items():
                async with self._pools.connection() as db:
                    rows = list(map(_row, its))
                    await held.add(
                        db, self._consumer.name, handler.key, for_key, handler.limit, rows
                    )
                stored += [each.delivery for each in its]
                self._look_at({Line(handler.key, for_key)})
        except ServerAway as away:
            events[0].delivery.lane.give_up(away)
        return stored

    def finished(self, results: Results) -> None:
        if self.order:
            self.order.finished(results)
            if self.order.has_news:
                self._changed.set()

    def let_go(self, ids: Collection[int], *, settled: bool) -> None:
        for id_ in self._taken.keys() & ids:
            line, gate, size = self._taken.pop(id_)
            self._in_hand[line] -= 1
            self._bytes[line] -= size
            self._leaving.append((gate, id_, settled))
        self._heartbeat.taken = len(self._taken)
        if not self._taken:
            self.pacing.paused_at.clear()
        self._changed.set()

    async def run(self) -> None:
        await keep_running(self._tend, asyncio.Event())

    async def leave(self) -> None:
        with suppress(ServerAway):
            await self._write()

    async def _tend(self) -> None:
        while True:
            self._changed.clear()
            await self._write()
            await self._reopen()
            rests = [await self._serve(line) for line in list(self._open_at)]
            with suppress(TimeoutError):
                async with asyncio.timeout(min((r for r in rests if r is not None), default=None)):
                    await self._changed.wait()

    async def _write(self) -> None:
        name, worker = self._consumer.name, self._heartbeat.worker_id
        if self.order and self.order.has_news:
            self._look_at({Line(handler, True) for handler in await self.order.write()})
        if not (self.pacing.unwritten or self._leaving or self._may_have_strays):
            return
        async with self._pools.connection() as db:
            await self.pacing.write_pauses(db)
            if leaving := list(self._leaving):
                await held.let_go(db, worker, leaving)
                del self._leaving[: len(leaving)]
            if self._may_have_strays:
                self._may_have_strays = False
                await self._return_strays(db)
            self._replace_open_times(await held.next_gates(db, name))

    async def _return_strays(self, db: Connection) -> None:
        name, worker = self._consumer.name, self._heartbeat.worker_id
        own = [*self._taken, *(row[1] for row in self._leaving)]
        of_the_dead = self._heartbeat.can_tell_who_is_dead
        external = [each.key for each in self._consumer.handlers.values() if not each.transactional]
        for strays in await held.strays(db, name, worker, own, external, of_the_dead=of_the_dead):
            has_died = strays.taker != worker
            # One that has only lost PostgreSQL may still be in a call, which counts for its limit.
            leases = self._leases if has_died and strays.may_be_calls else None
            if not (leases and await leases.may_be_calling(strays.taker)):
                # A transaction for each, which keeps the order in which gates are locked.
                await held.put_back(db, strays, has_died=has_died)

    async def _reopen(self) -> None:
        """Again and again, since an old worker may close a gate after this one has started."""
        lines = [line for line in self._open_at if not line.for_key]
        if lines and time.monotonic() > self._reopen_at:
            self._reopen_at = time.monotonic() + _REOPEN_SECONDS
            async with self._pools.connection() as db:
                for line in lines:
                    await held.reopen(db, self._consumer.name, line.handler, self._terms(line))

    def _handler_at(self, line: Line) -> Handler | None:
        """None if its `key` has changed. Its old gates then lead to those of the new one."""
        handler = self._consumer.handlers.get(line.handler)
        return handler if handler and handler.key == line.handler else None

    def _terms(self, line: Line) -> held.Terms:
        if not (handler := self._handler_at(line)) or not (limit := handler.limit):
            return held.Terms([])
        types = [name for name, each in self._consumer.handlers.items() if each is handler]
        return held.Terms(types, limit.rate.spacing if limit.rate else None, limit.max_running)

    async def _serve(self, line: Line) -> float | None:
        """Takes what it can. Returns the seconds until it is worth another try, if time helps."""
        handler = self._handler_at(line)
        if not (self._outlet and line in self._open_at and (room := self._room(line, handler))):
            return None
        if handler and (breaker := self._heartbeat.breakers[handler]).state.opening:
            if breaker.seconds_to_probe or self._in_hand[line]:
                return _BREAKER_SECONDS
            room = min(room, breaker.probe_width)
        if (rest := self._open_at[line] - time.monotonic()) > 0:
            return rest
        return 0 if await self._take(line, handler, room) else _CONTENDED_SECONDS

    def _room(self, line: Line, handler: Handler | None) -> int:
        in_hand = self._in_hand[line]
        if self._bytes[line] >= BATCH_BYTES:
            return 0
        if handler and handler.limit and not line.for_key:
            if handler.batch_size:  # What is taken together is one call.
                return 0 if in_hand else handler.batch_size
            if handler.limit.max_running:  # A taken event counts as running.
                return handler.capacity - in_hand
        # So that the next ones are there when the handler has room.
        most = min(2 * handler.capacity, MAX_IN_FLIGHT) if handler else MAX_IN_FLIGHT
        return most - in_hand if in_hand <= most // 2 else 0

    async def _take(self, line: Line, handler: Handler | None, room: int) -> bool:
        consumer, lanes, limit = self._consumer, self._lanes, handler.limit if handler else None
        taker = held.Taker(
            consumer.name, line.handler, self._heartbeat.worker_id, room, BATCH_BYTES
        )
        async with self._pools.connection() as db:
            asked = time.monotonic()
            self._asked_for.discard(line)
            if line.for_key:
                commits_together = not handler or handler.transactional or not consumer.ordered
                depth = ((handler and handler.batch_size) or room) if commits_together else 1
                rows = await held.take_by_key(db, taker, depth, is_ordered=consumer.ordered)
            else:
                in_batches = bool(handler and limit and handler.batch_size)
                rows = await held.take_by_limit(db, taker, self._terms(line), in_batches=in_batches)
            for row in rows:
                self._taken[row.id] = line, row.gate, len(row.body)
                self._bytes[line] += len(row.body)
            self._in_hand[line] += len(rows)
            self._heartbeat.taken = len(self._taken)
            if self._outlet and lanes is self._lanes:
                is_admitted = bool(limit) and not line.for_key
                for row in rows:
                    slot = None if row.start_in is None else asked + row.start_in
                    claim = Claim(row.gate, row.value, is_admitted, asked, slot)
                    self._outlet.route(self._delivery(row, claim, line))
            else:
                self.let_go([row.id for row in rows], settled=False)
            self._replace_open_times(await held.next_gates(db, consumer.name))
        return bool(rows)

    def _delivery(self, row: held.Taken, claim: Claim, line: Line) -> Delivery:
        envelope, headers = decode_envelope(row.body), msgspec.json.decode(row.headers)
        state, now = read_retry_state(headers), time.monotonic()
        size = len(row.body) + (envelope.data_ref.bytes if envelope.data_ref else 0)
        lane, suspect = self._lanes[row.vip], row.redelivered or state.suspect
        delivery = Delivery(
            lane, row.id, row.body, headers, state, suspect, envelope, envelope.event_id, size, now
        )
        delivery.claim = claim
        if self.order and envelope.key and envelope.seq:
            delivery.key, delivery.seq = envelope.key, row.rank if line.for_key else envelope.seq
        return delivery

    def _look_at(self, lines: set[Line]) -> None:
        self._asked_for |= lines
        self._open_at.update(dict.fromkeys(lines, 0))
        self._changed.set()

    def _merge_open_times(self, gates: list[held.NextGate], has_taken: bool) -> None:
        """From a heartbeat, whose news may be older than the worker's own."""
        self._open_at |= {
            line: min(at, self._open_at.get(line, at)) for line, at in self._times(gates).items()
        }
        self._may_have_strays |= has_taken
        if gates or has_taken:
            self._changed.set()

    def _replace_open_times(self, gates: list[held.NextGate]) -> None:
        self._open_at = self._times(gates) | dict.fromkeys(self._asked_for, 0)

    def _times(self, gates: list[held.NextGate]) -> dict[Line, float]:
        """A handler that this worker lacks is another worker's, unless its type is retired."""
        now, known = time.monotonic(), self._consumer.handlers
        return {
            Line(each.handler, each.for_key): now + each.opens_in
            for each in gates
            if each.handler in known or not each.is_subscribed
        }


def _row(event: Held) -> held.Row:
    """It keeps the headers that PostgreSQL can read as JSON."""
    delivery, vip = event.delivery, event.delivery.lane.vip
    headers = delivery.headers_with(replace(delivery.state, suspect=delivery.suspect))
    plain = {k: v for k, v in headers.items() if not isinstance(v, bytes) and "\0" not in f"{k}{v}"}
    # By the time of the emit, so that a retry need not wait through the whole line again.
    emitted = (delivery.envelope.occurred_at or datetime.now(UTC)).timestamp()
    rank = delivery.seq if event.for_key else int(emitted * 1e6) - vip * _VIP_HEAD_START
    names = delivery.event_id, delivery.envelope.event_type
    as_json = msgspec.json.encode(plain).decode()
    return held.Row(event.value, rank, *names, vip, as_json, delivery.body)
