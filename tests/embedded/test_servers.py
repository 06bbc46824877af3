"""One home, at an awkward path, started by two commands at once in a hostile environment."""

import json
import os
import shlex
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import psutil
import psycopg
import pytest
import redis

from fanline.cli.commands import up
from fanline.embedded import Embedded
from fanline.embedded.processes import is_alive, wait_for_exit, wait_until, with_descendants
from fanline.errors import FanlineError
from fanline.settings import Settings

MEANT_FOR_OTHER_SERVERS = {
    "PGDATA": "/nonexistent",
    "PGUSER": "somebody",
    "PGSSLMODE": "require",
    "PGOPTIONS": "-c no_such_setting=1",
    "RABBITMQ_NODENAME": "other@localhost",
    "RABBITMQ_ERLANG_COOKIE": "other",
    "RABBITMQ_CONFIG_FILE": "/nonexistent",
    "ERL_FLAGS": "+no_such_flag",
}


def fanline(home, *arguments):
    return subprocess.run(
        [sys.executable, "-m", "fanline", "embedded", *arguments],
        env=os.environ | MEANT_FOR_OTHER_SERVERS | {"FANLINE_HOME": str(home)},
        capture_output=True,
        text=True,
        check=True,
    ).stdout


@pytest.fixture(scope="module")
def embedded(tmp_path_factory):
    private = tmp_path_factory.mktemp("private")
    private.chmod(0o700)
    embedded = Embedded(private / ("long-" * 30) / "Zoë's $home")
    try:
        with ThreadPoolExecutor() as threads:
            first, second = threads.map(fanline, [embedded.home] * 2, ["start"] * 2, ["--json"] * 2)
        assert json.loads(first) == json.loads(second)
        yield embedded
    finally:
        embedded.stop()


def sql(embedded, statement):
    with psycopg.connect(embedded.urls.database, autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description is not None else None


def redis_command(embedded, *words):
    with redis.Redis.from_url(embedded.urls.redis, decode_responses=True) as client:
        return client.execute_command(*words)


def manage(embedded, method, path):
    return httpx.request(method, f"{embedded.urls.management}/api/{path}", trust_env=False)


def processes_of(embedded):
    pids = [server.pid for server in embedded.status().values()] + [embedded.rabbitmq.epmd.pid]
    return with_descendants(psutil.Process(pid) for pid in pids if pid)


def test_postgres_is_durable_and_its_role_is_a_superuser(embedded, monkeypatch):
    monkeypatch.setenv("PGSSLMODE", "require")
    expected = {
        "fsync": "on",
        "synchronous_commit": "on",
        "server_encoding": "UTF8",
        "is_superuser": "on",
        "max_connections": "200",
        "jit": "off",
    }
    assert {name: sql(embedded, f"SHOW {name}")[0][0] for name in expected} == expected
    assert sql(embedded, "SELECT current_database(), lower('É')") == [("fanline", "é")]


def test_redis_is_bounded_and_keeps_a_journal(embedded):
    expected = {"maxmemory": str(256 * 2**20), "maxmemory-policy": "volatile-lru"}
    expected |= {"appendonly": "yes", "appendfsync": "everysec"}
    with redis.Redis.from_url(embedded.urls.redis, decode_responses=True) as client:
        assert client.config_get(*expected) == expected


def test_nobody_gets_in_without_the_password(embedded):
    with pytest.raises(psycopg.OperationalError, match="password authentication failed"):
        psycopg.connect(embedded.urls.database, password="wrong")
    with pytest.raises(redis.AuthenticationError):
        redis.Redis.from_url(f"redis://127.0.0.1:{embedded.status()['redis'].port}").ping()
    assert [user["name"] for user in manage(embedded, "GET", "users").json()] == ["fanline"]


def test_servers_listen_on_loopback_only_and_are_detached(embedded):
    addresses = set()
    for server in (embedded.rabbitmq, embedded.rabbitmq.epmd, *embedded.status().values()):
        assert os.getsid(server.pid) != os.getsid(0)
        assert psutil.Process(server.pid) not in psutil.Process().children(recursive=True)
    ports = {
        port
        for name, port in json.loads((embedded.home / "servers.json").read_text()).items()
        if name.endswith("_port")
    }
    pids = {process.pid for process in processes_of(embedded)}
    for one in psutil.net_connections():
        if one.status == psutil.CONN_LISTEN and (one.pid in pids or one.laddr.port in ports):
            addresses.add(one.laddr)
    assert {address.port for address in addresses} == ports
    assert {address.ip for address in addresses} <= {"127.0.0.1", "::1"}


def test_passwords_are_in_no_command_line_or_log_and_the_home_is_private(embedded):
    urls = embedded.urls
    visible = " ".join(" ".join(process.cmdline()) for process in processes_of(embedded))
    visible += "".join(server.log.read_text() for server in embedded.status().values())
    for url in (urls.database, urls.amqp, urls.redis):
        assert urlsplit(url).password not in visible + repr(urls)
    for path in (embedded.home, embedded.home / "servers.json", embedded.home.parents[1]):
        assert path.stat().st_mode & 0o077 == 0
    for server in embedded.status().values():
        assert server.log.parent.stat().st_mode & 0o077 == 0


def test_env_and_status_describe_the_real_servers(embedded):
    variables = json.loads(fanline(embedded.home, "env", "--json"))
    assert variables == {
        "FANLINE_DATABASE_URL": embedded.urls.database,
        "FANLINE_AMQP_URL": embedded.urls.amqp,
        "FANLINE_REDIS_URL": embedded.urls.redis,
    }
    exports = [shlex.split(line) for line in fanline(embedded.home, "env").splitlines()]
    assert exports == [["export", f"{name}={url}"] for name, url in variables.items()]

    status = json.loads(fanline(embedded.home, "status", "--json"))
    programs = {name: psutil.Process(server["pid"]).name() for name, server in status.items()}
    assert programs == {"postgres": "postgres", "rabbitmq": "beam.smp", "redis": "redis-server"}
    for server in status.values():
        data_dir = Path(server["data_dir"])
        assert data_dir.is_relative_to(embedded.home)
        assert any(data_dir.iterdir())


def test_start_wakes_servers_that_run_but_do_not_serve(embedded):
    before = embedded.status()
    embedded.rabbitmqctl("stop_app")
    os.kill(before["redis"].pid, signal.SIGSTOP)
    embedded.start()
    assert embedded.status() == before
    assert manage(embedded, "GET", "overview").is_success


def test_start_recovers_from_a_crash_with_orphans_and_a_reused_pid(embedded):
    sql(embedded, "CREATE TABLE kept AS SELECT 7 AS number")
    redis_command(embedded, "SET", "kept", "7")
    manage(embedded, "PUT", "vhosts/kept").raise_for_status()
    before, urls = embedded.status(), embedded.urls

    postmaster = psutil.Process(before["postgres"].pid)
    orphan = next(one for one in postmaster.children() if "checkpointer" in one.cmdline()[0])
    orphan.suspend()  # As deaf to its parent's death as a backend in a long query.
    postmaster.kill()
    assert wait_for_exit({postmaster}, 10)
    embedded.kill("rabbitmq")
    embedded.kill("redis")
    assert [server.pid for server in embedded.status().values()] == [None] * 3

    owner = before["postgres"].data_dir.stat().st_uid
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, user=owner) as stranger:
        pid_file = before["postgres"].data_dir / "postmaster.pid"
        pid_file.write_text(pid_file.read_text().replace(str(postmaster.pid), str(stranger.pid), 1))
        embedded.start()
        assert stranger.poll() is None

    assert not is_alive(orphan)
    assert embedded.urls == urls
    assert sql(embedded, "SELECT number FROM kept") == [(7,)]
    assert redis_command(embedded, "GET", "kept") == "7"
    assert manage(embedded, "GET", "vhosts/kept").is_success


