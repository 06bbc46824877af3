"""The faults. Each strikes only what the run itself started, and returns when it is over."""

import asyncio
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import product
from typing import NamedTuple

import psycopg

from fanline.migrations.runner import PIPELINE
from tests.chaos.partitions.workload import OTHER, PEOPLE, UNTIL_REPLAYED

SERVICES = [*OTHER]
_SHOWS_WITHIN_SECONDS = 5
# Another fault may have cut the host from every node.
_NODE_CONCERNS = "node_away", "broker_away"
_END_WAITING_COMMITS = (
    "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'"
)


class Fault(NamedTuple):
    name: str
    strike: Callable
    target: str
    """Faults with one target do not overlap, or more would be lost than a cluster can bear."""
    most: int
    """How many of that target may all the same."""
    is_bearable: bool
    """Enough servers are left, so work must flow even while it lasts."""


FAULTS = {}


def fault(name, target, *, most=1, is_bearable=False):
    def register(strike):
        FAULTS[name] = Fault(name, strike, target, most, is_bearable)
        return strike

    return register


def between(some, others):
    """The links in both directions."""
    return [link for a, b in product(some, others) if a is not b for link in ((a, b), (b, a))]


async def _drop(stage, links, seconds):
    with stage.network.dropping(links):
        await asyncio.sleep(seconds)


# Neither is bearable: for 75 s RabbitMQ still delivers to the consumers of a silent node.
@fault("a node alone", "RabbitMQ")
async def node_alone(stage, random, seconds):
    others = [*stage.brokers.hosts, *stage.app_hosts]
    with stage.network.dropping(between([random.choice(stage.brokers.hosts)], others)):
        await _shown(stage, random.choice([*stage.app_hosts]), seconds, *_NODE_CONCERNS)


@fault("a queue's leader in the minority", "RabbitMQ")
async def leader_in_minority(stage, random, seconds):
    """Clients still reach it."""
    queue = f"{random.choice(SERVICES)}.{random.choice(['ledger', 'orders', 'mailer'])}.worker"
    leader = await stage.brokers.leader_of(queue)
    with stage.network.dropping(between([leader], stage.brokers.hosts)):
        await _shown(stage, random.choice([*stage.app_hosts]), seconds, *_NODE_CONCERNS)


@fault("one direction between two nodes", "RabbitMQ")
async def one_direction_between_nodes(stage, random, seconds):
    await _drop(stage, [tuple(random.sample(stage.brokers.hosts, 2))], seconds)


@fault("long delays between the nodes", "RabbitMQ")
async def slow_nodes(stage, random, seconds):
    first, *others = random.sample(stage.brokers.hosts, 3)
    with stage.network.slowing(between([first], others), random.uniform(0.3, 2)):
        await asyncio.sleep(seconds)


@fault("a node killed", "RabbitMQ", is_bearable=True)
async def kill_node(stage, random, seconds):
    stage.brokers.nodes[host := random.choice(stage.brokers.hosts)].kill()
    await asyncio.sleep(seconds)
    await stage.brokers.start(host)


@fault("a node loses its disk", "RabbitMQ", is_bearable=True)
async def wipe_node(stage, random, seconds):
    stage.brokers.nodes[host := random.choice(stage.brokers.hosts)].kill()
    await asyncio.sleep(seconds)
    await _replace(stage, [host])


@fault("all nodes lose their disks", "RabbitMQ")
async def wipe_cluster(stage, random, seconds):
    # Without their readers, a lane and a queue between the services have something to lose.
    service = random.choice(SERVICES)
    readers = [*stage.roles_of(service, "ledger"), *stage.roles_of(OTHER[service], "relay")]
    with stage.not_restarting(readers):
        for role in readers:
            role.process.kill()
        await asyncio.sleep(2)
        for node in stage.brokers.nodes.values():
            node.kill()
    await _shown(stage, random.choice([*stage.app_hosts]), seconds, "broker_away")
    await _replace(stage, stage.brokers.hosts)


async def _replace(stage, hosts):
    """Until it has joined, a new node is a broker of its own, which no client may use."""
    with stage.network.dropping(between(hosts, stage.app_hosts)):
        await stage.brokers.replace(*hosts)


async def _alarm(stage, random, seconds, setter, alarming, usual):
    host = random.choice(stage.brokers.hosts)
    await stage.brokers.insist(host, f"{setter}({alarming})")
    await asyncio.sleep(seconds)
    await stage.brokers.insist(host, f"{setter}({usual})")


@fault("a memory alarm", "RabbitMQ")
async def memory_alarm(stage, random, seconds):
    await _alarm(stage, random, seconds, "vm_memory_monitor:set_vm_memory_high_watermark", 0.0, 0.6)


