"""Makes the broker match the layout, and starts a repair wherever something had gone missing."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import structlog

from fanline import Consumer, database
from fanline.errors import FanlineError
from fanline.settings import Settings
from fanline.text import one_line
from topology import registry
from topology.broker import NOT_FOUND, PRECONDITION_FAILED, Broker, Refused, connected
from topology.layout import Binding, Exchange, Layout, Part, Queue

log = structlog.get_logger()
_INEQUIVALENT = re.compile(r"inequivalent arg '(.+?)' for .*: received (.+) but current is (.+)")
_QUOTED = re.compile(r"'(.*?)'")


@dataclass(frozen=True)
class Mismatch:
    """An exchange or a queue that exists with other arguments."""

    kind: str
    name: str
    argument: str
    wanted: str
    found: str

    def __str__(self) -> str:
        return (
            f"The {self.kind} {self.name} has {self.argument} {self.found}, but fanline needs "
            f"{self.wanted}. Run `fanline topology declare --migrate`."
        )


async def declare_app(
    settings: Settings,
    consumers: Collection[Consumer],
    *,
    only: str | None = None,
    revive: bool = True,
) -> None:
    """Subscribes the consumers and declares their topology, or only that of one of them."""
    tiers = {each.name: each.retry_tiers_ms(settings.default_retry) for each in consumers}
    async with database.connection(settings) as db, connected(settings) as broker:
        await registry.register(db, consumers, revive=revive)
        mismatches = await declare(db, broker, Layout(settings.prefix), tiers, only=only)
    if mismatches:
        raise FanlineError("\n".join(map(str, mismatches)))


async def declare(
    db: database.Connection,
    broker: Broker,
    layout: Layout,
    new_tiers: Mapping[str, set[int]] | None = None,
    *,
    only: str | None = None,
) -> list[Mismatch]:
    """Declares all that the registered consumers need. What differs is left and returned."""
    known = await registry.active(db)
    damaged = set()
    if await missing(broker, layout.shared()):
        damaged = {consumer.name for consumer in known}
    wanted = [consumer for consumer in known if only in (None, consumer.name)]
    for consumer in wanted:
        # The queue of a delay that is new never held anything, so its absence lost nothing.
        if gone := await missing(broker, layout.of(consumer.name, consumer.tiers_ms)):
            damaged.add(consumer.name)
            if consumer.tiers_ms:
                log.warning("Declaring again what is missing", consumer=consumer.name, missing=gone)
    for name in damaged:
        await registry.begin_repair(db, name)

    mismatches = await _declare_part(broker, layout.shared())
    for consumer in wanted:
        tiers = consumer.tiers_ms.union((new_tiers or {}).get(consumer.name, ()))
        part = layout.of(consumer.name, tiers, broadcast=consumer.broadcast)
        mismatches += await _declare_part(broker, part)
        if tiers != consumer.tiers_ms:
            await registry.add_tiers(db, consumer.name, tiers)
        await registry.bound_repair(db, consumer.name, begun_here=consumer.name in damaged)
    return mismatches


async def missing(broker: Broker, part: Part) -> list[str]:
    """The names of its exchanges and queues that do not exist. AMQP cannot ask for a binding."""
    gone = [queue.name for queue in part.queues if await broker.inspect(queue.name) is None]
    for exchange in part.exchanges:
        try:
            await broker.call("exchange_declare", exchange.name, passive=True)
        except Refused as refusal:
            if refusal.code != NOT_FOUND:
                raise
            gone.append(exchange.name)
    return gone


async def declare_one(broker: Broker, thing: Exchange | Queue) -> Mismatch | None:
    options = {"durable": True, "arguments": dict(thing.arguments)}
    try:
        if isinstance(thing, Exchange):
            await broker.call("exchange_declare", thing.name, thing.kind, **options)
        else:
            await broker.call("queue_declare", thing.name, **options)
    except Refused as refusal:
        difference = _INEQUIVALENT.search(refusal.text)
        if refusal.code != PRECONDITION_FAILED or difference is None:
            raise
        argument, wanted, found = difference.groups()
        kind = type(thing).__name__.lower()
        return Mismatch(kind, thing.name, argument, _value(wanted), _value(found))
    return None


async def bind(broker: Broker, binding: Binding) -> None:
    await broker.call(
        "exchange_bind" if binding.to_exchange else "queue_bind",
        binding.destination,
        binding.source,
        routing_key=binding.key,
        arguments=dict(binding.arguments),
    )


async def _declare_part(broker: Broker, part: Part) -> list[Mismatch]:
    things: list[Exchange | Queue] = [*part.exchanges, *part.queues]
    mismatches = [found for thing in things if (found := await declare_one(broker, thing))]
    for binding in part.bindings:
        await bind(broker, binding)
    return mismatches


def _value(phrase: str) -> str:
    """From the broker's "the value '5' of type 'long'", "'5'" or "none"."""
    quoted = _QUOTED.search(phrase)
    return (one_line(quoted[1]) or '""') if quoted else "unset"
