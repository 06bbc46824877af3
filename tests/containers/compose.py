"""Brings docker-compose.yml up on podman, uses it as its manual says, and takes it down."""

import asyncio
import json
import shutil
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import httpx

from fanline.embedded.install import install
from fanline.errors import FanlineError
from tests.containers.podman import passes_health_check, podman
from tests.containers.stand_ins import PROJECT
from tests.support.waiting import eventually

PROCESSES = ["analytics", "archiver", "push", "relay", "scheduler", "serve", "timeline"]
_EVERYTHING = ["--scale=timeline=2", *PROCESSES, "prometheus"]  # Grafana has no stand-in.
_START_SECONDS = 400
_AUTHOR, _READER = 1, 2


def program():
    return install("docker-compose", ["docker-compose=5"], print) / "bin/docker-compose"


def copy_project(directory):
    """Gives the copy a .env, made by the command in .env.example. Returns what that holds."""
    for name in ("docker-compose.yml", ".env.example"):
        shutil.copy(PROJECT / name, directory)
    shutil.copytree(PROJECT / "deploy", directory / "deploy")
    lines = (directory / ".env.example").read_text().splitlines()
    (command,) = [line.removeprefix("#") for line in lines if line.endswith("> .env)")]
    subprocess.run(command, shell=True, cwd=directory, check=True)
    return dict(line.split("=") for line in (directory / ".env").read_text().splitlines())


class Stack:
    def __init__(self, directory):
        self.secrets = copy_project(directory)
        self._directory = directory
        self._compose = [program(), "--profile=monitoring", "--progress=quiet"]

    def run(self, *arguments):
        return subprocess.run(
            [*self._compose, *arguments], cwd=self._directory, check=True, stdout=subprocess.PIPE
        ).stdout.decode()

    def up(self, *arguments):
        wait = ["--no-build", "--wait", f"--wait-timeout={_START_SECONDS}"]
        deadline = time.monotonic() + _START_SECONDS
        with subprocess.Popen([*self._compose, "up", *wait, *arguments], cwd=self._directory) as up:
            while up.poll() is None and time.monotonic() < deadline:
                for container in podman("ps", "--quiet", "--filter=health=starting").split():
                    passes_health_check(container)
                with suppress(subprocess.TimeoutExpired):
                    up.wait(2)
            up.kill()
        if up.returncode:
            raise FanlineError(f"The services did not become healthy:\n{podman('ps', '--all')}")

    def containers(self, *services):
        return json.loads(podman("inspect", *self.run("ps", "--all", "-q", *services).split()))


def check():
    with tempfile.TemporaryDirectory() as directory:
        stack = Stack(Path(directory))
        try:
            asyncio.run(_use(stack))
        except Exception:
            print(stack.run("logs", "--tail=15"))
            raise
        finally:
            stack.run("down", "--volumes")
    assert not podman("ps", "--all", "--quiet")
    print("ok  it is down, with nothing left")


async def _use(stack):
    print("Starting the services")
    stack.up(*_EVERYTHING)
    print("ok  every health check passes")
    assert stack.run("exec", "-T", "relay", "id", "-u").strip() == "10001"
    print("ok  fanline does not run as root")

    token = {"Authorization": f"Bearer {stack.secrets['FANLINE_API_TOKEN']}"}
    with httpx.Client(base_url="http://127.0.0.1:8000", timeout=30, trust_env=False) as api:
        assert api.get(f"/users/{_READER}/timeline").status_code == 401
        api.headers.update(token)
        api.put(f"/users/{_READER}/following/{_AUTHOR}").raise_for_status()
        _post(api, "first")
        await _expect_posts(api, ["first"])
        print("ok  a post reaches a follower's timeline and the analytics")

        stack.run("stop", "timeline", "analytics")
        _post(api, "second")
        await eventually(lambda: _depth(stack, "timeline.worker"), 1)
        stack.run("stop", *PROCESSES)
        codes = {c["Name"]: c["State"]["ExitCode"] for c in stack.containers(*PROCESSES)}
        assert set(codes.values()) == {0}, codes
        print("ok  every process stops cleanly")

        stack.run("down")
        stack.up("serve")
        await eventually(lambda: _depth(stack, "timeline.worker"), 1)
        stack.up(*_EVERYTHING)
        await _expect_posts(api, ["second", "first"])
        print("ok  rows and queued events outlast their containers")

    await eventually(_scraped, sorted([*PROCESSES, "timeline"]), timeout=90)
    print("ok  Prometheus scrapes every process, both timeline workers included")


def _post(api, body):
    api.post("/posts", json={"author_id": _AUTHOR, "body": body}).raise_for_status()


async def _expect_posts(api, bodies):
    def read(path):
        return api.get(path).raise_for_status().json()["posts"]

    await eventually(lambda: [post["body"] for post in read(f"/users/{_READER}/timeline")], bodies)
    await eventually(lambda: read(f"/analytics/authors/{_AUTHOR}"), len(bodies))


def _scraped():
    reply = httpx.get("http://127.0.0.1:9090/api/v1/query?query=up==1", trust_env=False)
    return sorted(series["metric"]["service"] for series in reply.json()["data"]["result"])


def _depth(stack, queue):
    login = ("fanline", stack.secrets["RABBITMQ_PASSWORD"])
    url = f"http://127.0.0.1:15672/api/queues/%2F/{queue}"
    return httpx.get(url, auth=login, timeout=30, trust_env=False).json().get("messages")
