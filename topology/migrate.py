"""Replaces queues and exchanges whose arguments differ, under traffic.

Every step can be repeated, and the broker itself shows which are done. An interruption can
therefore double a message, which the inbox absorbs, but cannot lose one.
"""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Collection
from dataclasses import asdict, dataclass, replace
from functools import partial

from fanline import Consumer
from fanline.amqp.connection import Broker, connected
from fanline.amqp.entities import Binding, Entity, Exchange, Queue
from fanline.amqp.management import Management, NoAnswer
from fanline.amqp.transport import Refused
from fanline.errors import FanlineError
from fanline.postgres.database import Connection, connection
from fanline.settings import Settings
from fanline.store import consumers, replacements
from fanline.topology import identity, policies
from fanline.topology.declare import subscribe
from fanline.topology.holding import AGAIN, PATIENCE_SECONDS, Holding, Migration, Progress
from fanline.topology.layout import Layout

PAUSED_BY = "fanline topology declare --migrate"
# The broker needs a moment to notice that a killed migration's connection is gone.
LOCK_SECONDS = 3
_LOSING_POLICIES = {"message-ttl", "expires", "max-length", "max-length-bytes"}


@dataclass(frozen=True)
class _Target:
    entity: Entity
    consumer: str | None
    """None for what all consumers share."""
    bindings: list[Binding]
    retry_queues: list[Queue]
    """The consumer's."""


async def migrate_app(
    settings: Settings,
    app: Collection[Consumer],
    announce: Callable[[str], None],
    progress: Progress,
) -> list[str]:
    """`declare_app`, replacing what differs. Returns the names of what it replaced."""
    layout, replaced = Layout(settings.prefix), []
    async with connection(settings) as db, connected(settings) as broker:
        await identity.claim(db, broker, layout)
        if not await _within(LOCK_SECONDS, lambda: _try_lock(broker, layout)):
            raise FanlineError(f"Another `{PAUSED_BY}` is running. Wait for it.")
        run = Migration(db, broker, await _api(settings, announce), layout, announce, progress)
        while True:
            differing = [each.entity.key for each in await subscribe(settings, db, broker, app)]
            targets, begun = await _targets(db, layout), await replacements.unfinished(db)
            if not (begun or differing):
                break
            # Exchanges sort first: a queue's traffic is diverted through them.
            key = next(iter(begun or sorted(differing, key=lambda key: key[0])))
            if key in replaced:
                raise FanlineError(
                    f"Another client declares {key[1]} with its old arguments. Stop that client, "
                    f"and {AGAIN}."
                )
            if target := targets.get(key):
                steps = _replace_queue if key[0] == Queue.noun else _replace_exchange
                await steps(run, target, begun.get(key))
                replaced.append(key)
            else:
                announce(f"{key[1]}: its consumer is retired, so it stays as it is")
            await replacements.finish(db, *key)
        await consumers.resume_paused_by(db, PAUSED_BY)
        for target in targets.values():
            if isinstance(target.entity, Queue):
                await Holding(run, target.entity, target.consumer).tidy()
    return [name for _, name in replaced]


async def _replace_queue(run: Migration, target: _Target, saved: str | None) -> None:
    broker, queue = run.broker, target.entity
    holding = Holding(run, queue, target.consumer)
    lost = saved is not None and not await broker.exists(holding.queue)
    if lost:
        await _request_repair(run.db, target)
    await holding.open()
    if saved is None:
        await _require_movable(run, holding)
    bindings = await _begin(run, target, saved)
    diversions = [replace(binding, destination=holding.queue.name) for binding in bindings]
    # Retry queues send to a lane by its name, which no binding can divert.
    lane_of = None if queue in target.retry_queues else target.consumer
    retries = [Holding(run, each, lane_of) for each in target.retry_queues if lane_of]

    if await broker.declare(queue):
        # New bindings come before the old ones go, so a message always has a queue.
        run.announce(f"{queue.name}: diverting new messages to {holding.queue.name}")
        await broker.bind(*diversions)
        await broker.unbind(*bindings)
        if lane_of:
            await consumers.pause(run.db, lane_of, PAUSED_BY)
        run.announce(f"{queue.name}: moving its messages there")
        async with holding.filling() as shovel:
            for retry in retries:
                if any(await broker.inspect(retry.original.name) or ()):
                    run.announce(f"{retry.original.name}: holding its retries back")
                    await retry.open()
                    async with retry.filling():
                        pass
            await holding.drain(shovel)
            run.announce(f"{queue.name}: deleting the old queue, after {shovel.moved:,} messages")
            if await shovel.delete_queue():
                lost = True
                await _request_repair(run.db, target)
        run.announce(f"{queue.name}: declaring the new queue")
        await broker.declare(queue)

    run.announce(f"{queue.name}: sending new messages to it again")
    await broker.bind(*bindings)
    await broker.unbind(*diversions)
    if lost:
        await _request_repair(run.db, target)
    await consumers.resume_paused_by(run.db, PAUSED_BY)
    run.announce(f"{queue.name}: moving its messages back")
    await holding.give_back()
    for retry in retries:
        await retry.tidy()


