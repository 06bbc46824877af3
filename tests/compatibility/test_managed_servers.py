"""Redis as a cluster and behind Sentinel, Valkey, a PostgreSQL standby, and a bounded queue."""

import subprocess
from contextlib import ExitStack, suppress
from urllib.parse import urlsplit

import psycopg
import pytest
import redis

from fanline.embedded.install import install
from fanline.embedded.ports import LOOPBACK, free_ports
from fanline.embedded.postgres import Postgres, identity_for
from fanline.embedded.redis import Redis
from fanline.postgres import database
from tests.promises.conftest import app, web  # noqa: F401
from tests.support.waiting import eventually

pytestmark = pytest.mark.compatibility

SOURCE = """
    @shop.external("order.paid")
    async def tell(event):
        note(event)
"""


@pytest.fixture
async def start_redis(tmp_path):
    """Starts a server with these lines of configuration, and returns its port and its process."""
    with ExitStack() as stack:

        async def start(*lines, program="redis-server", spec=Redis.specs[0]):
            port, bus = free_ports(2)
            (directory := tmp_path / str(port)).mkdir()
            lines = (f"bind {LOOPBACK}", f"port {port}", "logfile log", *lines)
            (directory / "conf").write_text("\n".join(lines).format(bus=bus))
            prefix = install(spec.partition("-")[0], [spec])
            process = subprocess.Popen([prefix / "bin" / program, "conf"], cwd=directory)
            stack.enter_context(process)
            stack.callback(process.kill)
            await eventually(lambda: ask(port, "PING"))
            return port, bus, process

        yield start


def ask(port, *command):
    with suppress(redis.RedisError), redis.Redis(LOOPBACK, port, retry=None) as client:
        return client.execute_command(*command)


async def handles_all(shop, count=100):
    await shop.until_done(ids := await shop.queue_up("order.paid", *range(count)))
    assert {shop.calls()[event_id] for event_id in ids} == {1}


async def works_on(shop, url):
    shop.pipeline.configure(redis_url=url)
    await shop.declare(SOURCE)
    await shop.pipeline.cli("doctor")
    worker = shop.work()
    await handles_all(shop)
    assert "Redis" not in worker.log
    return worker


async def test_a_redis_cluster(app, start_redis):  # noqa: F811
    nodes = [await start_redis("cluster-enabled yes", "cluster-port {bus}") for _ in range(2)]
    (one, _, _), (two, bus, _) = nodes
    ask(one, "CLUSTER", "ADDSLOTSRANGE", 0, 8191)
    ask(two, "CLUSTER", "ADDSLOTSRANGE", 8192, 16383)
    ask(one, "CLUSTER", "MEET", LOOPBACK, two, bus)
    for port in (one, two):
        await eventually(lambda port=port: "cluster_state:ok" in str(ask(port, "CLUSTER", "INFO")))
    await works_on(app, f"redis://{LOOPBACK}:{one}")
    await eventually(lambda: ask(one, "DBSIZE") + ask(two, "DBSIZE"), 100)
    await app.pipeline.cli("rewind", "shop", "--since", "1h", "--reprocess", "--yes", "--dry-run")


async def test_valkey(app, start_redis):  # noqa: F811
    port, _, _ = await start_redis(program="valkey-server", spec="valkey-server=9")
    await works_on(app, f"redis://{LOOPBACK}:{port}")
    await eventually(lambda: ask(port, "DBSIZE"), 100)


async def test_sentinel_through_a_failover(app, start_redis):  # noqa: F811
    first, _, primary = await start_redis("repl-diskless-sync-delay 0")
    second, _, _ = await start_redis(f"replicaof {LOOPBACK} {first}")
    await eventually(lambda: ask(second, "INFO")["master_link_status"], "up")
    watching = (f"monitor shop {LOOPBACK} {first} 1", "down-after-milliseconds shop 500")
    port, _, _ = await start_redis(*(f"sentinel {x}" for x in watching), program="redis-sentinel")
    [closed] = free_ports(1)
    worker = await works_on(app, f"redis+sentinel://{LOOPBACK}:{closed},{LOOPBACK}:{port}/shop/2")

    app.pipeline.configure(redis_url=f"redis://{LOOPBACK}:{second}")
    assert "gives no lease" in (await app.pipeline.cli("doctor", code=1)).out

    primary.kill()
    await handles_all(app)
    assert worker.running and "db2" in ask(second, "INFO")


async def test_a_standby_that_is_listed_first_is_passed_over(app, faults, tmp_path):  # noqa: F811
    url = urlsplit(app.pipeline.settings.database_url)
    standby = Postgres(tmp_path / "standby", free_ports(1)[0])
    standby.directory.mkdir()
    copy = [standby.prefix / "bin/pg_basebackup", "-R", "-N", "-c", "fast", "-D", standby.data_dir]
    standby.run("be copied", [*copy, "-d", url.geturl()])
    identity_for(standby.prefix / "bin/postgres", standby.directory).take_over(standby.data_dir)
    try:
        standby.start()
        login, _, primary = url.netloc.rpartition("@")
        both = url._replace(netloc=f"{login}@{LOOPBACK}:{standby.port},{primary}")
        app.pipeline.configure(database_url=both.geturl())
        await app.declare(SOURCE)
        await app.pipeline.cli("doctor")
        await app.pipeline.run("shop")
        for _ in range(2):
            await app.until_done(await app.pipeline.emit("order.paid", 1, 2))
            faults.stop("postgres")
            faults.start()
    finally:
        standby.stop(abort=True)


@pytest.mark.embedded
async def test_a_transaction_timeout_is_an_outage(database_settings):
    with pytest.raises(database.ServerAway) as away:
        async with database.connection(database_settings) as db:
            await db.execute("SET transaction_timeout = 10")
            await db.execute("SELECT pg_sleep(5)")
    assert isinstance(away.value.__cause__, psycopg.errors.TransactionTimeout)


async def test_a_length_limit_that_refuses_passes_and_loses_nothing(app):  # noqa: F811
    pipeline = app.pipeline
    async with pipeline.management() as api:
        limit = {"max-length": 20, "overflow": "reject-publish"}
        policy = {"pattern": "", "definition": limit, "apply-to": "queues"}
        (await api.put(f"/api/policies/{pipeline.vhost}/limit", json=policy)).raise_for_status()
    await app.declare(SOURCE)
    await pipeline.cli("doctor")
    ids = await pipeline.emit("order.paid", *range(500))
    await pipeline.run("shop")
    await app.until_done(ids)
    assert app.calls() == dict.fromkeys(ids, 1)
