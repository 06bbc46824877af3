"""Replaces queues and exchanges whose arguments differ, under traffic.

Every step can be repeated, and the broker itself shows which are done. An interruption can
therefore double a message, which the inbox absorbs, but cannot lose one.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from fanline import Consumer
from fanline.amqp.connection import Broker, Refused, connected
from fanline.amqp.management import Management, NoAnswer
from fanline.errors import FanlineError
from fanline.postgres import database
from fanline.settings import Settings
from fanline.store import consumers as registry
from fanline.store import replacements
from fanline.topology import identity, policies
from fanline.topology.declare import subscribe
from fanline.topology.entities import bind, declare_one, exists, unbind
from fanline.topology.holding import AGAIN, PATIENCE_SECONDS, Holding, Report, Site
from fanline.topology.layout import Binding, Exchange, Layout, Part, Queue

_RESOURCE_LOCKED = 405
# The broker needs a moment to notice that a killed migration's connection is gone.
_LOCK_SECONDS = 3
_LOSING_POLICIES = {"message-ttl", "expires", "max-length", "max-length-bytes"}


@dataclass(frozen=True)
class _Target:
    thing: Exchange | Queue
    consumer: str | None
    """None for what all consumers share."""
    part: Part
    bindings: list[Binding]


async def migrate_app(
    settings: Settings,
    consumers: Collection[Consumer],
    announce: Callable[[str], None],
    progress: Callable[[str], AbstractContextManager[Report]],
) -> list[str]:
    """`declare_app`, replacing what differs. Returns the names of what it replaced."""
    layout, replaced = Layout(settings.prefix), []
    async with database.connection(settings) as db, connected(settings) as broker:
        await identity.claim(db, broker, layout)
        await _be_the_only_one(broker, layout)
        site = Site(broker, await _api(settings, announce), layout, announce, progress)
        while True:
            found = await subscribe(settings, db, broker, consumers)
            targets = await _targets(db, layout)
            # Exchanges first: a queue's traffic is diverted through them.
            differing = sorted(((m.kind, m.name) for m in found), key=lambda key: key[0])
            if not (todo := await replacements.unfinished(db) or differing):
                break
            if todo[0] not in targets:
                announce(f"{todo[0][1]}: its consumer is retired, so it stays as it is")
                await replacements.finish(db, *todo[0])
                continue
            if todo[0] in replaced:
                raise FanlineError(
                    f"Another client declares {todo[0][1]} with its old arguments. Stop that "
                    f"client, and {AGAIN}."
                )
            target = targets[todo[0]]
            if isinstance(target.thing, Queue):
                await _replace_queue(site, db, target, target.thing)
            else:
                await _replace_exchange(site, db, target, target.thing)
            await replacements.finish(db, *todo[0])
            replaced.append(todo[0])
        await replacements.resume(db)
        for target in targets.values():
            if isinstance(target.thing, Queue):
                await _tidy(Holding(site, target.thing, target.consumer), site)
    return [name for _, name in replaced]


async def _replace_queue(
    site: Site, db: database.Connection, target: _Target, queue: Queue
) -> None:
    broker, holding = site.broker, Holding(site, queue, target.consumer)
    saved = await replacements.saved_bindings(db, queue)
    lost = saved is not None and not await holding.is_open()
    if lost:
        await _request_repair(db, target)
    await holding.open()
    if saved is None:
        await _require_movable(site, queue, holding)
        saved = await _begin(site, db, target)
    bindings = [*target.bindings, *saved]
    diversions = [replace(binding, destination=holding.queue.name) for binding in bindings]
    # Retry queues send to a lane by its name, which no binding can divert.
    is_lane = target.consumer is not None and "x-message-ttl" not in queue.arguments
    retries = [each for each in target.part.queues if is_lane and "x-message-ttl" in each.arguments]

    if await declare_one(broker, queue):
        site.announce(f"{queue.name}: diverting new messages to {holding.queue.name}")
        await _move_bindings(broker, bindings, diversions)
        if target.consumer and is_lane:
            await replacements.pause(db, target.consumer)
        site.announce(f"{queue.name}: moving its messages there")
        async with holding.filling() as shovel:
            for retry in retries:
                await _set_aside(Holding(site, retry, target.consumer), site, retry)
            await holding.drain(shovel)
            site.announce(f"{queue.name}: deleting the old queue, after {shovel.moved:,} messages")
            if await shovel.delete_queue():
                lost = True
                await _request_repair(db, target)
        site.announce(f"{queue.name}: declaring the new queue")
        await declare_one(broker, queue)

    site.announce(f"{queue.name}: sending new messages to it again")
    await _move_bindings(broker, diversions, bindings)
    if lost:
        await _request_repair(db, target)
    await replacements.resume(db)
    site.announce(f"{queue.name}: moving its messages back")
    await holding.give_back()
    for retry in retries:
        await _tidy(Holding(site, retry, target.consumer), site)


async def _replace_exchange(
    site: Site, db: database.Connection, target: _Target, exchange: Exchange
) -> None:
    broker, layout, name = site.broker, site.layout, exchange.name
    saved = await replacements.saved_bindings(db, exchange)
    if saved is None:
        if name == layout.events and site.api is None:
            raise FanlineError(
                f"Replacing the exchange {name} would cut off queues that AMQP cannot see. Set "
                f"FANLINE_MANAGEMENT_URL, and {AGAIN}."
            )
        saved = await _begin(site, db, target)
    bindings = sorted([*target.bindings, *saved], key=lambda binding: binding.source != name)

    site.announce(f"{name}: building a way around the exchange")
    # One binding to the bridge takes a new fanout from no queues to all of them. In between, it
    # would confirm events that only some consumers got.
    bridge = Exchange(f"{name}.migrating", "fanout")
    await declare_one(broker, bridge)
    for binding in bindings:
        if binding.source == name and exchange.kind == "fanout":
            await bind(broker, replace(binding, source=bridge.name))
    if target.consumer and name != layout.retry(target.consumer):
        # Declaring removes this again, as it does any binding that bypasses the lanes.
        await bind(broker, Binding(layout.events, layout.lane(target.consumer, vip=False)))

    site.announce(f"{name}: replacing the exchange")
    if not await exists(broker, exchange) or await declare_one(broker, exchange):
        # Without a callback pika does not wait, so the broker gets all three at once.
        channel = await broker.channel()
        channel.raw.exchange_delete(name)
        channel.raw.exchange_declare(
            name, exchange.kind, durable=True, arguments=dict(exchange.arguments)
        )
        if exchange.kind == "fanout":
            await channel.call(channel.raw.exchange_bind, bridge.name, name)
        await channel.call(channel.raw.exchange_declare, name, passive=True)
    site.announce(f"{name}: binding it again")
    for binding in bindings:
        await bind(broker, binding)
    await broker.call("exchange_delete", bridge.name)


async def _move_bindings(broker: Broker, old: list[Binding], new: list[Binding]) -> None:
    """For a moment both apply, so a message may be doubled but always has a queue."""
    for binding in new:
        await bind(broker, binding)
    for binding in old:
        await unbind(broker, binding)


async def _set_aside(holding: Holding, site: Site, retry: Queue) -> None:
    if any(await site.broker.inspect(retry.name) or ()):
        site.announce(f"{retry.name}: holding its retries back")
        await holding.open()
        async with holding.filling():
            pass


async def _tidy(holding: Holding, site: Site) -> None:
    if await holding.is_open():
        site.announce(f"{holding.queue.name}: removing it")
        await holding.open()
        await holding.give_back()
        await holding.close()


async def _begin(site: Site, db: database.Connection, target: _Target) -> list[Binding]:
    """Records the replacement, and returns the bindings that are other people's."""
    present = await site.api.bindings_of(target.thing) if site.api else []
    foreign = [binding for binding in present if binding not in target.bindings]
    if not await _within(
        PATIENCE_SECONDS, lambda: replacements.try_to_begin(db, target.thing, foreign)
    ):
        raise FanlineError(f"A relay or a worker hangs while declaring. Restart it, and {AGAIN}.")
    return foreign