@fault("a disk alarm", "RabbitMQ")
async def disk_alarm(stage, random, seconds):
    await _alarm(
        stage, random, seconds, "rabbit_disk_monitor:set_disk_free_limit", 2**60, 50 * 10**6
    )


@fault("a rolling restart", "RabbitMQ", is_bearable=True)
async def rolling_restart(stage, random, seconds):
    for host in random.sample(stage.brokers.hosts, 3):
        await stage.brokers.stop(host)
        await stage.brokers.start(host)


@fault("a failover after a crash", "PostgreSQL")
async def crash_and_promote(stage, random, seconds):
    databases = stage.databases
    with databases.servers[databases.standby].frozen():  # So that commits are in flight.
        await asyncio.sleep(0.5)
        databases.servers[databases.primary].kill()
    await _shown(stage, random.choice([*stage.app_hosts]), seconds, "database_away")
    await databases.promote()
    await databases.rebuild_standby()


@fault("a failover from a silent primary", "PostgreSQL", is_bearable=True)
async def isolate_and_promote(stage, random, seconds):
    """The services hear nothing from that host until the end, not even that it has restarted."""
    databases, old = stage.databases, [stage.databases.primary]
    with stage.network.dropping(between(old, stage.app_hosts)):
        with stage.network.dropping(between(old, [databases.standby, stage.desk])):
            await asyncio.sleep(1)
            await databases.promote()
            await asyncio.sleep(1)
            databases.servers[old[0]].kill()
        await databases.rebuild_standby()
        await asyncio.sleep(seconds)


@fault("commits whose answers are lost", "PostgreSQL")
async def lose_answers(stage, random, seconds):
    """A commit that waits for the standby has happened, though its client sees only an error."""
    databases = stage.databases
    for _ in range(3):
        with databases.servers[databases.standby].frozen():
            await asyncio.sleep(random.uniform(0.3, 1))
            await databases.rows("postgres", _END_WAITING_COMMITS)
        await asyncio.sleep(min(seconds / 3, 2))


@fault("the standby cut off", "PostgreSQL")
async def cut_standby(stage, random, seconds):
    await _drop(stage, between(stage.databases.hosts[:1], stage.databases.hosts), seconds)
    await stage.databases.until_in_step()


@fault("a full disk", "PostgreSQL")
async def full_disk(stage, random, seconds):
    with stage.databases.full_disk():
        await asyncio.sleep(seconds)
    await stage.databases.start(stage.databases.primary)
    await stage.databases.until_in_step()


@fault("a long snapshot", "snapshot")
async def long_snapshot(stage, random, seconds):
    with suppress(psycopg.OperationalError):  # Another fault has ended it.
        async with await stage.databases.connect(random.choice(SERVICES)) as db:
            await db.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT pg_current_xact_id()")
            await asyncio.sleep(seconds)
            await db.execute("ROLLBACK")


@fault("the Redis primary killed", "Redis", is_bearable=True)
async def kill_redis(stage, random, seconds):
    stage.sentinels.servers[host := await stage.sentinels.primary()].kill()
    await asyncio.sleep(seconds)
    stage.sentinels.start(host)


@fault("the Redis primary in the minority", "Redis", is_bearable=True)
async def split_redis(stage, random, seconds):
    """The workers that still reach it take leases that the new primary does not know."""
    others = [*stage.sentinels.hosts, *random.sample([*stage.app_hosts], 2)]
    await _drop(stage, between([await stage.sentinels.primary()], others), seconds)


async def _shown(stage, host, seconds, *kinds):
    """Lets the seconds pass, in which `status` on that host must name the trouble."""

    async def ask():
        await asyncio.sleep(_SHOWS_WITHIN_SECONDS)
        if (found := await stage.concerns(stage.app_hosts[host], host)).isdisjoint(kinds):
            stage.violations["falsely calm"].append(
                f"{host.name} saw {found or None}, not {kinds[0]}."
            )

    await asyncio.gather(asyncio.sleep(seconds), *([ask()] if seconds > 10 else []))


async def _cut_host_from(stage, servers, kind, random, seconds):
    host = random.choice([*stage.app_hosts])
    with stage.network.dropping(between([host], servers)):
        await _shown(stage, host, seconds, kind)


@fault("a host cut from PostgreSQL", "links", most=2)
async def cut_from_postgres(stage, random, seconds):
    await _cut_host_from(stage, stage.databases.hosts, "database_away", random, seconds)


@fault("a host cut from RabbitMQ", "links", most=2)
async def cut_from_rabbitmq(stage, random, seconds):
    await _cut_host_from(stage, stage.brokers.hosts, "broker_away", random, seconds)


