"""What the relay does about messages that the broker did not take."""

import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from fanline.amqp.full_queues import full_queues
from fanline.amqp.publisher import Answer, Message, Publisher
from fanline.errors import FanlineError
from fanline.logs import log
from fanline.postgres.database import Connection
from fanline.postgres.queries import BY_INDEX
from fanline.settings import Settings
from fanline.store import consumers, outbox
from fanline.store.packs import Sent
from fanline.topology.layout import Layout

if TYPE_CHECKING:
    from fanline.outbox_relay.batch import Row


_BLOCKED_SECONDS = 1.0
# A lane that took some messages is being worked off, and soon has room for more.
_DRAINING_SECONDS = 0.1
_MEANWHILE = (
    "fanline's consumers lose nothing, but get events twice and skip the copies. Anybody else's "
    "full queue misses them. Empty it, raise its max-length, or unbind it."
)
_COPIES = """
    SELECT event_id, event_type, payload, occurred_at, copy.target, vip, available_at, headers,
           key, seq
    FROM unnest(%s::tid[], %s::text[]) AS copy (place, target),
         LATERAL (SELECT * FROM fanline.outbox WHERE ctid = place OFFSET 0) original
"""


class Route(NamedTuple):
    """One lane of one consumer, or without a target, of all."""

    target: str | None
    vip: bool


@dataclass
class Placement:
    sent: list[bool]
    """For each row, whether it goes to the log."""
    copies: list[tuple[str, str]] = field(default_factory=list)
    """A sent row's place, and a consumer for which a copy of it has to wait in the outbox."""
    blocked_until: dict[Route, float] = field(default_factory=dict)
    packs: list[Sent] = field(default_factory=list)
    met_full_queue: bool = False


async def subscribers_by_type(db: Connection) -> dict[str, list[str]]:
    """The consumers that are to be bound to the exchange. An unknown type has none."""
    types, found = await consumers.subscriptions(db), defaultdict(list)
    for consumer in await consumers.active(db):
        if consumer.broadcast:
            for event_type in types.get(consumer.name, ()):
                found[event_type].append(consumer.name)
    return found


async def reroute(
    layout: Layout,
    publisher: Publisher,
    subscribers: dict[str, list[str]],
    rows: list["Row"],
    messages: list[Message],
    answers: list[Answer],
) -> Placement:
    """Gets each event to the subscribers that can take it, and keeps it for those that cannot."""
    placement = Placement([True] * len(rows), met_full_queue=Answer.REFUSED in answers)
    by_route: dict[Route, set[Answer]] = defaultdict(set)
    direct: dict[str, list[int]] = defaultdict(list)
    for index, (row, answer) in enumerate(zip(rows, answers, strict=True)):
        if row.target is None and answer is Answer.REFUSED:
            # The broker does not say which queue refused, so each subscriber is asked alone.
            for consumer in subscribers[row.event_type]:
                direct[consumer].append(index)
        elif row.target is not None or subscribers[row.event_type]:
            placement.sent[index] = answer is Answer.TAKEN
            by_route[Route(row.target, row.vip)].add(answer)
    for consumer, indexes in direct.items():
        alone = [messages[index]._replace(exchange=layout.lanes(consumer)) for index in indexes]
        for index, answer in zip(indexes, await publisher.offer(alone), strict=True):
            by_route[Route(consumer, rows[index].vip)].add(answer)
            if answer is not Answer.TAKEN:
                placement.copies.append((rows[index].place, consumer))
    hold_back(layout, by_route, placement)
    return placement


def hold_back(layout: Layout, by_route: dict[Route, set[Answer]], placement: Placement) -> None:
    """A route that did not take all rests for a moment."""
    for route, got in by_route.items():
        if got != {Answer.TAKEN}:
            pause = _DRAINING_SECONDS if Answer.TAKEN in got else _BLOCKED_SECONDS
            placement.blocked_until[route] = time.monotonic() + pause
            _report_route(layout, route, got)


async def keep_copies(db: Connection, copies: list[tuple[str, str]]) -> None:
    await db.execute(BY_INDEX, prepare=False)
    columns = [list(column) for column in zip(*copies, strict=True)]
    await db.execute(outbox.requeue(_COPIES, available_at="available_at"), columns, prepare=False)


def _report_route(layout: Layout, route: Route, got: set[Answer]) -> None:
    if route.target is None or Answer.RETURNED in got:
        log.warning(
            "No queue is bound, so events wait in the outbox",
            exchange=layout.events if route.target is None else layout.lanes(route.target),
            remedy="The relay declares it again. If this lasts, run `fanline topology check`.",
        )
    else:
        log.warning(
            "A consumer's queue refuses events, so its own wait in the outbox",
            queue=layout.lane(route.target, vip=route.vip),
            remedy="Give the consumer more workers, or raise the max-length in the queue's policy.",
        )


async def report_full_queues(settings: Settings) -> None:
    exchange = Layout(settings.prefix).events
    try:
        names = await full_queues(settings, exchange)
    except FanlineError:
        names = []
    if names:
        log.warning(
            "One of these queues is full, and refuses events", queues=names[:20], remedy=_MEANWHILE
        )
    else:
        log.warning(
            "A queue refuses events",
            remedy=f"Look for one behind the exchange {exchange} that is down, or full with the "
            "overflow reject-publish: `rabbitmqctl list_queues name state messages arguments "
            f"policy`. With FANLINE_MANAGEMENT_URL a full one is named here. {_MEANWHILE}",
        )
