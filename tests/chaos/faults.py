"""The faults. Each strikes only what the run itself started, and ends by itself."""

import asyncio
import os
import shutil
import signal
from asyncio import to_thread
from contextlib import suppress
from functools import partial

import redis.asyncio

from topology.broker import connected

QUEUES = ["ledger.worker", "ledger.vip", "mailer.worker", "ledger.retry.200ms", "posts.dlq"]


async def kill_process(name, stage, random):
    stage.kill(name)


async def freeze_process(stage, random):
    pid = stage.processes[random.choice(list(stage.commands))].pid
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGSTOP)
        await asyncio.sleep(random.uniform(2, 8))  # Around a lease's life.
        os.kill(pid, signal.SIGCONT)


async def kill_server(name, stage, random):
    await to_thread(stage.servers.kill, name)
    await asyncio.sleep(random.uniform(0, 2))
    await to_thread(stage.servers.start, name)


async def cut_connections(server, stage, random):
    for proxy in stage.proxies[server]:
        proxy.cut()


async def stall_connections(server, stage, random):
    seconds = random.choice([3, 6, 22])  # The last outlasts the deadlines.
    await asyncio.gather(*(proxy.stall(seconds) for proxy in stage.proxies[server]))


async def flush_redis(stage, random):
    async with redis.asyncio.Redis.from_url(stage.pipeline.settings.redis_url) as client:
        await client.flushall()


async def delete_queue(stage, random):
    async with connected(stage.pipeline.settings) as broker:
        await broker.call("queue_delete", random.choice(QUEUES))


async def memory_alarm(stage, random):
    node = random.choice(stage.nodes)
    await to_thread(node.ctl, "set_vm_memory_high_watermark", "0")
    await asyncio.sleep(random.uniform(1, 4))
    await to_thread(node.ctl, "set_vm_memory_high_watermark", "0.6")


async def wipe_broker(stage, random):
    await to_thread(stage.servers.kill, "rabbitmq")
    shutil.rmtree(stage.servers.rabbitmq.data_dir)
    await to_thread(stage.servers.start, "rabbitmq")


async def kill_leader(queue, stage, random):
    listing = await to_thread(stage.nodes[0].ctl, "list_queues", "--silent", "name", "leader")
    leaders = dict(line.split("\t") for line in listing.splitlines())
    # A queue that was deleted a moment ago has no leader.
    node = next((n for n in stage.nodes if n.node_name == leaders.get(queue)), stage.nodes[0])
    await to_thread(node.kill)
    await asyncio.sleep(random.uniform(1, 4))
    await to_thread(node.start)


def catalogue(stage):
    """Every fault that fits these servers, by name."""
    faults = {f"kill -9 {name}": partial(kill_process, name) for name in stage.commands}
    for server in stage.proxies:
        faults[f"cut connections to {server}"] = partial(cut_connections, server)
        faults[f"stall connections to {server}"] = partial(stall_connections, server)
        faults[f"kill -9 {server}"] = partial(kill_server, server)
    faults |= {
        "freeze a process": freeze_process,
        "flush redis": flush_redis,
        "delete a queue": delete_queue,
        "memory alarm": memory_alarm,
    }
    if len(stage.nodes) == 1:
        return faults | {"wipe the broker's disk": wipe_broker}
    del faults["kill -9 rabbitmq"]
    return faults | {f"kill -9 the leader of {q}": partial(kill_leader, q) for q in QUEUES}


def schedule(faults, count, random):
    """Shuffled rounds, so that each fault comes before any comes again."""
    names = []
    while len(names) < count:
        names += random.sample(list(faults), len(faults))
    return names[:count]
