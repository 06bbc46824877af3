"""`fanline serve` as a process."""

import asyncio
import re
import socket
import subprocess
import sys

import httpx
import pytest

from fanline.errors import UsageError
from fanline.settings import Settings
from fanline.web.server import listen
from tests.support.waiting import eventually


async def serve(pipeline, **environment):
    server = pipeline.start("serve", "--port", "0", **environment)
    await server.logged("Serving")
    return server, re.search(r"http://127\.0\.0\.1:\d+", server.log)[0]


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "feeds.test"])
def test_any_address_but_loopback_needs_both_tokens(host, monkeypatch):
    monkeypatch.delattr(socket, "getaddrinfo")  # So that even a broken check binds nothing.
    for given, missing in (
        ({}, "FANLINE_API_TOKEN and FANLINE_ADMIN_TOKEN"),
        ({"api_token": "a"}, "FANLINE_ADMIN_TOKEN"),
        ({"admin_token": "b"}, "FANLINE_API_TOKEN"),
    ):
        with pytest.raises(UsageError, match=f"Set {missing},"):
            listen(Settings.model_construct(**given), host, 0)


async def test_a_taken_port_is_one_line(pipeline):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = await pipeline.cli("serve", "--port", port, code=1)
    [line] = result.err.splitlines()
    assert f"Port {port} on 127.0.0.1 is taken" in line


async def test_a_post_travels_to_its_timelines_and_a_racing_delete_leaves_none(pipeline, feeds):
    await feeds.configure(chunk_followers=100)
    await feeds.audience(0, range(1, 1001))
    pipeline.configure(app=("timeline", "analytics"))
    await pipeline.run("timeline", "analytics")
    server, url = await serve(pipeline)
    entries = "SELECT count(*) FROM fanline.timeline_entries"

    async with httpx.AsyncClient(base_url=url, trust_env=False, timeout=60) as api:
        await api.post("/posts", json={"author_id": 0, "body": "kept"})
        await pipeline.until(entries, 1001)

        # An uncommitted entry of the next post stops its fan-out midway.
        async with feeds.db.transaction(force_rollback=True):
            await feeds.rows("INSERT INTO fanline.timeline_entries VALUES (550, 2)")
            await api.post("/posts", json={"author_id": 0, "body": "deleted"})
            await feeds.until_another_waits()
            assert await pipeline.value(entries) == 1001 + 501
            await api.delete("/posts/2")
            page = (await api.get("/users/1/timeline")).json()
            assert [post["body"] for post in page["posts"]] == ["kept"]

        async def counts():
            author = (await api.get("/analytics/authors/0")).json()
            return author["posts"], author["deletes"], author["follows_gained"]

        await eventually(counts, (2, 1, 1000))
    unhandled = """
        SELECT count(*) FROM (
            SELECT event_id FROM fanline.outbox UNION SELECT event_id FROM fanline.event_log
            EXCEPT SELECT event_id FROM fanline.inbox WHERE consumer = 'timeline') events"""
    await pipeline.until(unhandled, 0)
    assert await pipeline.value(entries) == 1001
    assert await pipeline.depth("posts.dlq") == 0
    assert await server.terminate() == 0


@pytest.mark.slow
async def test_generated_requests_find_no_fault(pipeline):
    """No worker runs, so nothing is ever sent to a device that gets registered."""
    server, url = await serve(pipeline, FANLINE_API_TOKEN="sesame")
    command = [
        *(sys.executable, "-c", "from schemathesis.cli import schemathesis; schemathesis()"),
        *("run", f"{url}/openapi.json", "--header", "Authorization: Bearer sesame"),
        *("--exclude-tag", "Admin"),
        *("--seed", "1", "--max-examples", "20", "--generation-database", "none"),
        *("--phases", "examples,coverage,fuzzing", "--checks", "all", "--no-color"),
        # A schema cannot say that nobody follows themselves, or that an id is not taken.
        *("--exclude-checks", "positive_data_acceptance"),
    ]
    finished = await asyncio.to_thread(
        subprocess.run, command, cwd=pipeline.directory, capture_output=True, text=True, timeout=220
    )
    assert finished.returncode == 0, finished.stdout[-8000:] + finished.stderr[-2000:]
    assert "Traceback" not in server.log
