"""A worker's process: it sets up what the handlers need, and runs one session after another."""

import asyncio
import math
from collections.abc import Mapping
from contextlib import AsyncExitStack
from functools import partial

import structlog

from fanline import Consumer
from fanline.amqp.connection import connected
from fanline.amqp.management import Management
from fanline.amqp.publisher import Publisher
from fanline.amqp.transport import open_connection
from fanline.errors import FanlineError
from fanline.handler import Handler
from fanline.lifecycle import in_background, keep_running, wait_any
from fanline.logs import log
from fanline.postgres import database
from fanline.settings import Settings
from fanline.store import consumers
from fanline.topology import identity
from fanline.topology.declare import declare, declare_app
from fanline.topology.layout import Layout
from fanline.worker import meters, signals
from fanline.worker.admission import Admission
from fanline.worker.crashes import Marks
from fanline.worker.external import THEN_CONNECTIONS, External, ExternalBatches
from fanline.worker.heartbeat import Heartbeat
from fanline.worker.holding import Holding
from fanline.worker.pools import Pools
from fanline.worker.redis_keys import Leases, ProcessedKeys
from fanline.worker.redis_link import RedisLink
from fanline.worker.runner import RunMode, Runner, Slots
from fanline.worker.session import Session
from fanline.worker.settle import Settler
from fanline.worker.time_limit import LONGEST_BLOCK_SECONDS, TimeLimit
from fanline.worker.transactional import Transactional
from fanline.worker.triage import MOST_SIDE_BY_SIDE, Triage

_OWN_CONNECTIONS = 3
_FOR_LIFESPANS = 4


def pool_size(consumer: Consumer) -> int:
    return _OWN_CONNECTIONS + _lent_connections(consumer)


def _lent_connections(consumer: Consumer) -> int:
    handlers = set(consumer.handlers.values())
    for_handlers = sum(THEN_CONNECTIONS if each.then else each.transactional for each in handlers)
    return for_handlers + (_FOR_LIFESPANS if consumer.lifespans else 1)


async def run_worker(
    settings: Settings, app: Mapping[str, Consumer], name: str, stop: asyncio.Event
) -> None:
    """Returns once `stop` is set and all that was running is settled. Needs the main thread."""
    consumer, layout = app[name], Layout(settings.prefix)
    handlers = set(consumer.handlers.values())
    longest_timeout = max(handler.timeout for handler in handlers)
    # Long enough for a connection to outlast a handler that blocks the event loop.
    amqp_heartbeat = max(15, min(math.ceil(longest_timeout), LONGEST_BLOCK_SECONDS))
    structlog.contextvars.bind_contextvars(consumer=name)
    meters.create_series(consumer)
    signals.reset_in_forks()

    async with AsyncExitStack() as stack:
        enter, new_pool = stack.enter_async_context, partial(database.pool, settings, writable=True)
        redis, leases = await enter(RedisLink(settings)) if settings.has_redis else None, None
        if not all(handler.transactional for handler in handlers):
            leases = await Leases.connect(settings, redis, name)
        # All of the app is subscribed, or the first worker to start would get the only copy.
        await declare_app(settings, app.values(), only=name, revive=False)
        lend = partial(new_pool, lent_to=consumer)
        pools = Pools(
            settings,
            main=await enter(new_pool(size=_OWN_CONNECTIONS)),
            lent=await enter(lend(size=_lent_connections(consumer))),
            side=await enter(lend(size=MOST_SIDE_BY_SIDE * len(handlers), keep_idle=False)),
        )
        publisher = await enter(Publisher(settings, heartbeat=amqp_heartbeat))
        heartbeat = Heartbeat(consumer, pools)
        marks = Marks(name, heartbeat.worker_id, pools)
        holding = Holding(consumer, pools, heartbeat, leases)
        settler = Settler(consumer, pools, publisher, heartbeat, marks, holding, stop)
        processed = ProcessedKeys(redis, name, lambda: heartbeat.inbox_stamp)
        time_limit = TimeLimit(longest_timeout)

        shared = name, pools, heartbeat, marks, processed, time_limit, settler, holding

        def new_runner(handler: Handler, slots: Slots) -> Runner:
            external = ExternalBatches if handler.batch_size else External
            kind = Transactional if handler.transactional else external
            return kind(*shared, leases, stop, handler, slots)

        def new_admission(handler: Handler) -> Admission:
            return Admission(
                *shared, leases, stop, handler, Slots(RunMode.usual(consumer, handler))
            )

        async def consume() -> None:
            while await _until_it_may_consume(name, pools, heartbeat, stop):
                async with connected(settings) as broker, pools.connection() as db:
                    tiers = {name: consumer.retry_tiers_ms(settings.default_retry)}
                    log.masks = await consumers.masks(db)
                    await declare(db, broker, layout, tiers, only=name, api=Management(settings))
                triage = Triage(consumer, pools, heartbeat, marks, settler)
                session = Session(
                    consumer, layout, heartbeat, new_runner, new_admission, triage, holding, stop
                )
                async with open_connection(settings, heartbeat=amqp_heartbeat) as connection:
                    if not heartbeat.is_any_breaker_open:
                        log.info("Consuming", consumer=name)
                    await session.run(connection)

        for forwarder in consumer.forwarders:
            # A connection of its own, since a missing exchange closes the channel.
            forwarder.publisher = await enter(Publisher(settings, heartbeat=amqp_heartbeat))
        for lifespan in consumer.own_lifespans:
            await enter(lifespan(pools.main))
        for lifespan in consumer.lifespans:
            await enter(lifespan(pools.lent))
        async with in_background(
            heartbeat.run(),
            heartbeat.keep_reporting(),
            holding.run(),
            time_limit.watch(),
            processed.keep_written(),
            identity.watch(settings, lambda: not heartbeat.connected),
            settler.keep_caught_up(),
            *([leases.keep_renewed()] if leases else []),
        ):
            await keep_running(consume, stop)
        await holding.leave()
        await processed.write()
        await settler.catch_up()
        await heartbeat.leave()


async def _until_it_may_consume(
    name: str, pools: Pools, heartbeat: Heartbeat, stop: asyncio.Event
) -> bool:
    """False on a stop."""
    while not stop.is_set():
        if heartbeat.retired:
            async with pools.connection() as db:
                if new := (await consumers.renames(db)).get(name):
                    raise consumers.renamed_error(name, new)
            raise FanlineError(
                f"The consumer {name} is retired. `fanline topology declare` brings it back."
            )
        if not (rest := heartbeat.seconds_of_rest) and heartbeat.may_consume:
            return True
        heartbeat.changed.clear()
        await wait_any(heartbeat.changed, stop, timeout=rest or None)
    return False
