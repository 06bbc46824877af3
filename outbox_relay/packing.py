"""Publishes straight to the lanes that subscribe to each event, a backlog many to a message.

Anybody may bind a queue to the exchange `posts`, and expect one event in a message. So each event
goes there too, with a key that fanline's lanes ignore, unless the first comes back unwanted.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import msgspec
from pika import BasicProperties

from fanline import packs
from fanline.amqp.publisher import Answer, Message, Publisher
from fanline.outbox_relay.refusals import Placement, Route, hold_back
from fanline.store.packs import Sent
from fanline.topology.layout import COPY_KEY, VIP_KEY, Layout

if TYPE_CHECKING:
    from fanline.outbox_relay.batch import Row

BACKLOG_ROWS = 50
"""A pass with fewer rows packs none."""

_PROPERTIES = BasicProperties(content_type=packs.CONTENT_TYPE, delivery_mode=2)
_MEMBER_BYTES = packs.MAX_BYTES // 8


class Subscription(NamedTuple):
    consumer: str
    event_type: str
    pack_size: int
    broadcast: bool


class Routes(NamedTuple):
    subscriptions: list[Subscription]
    """To the types of one pass."""
    bound: int
    """How many consumers are bound to the fanout."""

    def suit_fanout(self, rows: list["Row"]) -> bool:
        """Whether the rows are few, and it takes them only to consumers that subscribe."""
        if len(rows) >= BACKLOG_ROWS:
            return False
        wanted = Counter(each.event_type for each in self.subscriptions if each.broadcast)
        return all(row.target or wanted[row.event_type] == self.bound for row in rows)


async def publish(
    layout: Layout,
    publisher: Publisher,
    subscriptions: list[Subscription],
    rows: list["Row"],
    messages: list[Message],
) -> Placement:
    """`messages` has each row's, as it would travel alone."""
    groups = [
        (route, group)
        for route, members in _by_route(subscriptions, rows).items()
        for group in _groups(members, messages)
    ]
    public = [message for row, message in zip(rows, messages, strict=True) if row.target is None]
    outgoing = [_message(layout, route, group, rows, messages) for route, group in groups]
    answers = await publisher.offer(outgoing + [each._replace(key=COPY_KEY) for each in public[:1]])
    if public and answers[-1] is not Answer.RETURNED:
        answers += await publisher.offer([each._replace(key=COPY_KEY) for each in public[1:]])

    placement = Placement([True] * len(rows), met_full_queue=Answer.REFUSED in answers)
    by_route: dict[Route, set[Answer]] = defaultdict(set)
    for (route, group), answer in zip(groups, answers, strict=False):
        by_route[route].add(answer)
        consumer = str(route.target)
        if answer is Answer.TAKEN and len(group) > 1:
            placement.packs.append(Sent(consumer, route.vip, rows[group[0]].id, len(group)))
        for index in () if answer is Answer.TAKEN else group:
            if rows[index].target is None:
                placement.copies.append((rows[index].place, consumer))
            else:
                placement.sent[index] = False
    hold_back(layout, by_route, placement)
    return placement


def _by_route(
    subscriptions: list[Subscription], rows: list["Row"]
) -> dict[Route, list[tuple[int, int]]]:
    """Each lane's rows in their order, as an index and the size of pack that the type allows."""
    routes: dict[Route, list[tuple[int, int]]] = defaultdict(list)
    known: dict[tuple[str, str | None, bool], list[tuple[list[tuple[int, int]], int]]] = {}
    for index, row in enumerate(rows):
        if (lanes := known.get(kind := (row.event_type, row.target, row.vip))) is None:
            sizes = {s.consumer: s for s in subscriptions if s.event_type == row.event_type}
            names = [row.target] if row.target else [n for n, s in sizes.items() if s.broadcast]
            lanes = known[kind] = [
                (routes[Route(name, row.vip)], sizes[name].pack_size if name in sizes else 1)
                for name in names
            ]
        for members, size in lanes:
            members.append((index, size))
    return routes


def _groups(members: list[tuple[int, int]], messages: list[Message]) -> Iterator[list[int]]:
    """Unbroken runs, since the accounting relies on a lane's order."""
    group, room, most = list[int](), 0, 0
    for index, allowed in members:
        message = messages[index]
        size = len(message.body) + (len(packs.encode(message.headers)) if message.headers else 0)
        if size > _MEMBER_BYTES or len(messages) < BACKLOG_ROWS:
            allowed = 1
        if size > room or len(group) >= most or len(group) >= allowed:
            if group:
                yield group
            group, room, most = [], packs.MAX_BYTES, allowed
        group.append(index)
        room -= size
        if allowed < most:
            most = allowed
    yield group


def _message(
    layout: Layout, route: Route, group: list[int], rows: list["Row"], messages: list[Message]
) -> Message:
    exchange, key = layout.lanes(str(route.target)), VIP_KEY if route.vip else ""
    if len(group) == 1:
        return messages[group[0]]._replace(exchange=exchange)
    members = [messages[index] for index in group]
    pack = packs.Pack(
        rows[group[0]].id,
        max([rows[index].available_at for index in group]),
        [msgspec.Raw(member.body) for member in members],
        {n: dict(member.headers) for n, member in enumerate(members) if member.headers},
    )
    return Message(exchange, key, packs.encode(pack), properties=_PROPERTIES)