def test_a_taken_port_is_one_line_and_the_other_servers_stay(embedded):
    embedded.stop("redis")
    status = embedded.status()
    with socket.create_server(("127.0.0.1", status["redis"].port)):
        with pytest.raises(subprocess.CalledProcessError) as failed:
            fanline(embedded.home, "start")
        [line] = failed.value.stderr.splitlines()
        assert f"taken its port {status['redis'].port}" in line
        assert line.endswith(str(status["redis"].log))
        assert embedded.status() == status
    embedded.start()


def test_up_stops_only_the_servers_that_it_started(embedded, monkeypatch):
    def running():
        return {name for name, server in embedded.status().items() if server.running}

    for name in ("DATABASE", "AMQP", "REDIS", "MANAGEMENT"):
        monkeypatch.delenv(f"FANLINE_{name}_URL", raising=False)
    monkeypatch.setenv("FANLINE_HOME", str(embedded.home))
    embedded.stop("redis")
    with pytest.raises(FanlineError, match="any failure"), up.servers(Settings()) as got:
        assert got.redis_url == embedded.urls.redis
        assert running() == {"postgres", "rabbitmq", "redis"}
        raise FanlineError("any failure")
    assert running() == {"postgres", "rabbitmq"}
    embedded.start("redis")


def test_a_failed_boot_names_the_log_that_explains_it(embedded):
    embedded.stop("postgres")
    server = embedded.status()["postgres"]
    overrides = server.data_dir / "postgresql.auto.conf"
    overrides.write_text("max_connections = plenty\n")
    with pytest.raises(FanlineError, match="PostgreSQL exited while starting") as failed:
        embedded.start("postgres")
    assert str(server.log) in str(failed.value)
    assert "plenty" in server.log.read_text()
    overrides.write_text("")
    embedded.start("postgres")


def test_stop_leaves_no_process_and_does_not_wait_for_clients(embedded):
    with psycopg.connect(embedded.urls.database):
        everything = processes_of(embedded)
        assert {"epmd", "erl_child_setup"} <= {process.name() for process in everything}
        status = json.loads(fanline(embedded.home, "stop", "--json"))
    assert not any(map(is_alive, everything))
    assert [(one["running"], one["pid"]) for one in status.values()] == [(False, None)] * 3
    assert "database system is shut down" in Path(status["postgres"]["log"]).read_text()[-200:]


def test_a_throwaway_home_goes_even_if_its_process_is_killed():
    program = (
        "from fanline.embedded import Embedded\n"
        "class Quick(Embedded):\n"
        "    def start(self, report): super().start('postgres', 'redis')\n"
        "with Quick.throwaway() as servers:\n"
        "    print(servers.home, flush=True)\n"
        "    input()\n"
    )
    with subprocess.Popen(
        [sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as owner:
        home = Path(owner.stdout.readline().strip())
        everything = processes_of(Embedded(home))
        owner.kill()
    assert len(everything) > 4
    assert wait_until(lambda: not home.exists(), 30)
    assert not any(map(is_alive, everything))