@fault("a host cut from Redis", "links", most=2)
async def cut_from_redis(stage, random, seconds):
    await _cut_host_from(stage, stage.sentinels.hosts, "redis_away", random, seconds)


def _host_and_servers(stage, random):
    kinds = random.sample([stage.databases, stage.brokers, stage.sentinels], random.randint(1, 3))
    return [random.choice([*stage.app_hosts])], [host for kind in kinds for host in kind.hosts]


@fault("one direction between a host and servers", "links", most=2)
async def one_direction(stage, random, seconds):
    await _drop(stage, [*product(*random.sample(_host_and_servers(stage, random), 2))], seconds)


@fault("long delays to a host", "links", most=2)
async def slow_host(stage, random, seconds):
    with stage.network.slowing(between(*_host_and_servers(stage, random)), random.uniform(0.2, 3)):
        await asyncio.sleep(seconds)


@fault("a third of a host's packets dropped", "links", most=2)
async def lossy_host(stage, random, seconds):
    with stage.network.slowing(between(*_host_and_servers(stage, random)), loss=1 / 3):
        await asyncio.sleep(seconds)


@fault("a process killed", "processes", most=3)
async def kill_process(stage, random, seconds):
    random.choice(stage.running()).process.kill()


@fault("a host's processes killed", "processes", most=3)
async def kill_host(stage, random, seconds):
    host = random.choice([*stage.app_hosts])
    with stage.not_restarting(roles := [role for role in stage.roles if role.host is host]):
        for role in roles:
            role.process.kill()
        await asyncio.sleep(seconds / 2)


async def _freeze(stage, role, seconds):
    with role.process.frozen():
        await asyncio.sleep(max(seconds, 7))  # A lease lasts 5 s.
        stage.thaws.append((role.process.name, time.monotonic()))


@fault("a process frozen", "processes", most=3)
async def freeze_process(stage, random, seconds):
    await _freeze(stage, random.choice(stage.running()), seconds)


@fault("a worker frozen past its leases", "processes", most=3)
async def freeze_caller(stage, random, seconds):
    """In the middle of a call, if it makes one within a second."""
    callers = {role.process.name: role for role in stage.running("orders", "mailer")}
    caller = random.choice([*callers])
    with suppress(TimeoutError):
        caller = await asyncio.wait_for(stage.outside.next_caller(), 1)
    await _freeze(stage, callers.get(caller) or random.choice([*callers.values()]), seconds)


@fault("clocks minutes apart", "clocks")
async def skew_clocks(stage, random, seconds):
    for host in stage.app_hosts:
        stage.set_clock(host, random.choice([-1, 1]) * random.randint(120, 600))
    await asyncio.sleep(seconds)
    for host in stage.app_hosts:
        stage.set_clock(host, 0)


@fault("a deploy", "operator")
async def deploy(stage, random, seconds):
    service = random.choice(SERVICES)
    await stage.operate(service, "topology", "declare")
    for host in stage.hosts_of(service):
        await stage.stop([role.process for role in stage.roles if role.host is host])


@fault("a migration", "operator")
async def migrate(stage, random, seconds):
    """As of a release that changes functions: all of them and the triggers are made anew."""
    directory = stage.desk.directory / "migrations"
    shutil.copytree(PIPELINE.migrations, directory, dirs_exist_ok=True)
    (directory / f"9{len([*directory.iterdir()]):03}_functions.sql").write_text("-- Functions.\n")
    await stage.operate(random.choice(SERVICES), "migrate", CHAOS_MIGRATIONS=str(directory))


async def replay_doomed(stage, service):
    await stage.operate(service, "dlq", "replay", "--error", UNTIL_REPLAYED, "--yes", "--no-wait")


@fault("a replay", "operator")
async def replay(stage, random, seconds):
    await asyncio.gather(*(replay_doomed(stage, service) for service in SERVICES))


@fault("a rename", "operator")
async def rename(stage, random, seconds):
    service, new = random.choice(SERVICES), f"copier-{random.getrandbits(32):x}"
    with stage.not_restarting(roles := stage.roles_of(service, "copier")):
        await stage.operate(service, "consumers", "rename", stage.copiers[service], new, "--yes")
        stage.copiers[service] = new
        await stage.stop([role.process for role in roles])


@fault("an erasure", "operator")
async def erase(stage, random, seconds):
    service, person = random.choice(SERVICES), random.choice(PEOPLE)
    await stage.operate(service, "events", "erase", "--where", f"person={person}", "--yes")
    stage.erasures.append((service, person, time.monotonic()))
