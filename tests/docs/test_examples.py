"""Runs the manual's Python."""

import asyncio
import re
import runpy
import shlex
import subprocess
import sys
from functools import partial

import psycopg
import pytest

from fanline.testing import emitted, run_event
from tests.docs.manual import PAGES, page
from tests.support.waiting import eventually

TUTORIAL = page("docs/tutorial.md")
EXAMPLES = {
    f"{each.name}-{number}": source
    for each in PAGES
    if each is not TUTORIAL
    for number, source in enumerate(each.blocks("python"), 1)
}


def execute(name, directory):
    file = directory / "example.py"
    file.write_text(EXAMPLES[name])
    return runpy.run_path(str(file))


def slow_if_it_boots_servers(name):
    boots = "Embedded.throwaway" in EXAMPLES[name]
    return pytest.param(name, marks=[pytest.mark.compatibility] if boots else [])


@pytest.mark.parametrize("name", [slow_if_it_boots_servers(name) for name in EXAMPLES])
def test_an_example_runs(name, tmp_path):
    assert [key for key in execute(name, tmp_path) if not key.startswith("__")]


async def test_the_readmes_consumer_handles_an_event(pipeline, tmp_path):
    await pipeline.rows("CREATE TABLE invoices (order_id int)")
    pipeline.write_app(EXAMPLES["README.md-1"], "billing.py")
    await pipeline.declare()
    pipeline.start("consume", "billing")
    with psycopg.connect(pipeline.settings.database_url) as conn:
        execute("README.md-1", tmp_path)["pay"](conn, 7)
    await pipeline.relay_once()
    await pipeline.until("SELECT array_agg(order_id) FROM invoices", [7])


def test_the_moved_task_handles_what_its_caller_emits(database_settings, tmp_path, capsys):
    example = execute("docs/how-to/from-celery.md-1", tmp_path)
    with psycopg.connect(database_settings.database_url) as conn:
        example["pay"](conn, 7)
        [event] = emitted(conn)
    assert run_event(example["mail"], event.as_event()).outcome == "done"
    assert capsys.readouterr().out == "Sending the receipt for order 7\n"


async def test_the_tutorial_prints_what_it_shows(pipeline):
    for source in TUTORIAL.blocks("python"):
        (pipeline.directory / re.match(r"# (\S+)", source)[1]).write_text(source)
    pipeline.configure(app=(str(pipeline.directory / "billing.py"),))
    await pipeline.run("billing")

    async def type_in(command):
        program, *arguments = shlex.split(command)
        if program == "fanline":
            return (await pipeline.cli(*arguments, COLUMNS="200")).out
        return await asyncio.to_thread(
            subprocess.check_output,
            [sys.executable, *arguments],
            cwd=pipeline.directory,
            env=pipeline.environment,
            text=True,
        )

    async def prints(command, shown):
        pattern = ".*".join(re.escape(part.strip()) for part in shown.split("…"))
        printed = await type_in(command)
        return bool(re.fullmatch(pattern, printed.strip(), re.S)) or printed

    session = "".join(TUTORIAL.blocks("console"))
    for command, shown in re.findall(r"^\$ (.+)\n((?:[^$].*\n)*)", session, re.M):
        if shown:  # It only looks, so it can be repeated until the worker has caught up.
            await eventually(partial(prints, command, shown), True)
        else:
            await type_in(command)
    assert await pipeline.rows("SELECT state, attempts FROM fanline.dead_letters") == [
        ("replayed", 3)
    ]