async def _replace_exchange(run: Migration, target: _Target, saved: str | None) -> None:
    broker, layout, exchange, name = run.broker, run.layout, target.entity, target.entity.name
    if saved is None and name == layout.events and run.api is None:
        raise FanlineError(
            f"Replacing the exchange {name} would cut off queues that AMQP cannot see. Set "
            f"FANLINE_MANAGEMENT_URL, and {AGAIN}."
        )
    bindings = sorted(await _begin(run, target, saved), key=lambda binding: binding.source != name)

    run.announce(f"{name}: building a way around the exchange")
    # One binding to the bridge takes a new fanout from no queues to all of them. In between, it
    # would confirm events that only some consumers got.
    bridge, is_fanout = Exchange(f"{name}.migrating"), exchange.properties["type"] == "fanout"
    await broker.declare(bridge)
    if is_fanout:
        await broker.bind(*(replace(b, source=bridge.name) for b in bindings if b.source == name))
    if target.consumer and name != layout.retry(target.consumer):
        # Declaring removes this again, as it does any binding that bypasses the lanes.
        await broker.bind(Binding(layout.events, layout.lane(target.consumer, vip=False)))

    run.announce(f"{name}: replacing the exchange")
    if not await broker.exists(exchange) or await broker.declare(exchange):
        # No reply is awaited before the first binding, so the broker gets all three at once.
        await broker.delete(exchange, nowait=True)
        await broker.declare(exchange, nowait=True)
        await broker.bind(
            Binding(name, bridge.name, to_exchange=True) if is_fanout else bindings[0]
        )
    run.announce(f"{name}: binding it again")
    await broker.bind(*bindings)
    await broker.delete(bridge)


async def _begin(run: Migration, target: _Target, saved: str | None) -> list[Binding]:
    """Records the replacement, unless it has begun. Returns all bindings, other people's too."""
    if saved is None:
        present = await run.api.bindings_of(target.entity) if run.api else []
        saved = json.dumps([asdict(each) for each in present if each not in target.bindings])
        begin = partial(replacements.begin, run.db, *target.entity.key, saved)
        if not await _within(PATIENCE_SECONDS, begin):
            raise FanlineError(
                f"A relay or a worker hangs while declaring. Restart it, and {AGAIN}."
            )
    return [*target.bindings, *(Binding(**fields) for fields in json.loads(saved))]


async def _require_movable(run: Migration, holding: Holding) -> None:
    name, listed = holding.original.name, await run.api.listing("queues") if run.api else {}
    old, held = listed.get(name, {}), listed.get(holding.queue.name, {})
    harm = policies.harm(holding.queue, held.get("effective_policy_definition") or {}, "")
    if old.get("auto_delete") or old.get("type") == "stream":
        problem = (
            f"The queue {name} is a stream or deletes itself, so it cannot be emptied safely. Let "
            "its consumers finish, delete it, and run `fanline topology declare`."
        )
    elif keys := sorted(harm.keys() & _LOSING_POLICIES):
        names = " and ".join(filter(None, (held.get("policy"), held.get("operator_policy"))))
        problem = (
            f"The policy {names} sets {', '.join(keys)} on {holding.queue.name}, which would lose "
            f"messages of {name}. Narrow its pattern, and {AGAIN}."
        )
    else:
        return
    if not any(await run.broker.inspect(holding.queue.name) or ()):
        await holding.remove()
    raise FanlineError(problem)


async def _request_repair(db: Connection, target: _Target) -> None:
    for consumer in await consumers.active(db):
        if target.consumer in (None, consumer.name):
            await consumers.request_repair(db, consumer.name)


async def _targets(db: Connection, layout: Layout) -> dict[tuple[str, str], _Target]:
    active = await consumers.active(db)
    parts, targets = layout.parts(active), {}
    for owner, part in zip([None, *(each.name for each in active)], parts, strict=True):
        retry_queues = [queue for queue in part.queues if "x-message-ttl" in queue.arguments]
        for entity in part.entities:
            bindings = [b for each in parts for b in each.bindings if entity.key in b.ends]
            targets[entity.key] = _Target(entity, owner, bindings, retry_queues)
    return targets


async def _api(settings: Settings, announce: Callable[[str], None]) -> Management | None:
    try:
        await Management(settings).listing("exchanges")
    except NoAnswer as error:
        if settings.management_url:
            raise
        announce(f"Other people's bindings to a replaced queue cannot be seen or kept. {error}")
        return None
    return Management(settings)


async def _try_lock(broker: Broker, layout: Layout) -> bool:
    """An exclusive queue is a lock that goes with its connection."""
    name, classic = f"{layout.events}.migrating", {"x-queue-type": "classic"}
    try:
        await broker.call("queue_declare", name, exclusive=True, arguments=classic)
    except Refused as refused:
        if not refused.text.startswith("RESOURCE_LOCKED"):
            raise
        return False
    return True


async def _within(seconds: float, attempt: Callable[[], Awaitable[bool]]) -> bool:
    deadline = time.monotonic() + seconds
    while not await attempt():
        if time.monotonic() > deadline:
            return False
        await asyncio.sleep(0.02)
    return True
