"""Returns foreign letters to the queue that each died in, and to no other.

A foreign consumer's success cannot be seen. So a message passes when its queue has handed it to a
consumer, and it has not come back for a while.
"""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

from fanline.amqp.connection import Broker
from fanline.amqp.pika_internals import Verbatim
from fanline.amqp.publisher import CONFIRM_SECONDS, Answer, Message, Publisher
from fanline.amqp.transport import Refused
from fanline.dead_letters.clues import clues_in
from fanline.dead_letters.foreign import likeness_of
from fanline.dead_letters.queues import is_fanlines
from fanline.dead_letters.replay_run import MAX_UNSETTLED, Fate, Outcome, Run
from fanline.dead_letters.selection import Selection, by_size, scan
from fanline.pacing import IDLE_SECONDS
from fanline.store import dead_letters as store
from fanline.text import one_line
from fanline.topology.layout import Layout

NAMES_NO_QUEUE = "It does not say which queue it died in. Name one with --to QUEUE."
# RabbitMQ would route by these too, and it refuses another login's user id.
_DROPPED = (b"CC", b"BCC"), ("USER_ID",)
_LOOK_SECONDS = 0.1

_CANDIDATE = "id, length(body) + length(wire), queue, exchange IS NOT NULL"
_READ = f"""
    SELECT id, exchange, routing_key, wire, body FROM fanline.dead_letters letter
    WHERE id = ANY(%(batch)b::bigint[]) AND state = 'open' AND {store.WAS_COUNTED} ORDER BY id
"""
_CAME_BACK = """
    SELECT id FROM fanline.dead_letters
    WHERE replay_id = %s AND likeness IS NOT NULL AND state <> 'replayed'
"""
_OUTLAST_CONFIRMS = f"SET LOCAL idle_in_transaction_session_timeout = '{CONFIRM_SECONDS + 10}s'"


@dataclass
class _Target:
    """A queue. It is first in, first out, so its depth tells when a message has left it."""

    name: str
    is_watched: bool
    consumers: int
    depth: int
    handed_out: int = 0
    """At least so many since the replay began."""
    places: dict[int, int] = field(default_factory=dict)
    """By letter: the `handed_out` at which it has left."""
    unwatched: int = 0

    async def look(self, broker: Broker) -> None:
        depth, self.consumers = await broker.inspect(self.name) or (self.depth, 0)
        self.handed_out += max(self.depth - depth, 0)
        self.depth = depth