async def _require_movable(site: Site, queue: Queue, holding: Holding) -> None:
    if site.api is None:
        return
    listed = await site.api.listing("queues")
    old, held = listed.get(queue.name, {}), listed.get(holding.queue.name, {})
    harm = policies.harm(holding.queue, held.get("effective_policy_definition") or {}, "")
    if old.get("auto_delete") or old.get("type") == "stream":
        problem = (
            f"The queue {queue.name} is a stream or deletes itself, so it cannot be emptied "
            "safely. Let its consumers finish, delete it, and run `fanline topology declare`."
        )
    elif keys := sorted(harm.keys() & _LOSING_POLICIES):
        names = " and ".join(filter(None, (held.get("policy"), held.get("operator_policy"))))
        problem = (
            f"The policy {names} sets {', '.join(keys)} on {holding.queue.name}, which would lose "
            f"messages of {queue.name}. Narrow its pattern, and {AGAIN}."
        )
    else:
        return
    if not any(await site.broker.inspect(holding.queue.name) or ()):
        await holding.close()
    raise FanlineError(problem)


async def _request_repair(db: database.Connection, target: _Target) -> None:
    for consumer in await registry.active(db):
        if target.consumer in (None, consumer.name):
            await registry.request_repair(db, consumer.name)


async def _targets(db: database.Connection, layout: Layout) -> dict[tuple[str, str], _Target]:
    parts: dict[str | None, Part] = {None: layout.shared()}
    parts.update(
        (consumer.name, layout.parts([consumer])[1]) for consumer in await registry.active(db)
    )
    bindings = [binding for part in parts.values() for binding in part.bindings]
    return {
        (thing.noun, thing.name): _Target(
            thing, owner, part, [each for each in bindings if each.touches(thing.noun, thing.name)]
        )
        for owner, part in parts.items()
        for thing in part.things
    }


async def _api(settings: Settings, announce: Callable[[str], None]) -> Management | None:
    api = Management(settings)
    try:
        await api.listing("exchanges")
    except NoAnswer as error:
        if settings.management_url:
            raise
        announce(f"Other people's bindings to a replaced queue cannot be seen or kept. {error}")
        return None
    return api


async def _be_the_only_one(broker: Broker, layout: Layout) -> None:
    """An exclusive queue is a lock that goes with its connection."""

    async def take() -> bool:
        name, classic = f"{layout.events}.migrating", {"x-queue-type": "classic"}
        try:
            await broker.call("queue_declare", name, exclusive=True, arguments=classic)
        except Refused as refusal:
            if refusal.code != _RESOURCE_LOCKED:
                raise
            return False
        return True

    if not await _within(_LOCK_SECONDS, take):
        raise FanlineError("Another `fanline topology declare --migrate` is running. Wait for it.")


async def _within(seconds: float, attempt: Callable[[], Awaitable[bool]]) -> bool:
    deadline = time.monotonic() + seconds
    while not await attempt():
        if time.monotonic() > deadline:
            return False
        await asyncio.sleep(0.02)
    return True
