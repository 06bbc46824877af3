import socket
from urllib.parse import urlsplit

import pytest

from fanline.maintenance.doctor import examine
from fanline.maintenance.doctor.finding import supported
from fanline.maintenance.doctor.postgres import judge_settings
from fanline.maintenance.doctor.rabbitmq import has_cluster_faults
from fanline.maintenance.doctor.redis import judge_info
from tests.support import sandbox
from tests.support.waiting import eventually

APP = """
    from fanline import Consumer

    mail = Consumer("mail")

    @mail.external("order.paid")
    async def send(event): ...
"""


@pytest.fixture
async def declared(pipeline):
    pipeline.write_app(APP)
    pipeline.configure(retry_delays=("1s",))
    await pipeline.declare()
    return pipeline


async def found(pipeline, status):
    findings = [finding async for finding in examine(pipeline.settings)]
    return {each.check: each.detail for each in findings if each.status == status}


async def test_an_idle_installation_passes_and_running_processes_are_seen(declared):
    idle = (await declared.cli("doctor", "--json")).json
    warned = {each["check"] for each in idle if each["status"] != "ok"}
    assert warned - {"postgres.connections"} == {"relay", "workers.mail", "archiver"}

    declared.start("relay")
    declared.start("consume", "mail")

    async def all_seen():
        return {"relay", "workers.mail", "archiver"} <= (await found(declared, "ok")).keys()

    async with declared.channel() as channel:
        await (await channel.get_queue("posts.dlq")).consume(print)
        await eventually(all_seen)


async def test_it_goes_on_after_each_failure_and_shows_no_password(pipeline):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        nowhere = f"user:hunter2@127.0.0.1:{closed.getsockname()[1]}"
        pipeline.write_app("raise RuntimeError('broken')")
        pipeline.configure(
            database_url=f"postgresql://{nowhere}/db",
            amqp_url=f"amqp://{nowhere}",
            redis_url=f"redis://{nowhere}",
        )
        result = await pipeline.cli("doctor", code=1)
    failed = [line.split()[1] for line in result.out.splitlines() if line.startswith("failed ")]
    assert failed == ["app", "postgres", "rabbitmq", "redis"]
    assert "hunter2" not in result.out + result.err


async def test_without_servers_it_still_checks_the_app(pipeline):
    pipeline.write_app(APP)
    pipeline.configure(database_url="", amqp_url="", redis_url="")
    settings, app = (await pipeline.cli("doctor", "--json", code=1)).json
    assert "`fanline embedded start`" in settings["detail"]
    assert app == {"check": "app", "status": "ok", "detail": "mail"}


async def test_an_unfit_database(pipeline, servers):
    pipeline.write_app(APP)
    with sandbox.new_database(servers.urls, "template0 ENCODING 'SQL_ASCII' LOCALE 'C'") as url:
        pipeline.configure(database_url=url)
        name = urlsplit(url).path[1:]
        await pipeline.rows(f"ALTER DATABASE {name} SET synchronous_commit = off")
        await pipeline.rows(f"ALTER DATABASE {name} CONNECTION LIMIT 8")
        failed = await found(pipeline, "failed")
        assert failed.keys() == {"postgres.encoding", "postgres.durability", "schema"}
        assert "`fanline migrate`" in failed["schema"]
        assert "postgres.connections" in await found(pipeline, "warning")


async def test_a_missing_queue_and_no_redis_for_an_external_handler(declared):
    async with declared.channel() as channel:
        await channel.queue_delete("mail.vip")
    declared.configure(redis_url="none", management_url="")
    assert await found(declared, "failed") == {
        "topology": "The queue mail.vip is missing. Run `fanline topology declare`.",
        "redis": "External handlers need it: those of mail. Set FANLINE_REDIS_URL.",
    }
    assert "policies" in (await found(declared, "warning"))["topology"]


@pytest.mark.parametrize("right", ["read", "write"])
async def test_a_right_that_a_worker_needs_on_the_broker(declared, right):
    await declared.emit("order.paid", {})  # A worker without the right leaves a backlog.
    await declared.relay_once()
    user = urlsplit(declared.settings.amqp_url).username
    rights = dict.fromkeys(("configure", "read", "write"), ".*") | {right: "^posts"}
    async with declared.management() as api:
        (await api.put(f"/api/permissions/{declared.vhost}/{user}", json=rights)).raise_for_status()
    assert "rabbitmq.permissions" in await found(declared, "failed")


def test_which_versions_can_stall_a_clusters_retries():
    versions = ["3.13.7", "4.2.5", "4.2.7", "4.3.2", "4.3.3", "4.10.0"]
    assert list(filter(has_cluster_faults, versions)) == ["3.13.7", "4.2.5", "4.3.2"]


async def test_an_alarm_is_seen_with_and_without_the_api(declared, faults):
    async def alarm():
        return "memory" in (await found(declared, "failed")).get("rabbitmq.alarms", "")

    faults.rabbitmq.ctl("set_vm_memory_high_watermark", "0")
    try:
        await eventually(alarm)
        declared.configure(management_url="")
        assert await alarm()
    finally:
        faults.rabbitmq.ctl("set_vm_memory_high_watermark", "0.6")


@pytest.mark.parametrize(
    ("version", "oldest", "status"),
    [
        ("3.9.27", "3.13", "failed"),
        ("3.13.0", "3.13", "ok"),
        ("4.0.0", "3.13", "ok"),
        ("14.12 (Debian 14.12-1)", "15", "failed"),
        ("19beta1", "15", "ok"),
        ("6.2.14", "7", "failed"),
    ],
)
def test_versions_are_compared_as_numbers(version, oldest, status):
    assert supported("version", version, oldest).status == status


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"synchronous_commit": "local"}, set()),
        ({"fsync": "off"}, {("postgres.durability", "failed")}),
        ({"full_page_writes": "off"}, {("postgres.durability", "warning")}),
        ({"transaction_read_only": "on"}, {("postgres.writable", "failed")}),
    ],
)
def test_postgres_settings(change, expected):
    sound = dict.fromkeys(("fsync", "synchronous_commit", "full_page_writes"), "on")
    sound |= {"server_version": "15.0", "server_encoding": "UTF8", "transaction_read_only": "off"}
    findings = judge_settings(sound | change)
    assert {(each.check, each.status) for each in findings if each.status != "ok"} == expected


@pytest.mark.parametrize(
    ("policy", "limit", "used", "status"),
    [
        ("volatile-ttl", 100, 1, "warning"),
        ("volatile-ttl", 0, 1, "ok"),
        ("volatile-lru", 100, 99, "ok"),
        ("noeviction", 100, 1, "ok"),
        ("noeviction", 100, 95, "warning"),
    ],
)
def test_redis_eviction(policy, limit, used, status):
    info = {"maxmemory_policy": policy, "maxmemory": limit, "used_memory": used}
    _, eviction = judge_info({"redis_version": "7.0.0", **info})
    assert eviction.status == status
