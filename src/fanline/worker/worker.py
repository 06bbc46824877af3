"""A worker's process: it sets up what the handlers need, and runs one session after another."""

import asyncio
import math
from collections.abc import Mapping
from contextlib import AsyncExitStack
from functools import partial

import redis
import redis.asyncio
import structlog

from fanline import Consumer, tls
from fanline.amqp.connection import connected
from fanline.amqp.management import Management
from fanline.amqp.publisher import Publisher
from fanline.errors import FanlineError, ServerAway, UsageError
from fanline.lifecycle import in_background, keep_running, wait_any
from fanline.postgres import database
from fanline.settings import Settings
from fanline.text import one_line
from fanline.topology import identity
from fanline.topology.declare import declare, declare_app
from fanline.topology.layout import Layout
from fanline.worker.attempt_log import AttemptLog
from fanline.worker.context import Context
from fanline.worker.crashes import Marks
from fanline.worker.dispatcher import MOST_SIDE_BY_SIDE
from fanline.worker.heartbeat import Heartbeat
from fanline.worker.meters import Meters
from fanline.worker.redis_keys import Leases, ProcessedKeys, redis_client
from fanline.worker.roll_call import RollCall
from fanline.worker.session import Session
from fanline.worker.time_limit import LONGEST_BLOCK_SECONDS, TimeLimit

log = structlog.get_logger()

# Beside one for each handler: the worker's own statements, and the consumer's lifespans.
_SPARE_CONNECTIONS = 4


def pool_size(consumer: Consumer) -> int:
    return len(set(consumer.handlers.values())) + _SPARE_CONNECTIONS


async def run_worker(
    settings: Settings, app: Mapping[str, Consumer], name: str, stop: asyncio.Event
) -> None:
    """Returns once `stop` is set and all that was running is settled. Needs the main thread."""
    consumer = app[name]
    structlog.contextvars.bind_contextvars(consumer=name)
    async with AsyncExitStack() as stack:
        client = await stack.enter_async_context(redis_client(settings))
        if not all(handler.transactional for handler in consumer.handlers.values()):
            await _require_redis(client, name)
        # All of the app is subscribed, or the first worker to start would get the only copy.
        await declare_app(settings, app.values(), only=name, revive=False)
        context = await _open(stack, settings, consumer, client, stop)
        for lifespan in consumer.lifespans:
            await stack.enter_async_context(lifespan(context.pool))
        chores = [
            context.heartbeat.run(),
            context.relay_hint.run(),
            context.time_limit.watch(),
            context.processed.keep_written(),
            identity.watch(settings, lambda: not context.heartbeat.connected),
            RollCall(context).keep_answering(),
            _keep_catching_up(context),
        ]
        if context.leases:
            chores.append(context.leases.keep_renewed())
        async with in_background(*chores):
            await keep_running(lambda: _consume(context), stop)
        await context.processed.write()
        await context.catch_up()
        await context.heartbeat.leave()


async def _open(
    stack: AsyncExitStack,
    settings: Settings,
    consumer: Consumer,
    client: redis.asyncio.Redis | None,
    stop: asyncio.Event,
) -> Context:
    handlers = set(consumer.handlers.values())
    new_pool = partial(database.pool, settings, writable=True)
    pool = await stack.enter_async_context(new_pool(size=pool_size(consumer)))
    side_pool = new_pool(size=MOST_SIDE_BY_SIDE * len(handlers), keep_idle=False)
    publisher = Publisher(settings, heartbeat=_heartbeat_seconds(consumer))
    heartbeat = Heartbeat(settings, consumer, pool)
    meters, leases = Meters(consumer), None
    if client and not all(handler.transactional for handler in handlers):
        prefix = f"{settings.prefix}lease:{consumer.name}:"
        leases = Leases(
            settings.redis_client_url,
            client,
            prefix,
            heartbeat.worker_id,
            meters.lease_seconds.observe,
        )
    processed = f"{settings.prefix}processed:{consumer.name}:"
    return Context(
        settings=settings,
        consumer=consumer,
        layout=Layout(settings.prefix),
        tiers_ms=sorted(consumer.retry_tiers_ms(settings.default_retry)),
        stop=stop,
        pool=pool,
        side_pool=await stack.enter_async_context(side_pool),
        publisher=await stack.enter_async_context(publisher),
        relay_hint=database.RelayHint(pool),
        heartbeat=heartbeat,
        time_limit=TimeLimit(max(handler.timeout for handler in handlers)),
        marks=Marks(consumer.name, heartbeat.worker_id),
        attempts=AttemptLog(consumer.name),
        processed=ProcessedKeys(client, processed, lambda: heartbeat.inbox_stamp),
        leases=leases,
        meters=meters,
    )


async def _consume(context: Context) -> None:
    heartbeat, name = context.heartbeat, context.consumer.name
    while not context.stop.is_set():
        if heartbeat.retired:
            raise FanlineError(
                f"The consumer {name} is retired. `fanline topology declare` brings it back."
            )
        if (rest := heartbeat.breakers.seconds_of_rest) or not heartbeat.may_consume:
            heartbeat.changed.clear()
            await wait_any(heartbeat.changed, context.stop, timeout=rest or None)
            continue
        seconds = _heartbeat_seconds(context.consumer)
        async with connected(context.settings, heartbeat=seconds) as broker:
            async with context.connection() as db:
                tiers, api = {name: set(context.tiers_ms)}, Management(context.settings)
                await declare(db, broker, context.layout, tiers, only=name, api=api)
            if not heartbeat.breakers.is_any_open:
                log.info("Consuming", consumer=name)
            await Session(context, broker).run()


async def _keep_catching_up(context: Context) -> None:
    while True:
        await asyncio.sleep(1)
        await context.catch_up()


def _heartbeat_seconds(consumer: Consumer) -> int:
    """Long enough for the connection to outlast a handler that blocks the event loop."""
    longest = max(handler.timeout for handler in consumer.handlers.values())
    return max(15, min(math.ceil(longest), LONGEST_BLOCK_SECONDS))


async def _require_redis(client: redis.asyncio.Redis | None, consumer: str) -> None:
    if client is None:
        raise UsageError(
            f"The consumer {consumer} has an external handler, which needs Redis for its leases. "
            "Set FANLINE_REDIS_URL."
        )
    try:
        await client.ping()
    except redis.RedisError as error:
        raise ServerAway(
            f"Cannot reach Redis: {one_line(error).rstrip('.')}. "
            + tls.remedy(error, "FANLINE_REDIS_URL")
        ) from error
