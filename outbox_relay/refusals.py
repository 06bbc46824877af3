"""What the relay does about messages that the broker did not take."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import structlog

from fanline.amqp.full_queues import full_queues
from fanline.amqp.publisher import Answer, Message, Publisher
from fanline.errors import FanlineError
from fanline.postgres import database
from fanline.settings import Settings
from fanline.store import consumers as registry
from fanline.topology.layout import Layout

log = structlog.get_logger()

_STATEMENT_SECONDS = 30
_BLOCKED_SECONDS = 1.0
# A lane that took some messages is being worked off, and soon has room for more.
_DRAINING_SECONDS = 0.1
_MEANWHILE = (
    "fanline's consumers lose nothing, but get events twice and skip the copies. Anybody else's "
    "full queue misses them. Empty it, raise its max-length, or unbind it."
)


class Row(Protocol):
    @property
    def event_type(self) -> str: ...
    @property
    def target(self) -> str | None: ...
    @property
    def vip(self) -> bool: ...


class Route(NamedTuple):
    """One lane of one consumer, or without a target, of all."""

    target: str | None
    vip: bool


@dataclass(frozen=True)
class Placement:
    sent: list[bool]
    """For each row, whether it goes to the log."""
    copies: list[tuple[int, str]] = field(default_factory=list)
    """A sent row's position, and a consumer for which a copy of it has to wait in the outbox."""
    blocked: dict[Route, float] = field(default_factory=dict)
    """The seconds for which to leave each route alone."""


async def work_around(
    settings: Settings,
    db: database.Connection,
    publisher: Publisher,
    rows: Sequence[Row],
    messages: Sequence[Message],
    answers: Sequence[Answer],
) -> Placement:
    """Gets each event to the subscribers that can take it, and keeps it for those that cannot."""
    layout = Layout(settings.prefix)
    async with database.deadline(settings, _STATEMENT_SECONDS):
        subscribers = await _subscribers(db)
    sent, copies = [True] * len(rows), []
    by_route: dict[Route, set[Answer]] = defaultdict(set)
    direct: dict[str, list[int]] = defaultdict(list)
    for position, (row, answer) in enumerate(zip(rows, answers, strict=True)):
        if row.target is None and answer is Answer.REFUSED:
            # The broker does not say which queue refused, so each subscriber is asked alone.
            for consumer in subscribers[row.event_type]:
                direct[consumer].append(position)
        elif row.target is not None or subscribers[row.event_type]:
            sent[position] = answer is Answer.TAKEN
            by_route[Route(row.target, row.vip)].add(answer)
    for consumer, positions in direct.items():
        alone = [messages[each]._replace(exchange=layout.lanes(consumer)) for each in positions]
        for position, answer in zip(positions, await publisher.offer(alone), strict=True):
            by_route[Route(consumer, rows[position].vip)].add(answer)
            if answer is not Answer.TAKEN:
                copies.append((position, consumer))
    blocked = {}
    for route, got in by_route.items():
        if got != {Answer.TAKEN}:
            blocked[route] = _DRAINING_SECONDS if Answer.TAKEN in got else _BLOCKED_SECONDS
            _report(layout, route, got)
    return Placement(sent, copies, blocked)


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


async def _subscribers(db: database.Connection) -> dict[str, list[str]]:
    """By type, the consumers that are to be bound to the exchange."""
    types, found = await registry.subscriptions(db), defaultdict(list)
    for consumer in await registry.active(db):
        if consumer.broadcast:
            for event_type in types.get(consumer.name, ()):
                found[event_type].append(consumer.name)
    return found


def _report(layout: Layout, route: Route, got: set[Answer]) -> None:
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
