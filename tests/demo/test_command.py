import asyncio
import io
import os
import signal
import socket
import tempfile
from pathlib import Path

import psutil
import pytest
from rich.console import Console

from fanline.embedded.processes import is_alive
from fanline.errors import FanlineError
from fanline.producers.demo import board as boards
from fanline.producers.demo import processes
from fanline.producers.demo.board import Board
from fanline.producers.demo.graph import power_law_pairs
from fanline.producers.demo.plan import Plan
from fanline.producers.demo.run import Demo
from fanline.settings import Settings
from tests.support.pipeline import Pipeline
from tests.support.waiting import eventually


@pytest.fixture
def user(tmp_path):
    """Has settings of their own, in the environment and in .env, for servers that never answer."""
    with (
        socket.create_server(("127.0.0.1", 0)) as theirs,
        tempfile.TemporaryDirectory() as scratch,
    ):
        Path(scratch).chmod(0o755)  # PostgreSQL does not run as root.
        at = f"127.0.0.1:{theirs.getsockname()[1]}"
        settings = Settings.model_construct(
            database_url=f"postgresql://{at}/x", amqp_url=f"amqp://{at}", redis_url=f"redis://{at}"
        )
        driver = Pipeline(settings, tmp_path)
        driver.extra_environment = {"TMPDIR": scratch, "PGOPTIONS": "-c no_such_setting=1"}
        driver.scratch = Path(scratch)
        (tmp_path / ".env").write_text("FANLINE_API_TOKEN=theirs\nFANLINE_PUSH_TIMEOUT=wrong\n")
        pairs = [*power_law_pairs(users=300), (5, 5)]
        (tmp_path / "graph.csv").write_text("".join(f"{a},{b}\n" for a, b in pairs))
        yield driver
        driver.close()
        theirs.setblocking(False)
        with pytest.raises(BlockingIOError):
            theirs.accept()
        assert list(driver.scratch.iterdir()) == []


@pytest.mark.slow
async def test_a_run_is_exact_and_leaves_the_users_servers_alone(user):
    result = await user.cli("demo", "--graph", "graph.csv", "--posts", 500, "--json")
    report = result.json
    assert report["ok"] and report["posts"] == 500 and report["pushes"] > 22
    assert report["follows"] == len(set(power_law_pairs(users=300)))
    assert (report["duplicates_skipped"], report["retries"]) == (12, 60)
    assert report["dead_letters_replayed"] == 5
    assert report["latency"]["posts"] == 50
    assert sum(bool(process["peak_mb"]) for process in report["processes"]) == 7
    assert "Replay: 5" in result.err and "\x1b" not in result.err


async def test_a_process_that_dies_ends_the_demo(pipeline, tmp_path):
    started = processes.Processes(pipeline.settings, tmp_path, {})
    board = Board(Console(file=io.StringIO()))
    board.show("Servers")
    demo = asyncio.create_task(Demo(Plan({1: [2], 2: []}, 10), started, board).run(None))
    await eventually(lambda: started.children or demo.done())
    next(child for child in started.children if child.name == "relay").kill()
    with pytest.raises(FanlineError, match="`fanline relay` was killed by signal 9"):
        await demo
    assert len(started.children) == 6 and not any(child.running for child in started.children)


async def test_ctrl_c_cleans_up(user):
    demo = user.start("demo", "--graph", "graph.csv")
    await demo.logged("Follows: ")
    children = psutil.Process(demo.pid).children()
    os.killpg(demo.pid, signal.SIGINT)
    assert await demo.exit_code() == 130
    assert "Traceback" not in demo.log
    assert not any(map(is_alive, children))


@pytest.mark.parametrize("content", [None, b"1 1\n", b"PK\x03\x04"])
async def test_a_bad_graph_fails_before_any_server_starts(user, content):
    if content:
        (user.directory / "bad").write_bytes(content)
    result = await user.cli("demo", "--graph", "bad", code=None)
    assert result.code in (1, 2)
    assert result.err.startswith("fanline: ") and result.err.count("\n") == 1


async def test_a_run_that_gets_no_further_is_given_up(tmp_path):
    board = Board(Console(file=io.StringIO()))
    board.show("Relay", 3, 10)
    idle = processes.Processes(Settings.model_construct(), tmp_path, {})
    await idle.watch(board)
    board.moved_at -= processes.STALL_SECONDS + 1
    with pytest.raises(FanlineError, match="no further for 90 s, at Relay 3/10"):
        await idle.watch(board)


@pytest.mark.parametrize("width", [80, 120])
def test_the_live_view_has_a_whole_line_for_each_stage(width):
    console = Console(file=io.StringIO(), width=width)
    board = Board(console)
    for stage in boards._STAGES:
        board.show(stage, 870_160, 870_161)
    console.print(board)
    lines = console.file.getvalue().splitlines()
    assert len(lines) == 16 and not any("…" in line for line in lines)
    assert "870,160/870,161 imported through COPY" in lines[2]