@dataclass
class Returning(Run):
    growth = 4  # Each round takes a whole watch.

    layout: Layout
    broker: Broker
    publisher: Publisher
    origins: list[str]
    """The dead-letter queues to which they would come back."""
    _targets: dict[str, _Target] = field(default_factory=dict, init=False)
    _barred: dict[str, str] = field(default_factory=dict, init=False)
    _target: _Target | None = field(default=None, init=False)
    """That of the batch in hand."""
    _left_at: dict[int, float] = field(default_factory=dict, init=False)
    _came_back: set[int] = field(default_factory=set, init=False)

    async def send_all(self, selection: Selection) -> Outcome:
        outcome = await super().send_all(selection)
        unwatched = [target for target in self._targets.values() if target.unwatched]
        if outcome != "finished" or not unwatched:
            return outcome
        if idle := [target.name for target in unwatched if not target.consumers]:
            self.result.why = f"No consumer reads {one_line(', '.join(idle))}."
        return "queued"

    async def _replayable(self, selection: Selection, where: str) -> AsyncIterator[list[int]]:
        async for rows in scan(self.db, selection, _CANDIDATE, f"wire IS NOT NULL AND {where}"):
            sizes = defaultdict[str, list[tuple[int, int]]](list)
            for letter_id, size, queue, is_intake in rows:
                queue = queue or self.options.to or ""
                if why := await self._bar(queue, is_intake) if queue else NAMES_NO_QUEUE:
                    self.result.skip(letter_id, why)
                else:
                    sizes[queue].append((letter_id, size))
            for queue, its_sizes in sizes.items():
                self._target = self._targets[queue]
                for batch in by_size(its_sizes):
                    yield batch

    async def _bar(self, queue: str, is_intake: bool) -> str:
        """Why nothing may go to this queue. If something may, it is among the targets after."""
        if not is_intake and queue not in self._barred:
            is_ours = await is_fanlines(self.broker, self.layout, queue)
            why = f"It names fanline's own queue {queue}. Emit it as an event, and discard it."
            self._barred[queue] = why if is_ours else ""
        if not is_intake and self._barred[queue]:
            return self._barred[queue]
        if queue not in self._targets:
            try:
                found = await self.broker.inspect(queue)
            except Refused as refused:  # An exclusive queue.
                self._barred[queue] = f"RabbitMQ refused: {one_line(refused.text)}."
                return self._barred[queue]
            if found is None:
                self._barred[queue] = _gone(queue)
                return self._barred[queue]
            depth, consumers = found
            self._targets[queue] = _Target(queue, self.watching and consumers > 0, consumers, depth)
        return ""

    def _room(self) -> int:
        is_paced = self._target is None or self._target.is_watched
        return super()._room() if is_paced else MAX_UNSETTLED

    async def _send(self, ids: list[int]) -> None:
        target = self._target
        assert target is not None
        try:
            sent = await self._publish(ids, target.name)
        except Refused as refused:
            if len(ids) > 1:  # One that is too large goes alone.
                raise
            self.result.skip(ids[0], f"RabbitMQ refused it: {one_line(refused.text)}.")
            return
        self.result.replayed += len(sent)
        if target.is_watched and self.watching:
            self._await_fate(sent)
            target.depth += len(sent)
            await target.look(self.broker)
            target.places |= dict.fromkeys(sent, target.handed_out + target.depth)
        else:
            self.pacer.sent(sent)
            self.pacer.settled(sent)
            self.result.returned += len(sent)
            target.unwatched += len(sent)

    async def _publish(self, ids: list[int], queue: str) -> list[int]:
        """Under the lock, so that no other replay sends them, and none is back before it is marked.

        The confirm comes before the commit: a crash between them leaves a sent letter open.
        """
        db, taken = self.db, {}
        await self.publisher.ready()
        async with store.locked(db):
            await db.execute(_OUTLAST_CONFIRMS, prepare=False)
            rows = await store.fetch(db, _READ, {"batch": ids, "as_of": self.action.as_of})
            messages = [_message(queue, *row[1:]) for row in rows]
            answers = await self.publisher.offer(messages)
            for (letter_id, *_, wire, body), answer in zip(rows, answers, strict=True):
                if answer is Answer.TAKEN:
                    taken[letter_id] = likeness_of(clues_in(Verbatim().decode(wire), body))
                elif answer is Answer.RETURNED:
                    self.result.skip(letter_id, _gone(queue))
                else:
                    self.result.skip(letter_id, f"The queue {queue} is full. Replay it later.")
            await store.mark_returned(db, self.action, taken)
        return list(taken)

    async def _fates(self) -> dict[int, Fate]:
        await asyncio.sleep(_LOOK_SECONDS)
        unsettled, now, fates = self.pacer.unsettled, time.monotonic(), dict[int, Fate]()
        for target in self._targets.values():
            if target.places:
                await target.look(self.broker)
            for letter_id in [n for n, at in target.places.items() if at <= target.handed_out]:
                del target.places[letter_id]
                self._left_at[letter_id] = now
        # A message that came back may wait behind others that are not archived yet.
        if not await self._has_unarchived():
            due = (n for n, at in self._left_at.items() if now - at >= self.options.watch)
            fates = dict.fromkeys(due, "returned")
        for (letter_id,) in await store.fetch(self.db, _CAME_BACK, [await self.action.id(self.db)]):
            if letter_id in unsettled:
                fates[letter_id] = "died"
            elif letter_id not in self._came_back:  # It took longer than the watch.
                self.result.returned -= 1
                self._count_death(letter_id)
            self._came_back.add(letter_id)
        for letter_id in fates:
            self._left_at.pop(letter_id, None)
        return {letter_id: fate for letter_id, fate in fates.items() if letter_id in unsettled}

    async def _has_unarchived(self) -> bool:
        found = [await self.broker.inspect(queue) for queue in self.origins]
        return any(each[0] > MAX_UNSETTLED for each in found if each)

    async def _obstacle(self) -> str | None:
        idle = (each for each in self._targets.values() if each.places and not each.consumers)
        return next((f"No consumer reads {target.name}." for target in idle), None)

    async def _is_stalled(self) -> bool:
        """A watch is no standstill, however long."""
        watched_until = max(self._left_at.values(), default=-math.inf) + self.options.watch
        return time.monotonic() > watched_until + IDLE_SECONDS and await super()._is_stalled()


def _message(queue: str, exchange: str | None, key: Any, wire: bytes, body: bytes) -> Message:
    properties = Verbatim.of(wire).without(*_DROPPED)
    if exchange is None:
        return Message("", queue, body, properties=properties)
    # pika gives a returned message's key as text if it can, and the publisher compares the two.
    text = key.decode(errors="ignore")
    return Message(exchange, text if text.encode() == key else key, body, properties=properties)


def _gone(queue: str) -> str:
    return f"There is no queue {queue}. Start the program that declares it, and replay again."
