"""The faults. Each strikes only what the run itself started, and ends by itself."""

import asyncio
import os
import shutil
import signal
import time
from asyncio import to_thread
from contextlib import ExitStack, suppress
from functools import partial

import redis.asyncio

from fanline.amqp.connection import connected
from fanline.errors import FanlineError
from tests.chaos.stage import RETRY_DELAYS
from tests.support.waiting import eventually

QUEUES = [
    "ledger.worker",
    "ledger.vip",
    "mailer.worker",
    "orders.worker",
    "ledger.retry.200ms",
    "posts.dlq",
]
CONSUMERS = ["ledger", "mailer", "billing", "orders", "timeline", "analytics"]
AWAY = {"postgres": "database_away", "rabbitmq": "broker_away", "redis": "redis_away"}
_FAILED_SINCE = """
    SELECT count(DISTINCT event_id) >= 3 FROM fanline.attempts
    WHERE consumer = 'billing' AND starts_with(event_id, %s) AND last_at > %s
"""


async def kill_process(names, stage, random):
    stage.kill(random.choice(names))


async def freeze_process(stage, random):
    pid = stage.processes[random.choice(list(stage.commands))].pid
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGSTOP)
        await asyncio.sleep(random.uniform(2, 8))  # Around a lease's life.
        os.kill(pid, signal.SIGCONT)


async def do_without(names, stage, random):
    """Nobody restarts them until they are missed. That goes on through the next faults."""
    if names in stage.outages:
        await stage.outages[names]
    commands = {name: stage.commands.pop(name) for name in names}

    async def outage():
        await asyncio.gather(*(stage.concerns.raised(f"no_{name}") for name in names))
        stage.commands |= commands

    for name in names:
        stage.kill(name)
    stage.outages[names] = asyncio.create_task(outage())


async def kill_server(name, stage, random):
    await to_thread(stage.servers.kill, name)
    await asyncio.gather(asyncio.sleep(random.uniform(0, 2)), stage.concerns.raised(AWAY[name]))
    await to_thread(stage.servers.start, name)


async def cut_connections(server, stage, random):
    for proxy in stage.proxies[server]:
        proxy.cut()


async def stall_connections(server, stage, random):
    seconds = random.choice([3, 6, 22])  # The last outlasts the deadlines.
    with ExitStack() as stalls:
        for proxy in stage.proxies[server]:
            stalls.enter_context(proxy.stalled())
        await asyncio.gather(asyncio.sleep(seconds), stage.concerns.raised(AWAY[server]))


async def flush_redis(stage, random):
    async with redis.asyncio.Redis.from_url(stage.pipeline.settings.redis_url) as client:
        await client.flushall()


async def delete_queue(stage, random):
    async with connected(stage.pipeline.settings) as broker:
        await broker.call("queue_delete", random.choice(QUEUES))


async def purge_lanes(stage, random):
    # A purge spares what workers hold, and they hold all that is not a large backlog.
    for name in stage.roles[random.choice(CONSUMERS[:3])]:
        stage.kill(name)
    return await _purge(stage, ["worker", "vip"])


async def purge_retry_queues(stage, random):
    return await _purge(stage, [f"retry.{delay}" for delay in RETRY_DELAYS])


async def _purge(stage, suffixes):
    """Again and again for a second, and until it has hit several messages."""
    purged, until = 0, time.monotonic() + 1

    async def enough():
        nonlocal purged
        with suppress(FanlineError):  # A queue may still be deleted, or have no leader.
            async with connected(stage.pipeline.settings) as broker:
                for queue in (f"{name}.{suffix}" for name in CONSUMERS for suffix in suffixes):
                    purged += (await broker.call("queue_purge", queue)).message_count
        return purged >= 5 and time.monotonic() > until

    await eventually(enough, timeout=180)
    return f"{purged:,} messages are gone."


async def take_away(dependency, trouble, stage, random):
    """Returns once several events have met the outage, which goes on through the next faults."""
    pipeline, met = stage.pipeline, asyncio.Event()
    if dependency in stage.outages:
        await stage.outages[dependency]
    served = len(await dependency.served())

    async def is_in_use():
        return len(await dependency.served()) > served

    async def outage():
        async with dependency.away(trouble):
            since = await pipeline.value("SELECT now()")
            await pipeline.until(_FAILED_SINCE, True, [dependency.event_type, since], timeout=180)
            met.set()
            # Longer than all of an event's attempts would take.
            lasting = asyncio.sleep(15 if trouble == "hang" else 6)
            seen = stage.concerns.raised("breaker_open", "parked", "failing", consumer="billing")
            await asyncio.gather(lasting, seen)

    await eventually(is_in_use, timeout=180)
    task = stage.outages[dependency] = asyncio.create_task(outage())
    await eventually(lambda: met.is_set() or task.done(), timeout=200)


async def memory_alarm(stage, random):
    node = stage.servers.rabbitmq
    await to_thread(node.ctl, "set_vm_memory_high_watermark", "0")
    await asyncio.sleep(random.uniform(1, 4))
    await to_thread(node.ctl, "set_vm_memory_high_watermark", "0.6")


async def wipe_broker(stage, random):
    await to_thread(stage.servers.kill, "rabbitmq")
    await stage.concerns.raised("broker_away")
    shutil.rmtree(stage.servers.rabbitmq.data_dir)
    await to_thread(stage.servers.start, "rabbitmq")


def catalogue(stage):
    """Every fault, by name."""
    faults = {
        f"kill -9 {role}": partial(kill_process, names) for role, names in stage.roles.items()
    }
    for server in stage.proxies:
        faults[f"cut connections to {server}"] = partial(cut_connections, server)
        faults[f"stall connections to {server}"] = partial(stall_connections, server)
        faults[f"kill -9 {server}"] = partial(kill_server, server)
    faults |= {
        "freeze a process": freeze_process,
        "no archiver and no scheduler": partial(do_without, ("archiver", "scheduler")),
        "flush redis": flush_redis,
        "delete a queue": delete_queue,
        "purge the lanes": purge_lanes,
        "purge the retry queues": purge_retry_queues,
        "memory alarm": memory_alarm,
        "dependency away: SMTP 421": partial(take_away, stage.mail, "421"),
        "dependency away: lock_timeout": partial(take_away, stage.stock, "locked"),
    }
    for trouble in ("refused", "503", "429", "500", "hang", "dropped"):
        faults[f"dependency away: HTTP {trouble}"] = partial(take_away, stage.payments, trouble)
    return faults | {"wipe the broker's disk": wipe_broker}


def schedule(faults, count, random):
    """Shuffled rounds, so that each fault comes before any comes again."""
    names = []
    while len(names) < count:
        names += random.sample(list(faults), len(faults))
    return names[:count]
