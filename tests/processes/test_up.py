"""tests/observability/test_end_to_end.py has the run of a whole `fanline up`."""

import os
import signal
import socket
import sys

import psutil

from fanline.embedded.processes import is_alive
from fanline.processes.children import Child, peak_memory
from fanline.processes.supervisor import Supervisor
from tests.support.waiting import eventually

NO_URLS = {f"FANLINE_{name}_URL": "" for name in ("DATABASE", "AMQP", "REDIS", "MANAGEMENT")}


async def test_children_end_when_their_parent_is_killed(pipeline):
    pipeline.configure(app=("analytics",))
    process = pipeline.start("autoscale")
    await process.logged("Consuming")
    [worker] = psutil.Process(process.pid).children()
    os.kill(process.pid, signal.SIGKILL)
    await eventually(lambda: not is_alive(worker))
    assert process.log.count('"Stopped"') == 1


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


async def test_a_damaged_home_does_not_matter_on_the_users_own_servers(pipeline):
    (home := pipeline.directory / "home").mkdir()
    (home / "servers.json").write_text("{")
    assert (await pipeline.cli("consumers", "list", "--json", FANLINE_MANAGEMENT_URL="")).json == []


async def test_a_worker_that_cannot_be_started_is_tried_again(pipeline, monkeypatch):
    supervisor = Supervisor(pipeline.settings)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "executable", "/missing")
        supervisor.scale("push", 1)
    assert supervisor.workers("push") == []
    supervisor.scale("push", 1)
    supervisor.kill()
    assert len(supervisor.workers("push")) == 1


async def test_it_does_not_say_that_it_is_up_before_it_is(pipeline):
    pipeline.configure(app=("analytics",))
    pipeline.shorten("fanline.processes.up._START_SECONDS", 0)
    up = pipeline.start("up", "--port", "0")
    await up.logged("Not every process is ready")
    assert await up.terminate() == 0
    assert "fanline is up" not in up.log


async def test_a_child_can_be_measured_killed_and_started_again(pipeline, tmp_path):
    await pipeline.declare()
    child = Child("relay", environment=pipeline.environment, log_file=tmp_path / "log").start()
    try:
        await eventually(lambda: "Relaying" in child.last_words)
        first, peak = child.pid, peak_memory(child.pid)
        child.kill()
        assert child.ending == "was killed by signal 9"
        assert 20e6 < peak < 1e9
        assert child.start().pid != first
        await eventually(lambda: (tmp_path / "log").read_text().count("Relaying"), 2)
        assert await child.stop() == 0
    finally:
        child.kill()
