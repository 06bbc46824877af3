import os
import re
import signal
import socket
from urllib.parse import urlsplit

import httpx
import psutil
import pytest

from fanline.embedded import Embedded
from fanline.embedded.processes import is_alive
from fanline.errors import FanlineError
from fanline.processes import up
from fanline.processes.children import Child
from fanline.settings import Settings
from tests.support.waiting import eventually

NO_URLS = {f"FANLINE_{name}_URL": "" for name in ("DATABASE", "AMQP", "REDIS", "MANAGEMENT")}


def children_of(process):
    children = psutil.Process(process.pid).children()
    return {" ".join(child.cmdline()[4:]).partition(" --")[0]: child for child in children}


async def test_runs_everything_restarts_what_dies_and_stops_in_order(pipeline):
    await pipeline.rows("DROP SCHEMA fanline CASCADE")
    pipeline.configure(app=("timeline",))
    process = pipeline.start("up", "--port", "0")
    await process.logged("Servers    those of the URL settings")
    children = children_of(process)
    assert set(children) == {"serve", "relay", "scheduler", "dlq archive", "consume timeline"}
    password = urlsplit(pipeline.settings.database_url).password
    assert password not in str([child.cmdline() for child in children.values()]) + process.log

    children["relay"].kill()
    url = re.search(r"API +(\S+)", process.log)[1]
    async with httpx.AsyncClient(base_url=url, trust_env=False) as api:
        (await api.post("/posts", json={"author_id": 1, "body": "hello"})).raise_for_status()
    await pipeline.until("SELECT count(*) FROM fanline.timeline_entries", 1)
    assert "was killed by signal 9" in process.log

    children = children_of(process)
    os.killpg(process.pid, signal.SIGINT)  # As a terminal sends Ctrl-C.
    assert await process.exit_code() == 0
    assert not any(map(is_alive, children.values()))
    stopped = [re.search(r'"process": "(.+?)"', line)[1] for line in stop_lines(process.log)]
    assert len(stopped) == 6
    assert set(stopped[:2]) == {"serve", "scheduler"}
    assert stopped[2:4] == ["relay", "timeline"]


def stop_lines(log):
    return [line for line in log.splitlines() if '"Stopped"' in line]


async def test_children_end_when_their_parent_is_killed(pipeline):
    pipeline.configure(app=("analytics",))
    process = pipeline.start("autoscale")
    await process.logged("Consuming")
    [worker] = children_of(process).values()
    os.kill(process.pid, signal.SIGKILL)
    await eventually(lambda: not is_alive(worker))
    assert len(stop_lines(process.log)) == 1


async def test_a_setting_that_a_worker_refuses_is_one_line_and_no_restart(pipeline):
    pipeline.configure(app=("push",))
    result = await pipeline.cli("autoscale", code=2, FANLINE_PUSH_TIMEOUT="soon")
    [line] = [line for line in result.err.splitlines() if '"level": "info"' not in line]
    assert line.startswith("fanline: FANLINE_PUSH_TIMEOUT")


async def test_a_taken_port_is_one_line_before_any_server_starts(pipeline):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = await pipeline.cli("up", "--port", taken.getsockname()[1], code=1, **NO_URLS)
    assert "is taken" in result.err and result.err.count("\n") == 1
    assert not (pipeline.directory / "home").exists()


def test_stops_only_the_embedded_servers_that_it_started(throwaway_servers, monkeypatch):
    def running():
        return {name for name, server in throwaway_servers.status().items() if server.running}

    for name in NO_URLS:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("FANLINE_HOME", str(throwaway_servers.home))
    throwaway_servers.stop("redis")
    try:
        with pytest.raises(FanlineError, match="any failure"), up.servers(Settings(), print) as got:
            assert got.redis_url == Embedded(throwaway_servers.home).urls.redis
            assert running() == {"postgres", "rabbitmq", "redis"}
            raise FanlineError("any failure")
        assert running() == {"postgres", "rabbitmq"}
    finally:
        throwaway_servers.start()


async def test_a_child_can_be_measured_killed_and_started_again(pipeline, tmp_path):
    await pipeline.declare()
    child = Child("relay", environment=pipeline.environment, log_file=tmp_path / "log").start()
    try:
        await eventually(lambda: "Relaying" in child.last_words)
        first = child.pid
        child.kill()
        assert child.ending == "was killed by signal 9"
        assert 20e6 < child.peak_memory < 1e9
        assert child.start().pid != first
        await eventually(lambda: (tmp_path / "log").read_text().count("Relaying"), 2)
        assert await child.stop() == 0
    finally:
        child.kill()
