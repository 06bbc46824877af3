"""The demo's processes on its throwaway servers, and the watch that is kept on them."""

import asyncio
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import psutil

from fanline.app import BUILT_IN
from fanline.embedded import Embedded
from fanline.embedded.ports import free_ports
from fanline.embedded.processes import is_alive, with_descendants
from fanline.errors import FanlineError
from fanline.processes.children import Child, peak_memory
from fanline.processes.environment import as_environment, on_embedded
from fanline.producers.demo.board import Board
from fanline.settings import Settings

Servers = Mapping[str, psutil.Process]

# The default six retries, in a twentieth of the time.
RETRY_DELAYS = ("50ms", "100ms", "200ms", "400ms", "800ms", "1600ms")
STALL_SECONDS = 90
"""Longer than a handler may take."""
_USERS_SETTINGS = ("FANLINE_", "PG", "OTEL_", "DJANGO_")
_TITLES = {"postgres": "PostgreSQL", "rabbitmq": "RabbitMQ", "redis": "Redis"}


@dataclass(frozen=True)
class Usage:
    process: str
    cpu_seconds: float
    """During the timed posts."""
    peak_mb: int | None
    """Over the whole run. None for a server."""


def forget_users_settings() -> None:
    """libpq's too: PGHOSTADDR would outrank the host in the throwaway database's URL."""
    for name in list(os.environ):
        if name.upper().startswith(_USERS_SETTINGS):
            del os.environ[name]


class Rig:
    def __init__(self, servers: Embedded) -> None:
        # Built and not loaded, so that no .env is read. The children's directory has none.
        blank = Settings.model_construct(
            app=("fanline.producers.demo.faulty_app",), retry_delays=RETRY_DELAYS
        )
        self.settings = on_embedded(blank, servers)
        self.directory = servers.home / "demo"
        self.directory.mkdir()
        self.port = free_ports(1)[0]
        self.children: list[Child] = []
        self._environment = dict(os.environ) | as_environment(self.settings)
        self.servers = {
            _TITLES[name]: psutil.Process(server.pid) for name, server in servers.status().items()
        }

    def start(self, *, webhooks_at: str) -> None:
        self._environment["FANLINE_PUSH_ALLOW_HOSTS"] = webhooks_at
        self.children.append(self._start("serve", "--port", str(self.port)))
        self.children.append(self._start("relay"))
        for name in BUILT_IN:
            self.children.append(self._start("consume", name))
        self.children.append(self._start("dlq", "archive"))

    async def command(self, *arguments: str) -> None:
        child = self._start(*arguments)
        try:
            if await child.wait(STALL_SECONDS) != 0:
                raise FanlineError(f"The demo's `fanline {child.name}` failed: {child.last_words}")
        finally:
            child.kill()

    def kill(self) -> None:
        for child in self.children:
            child.kill()

    def cpu_seconds(self) -> dict[str, float]:
        """What each process has used so far, a server's helpers included."""
        spent = {child.name: _cpu_seconds(child.pid) for child in self.children}
        spent["demo"] = time.process_time()
        for title, server in self.servers.items():
            spent[title] = sum(_cpu_seconds(each.pid) for each in with_descendants([server]))
        return spent

    def usage(self, cpu_seconds: dict[str, float]) -> list[Usage]:
        peaks = {child.name: child.peak_memory for child in self.children}
        peaks["demo"] = peak_memory(os.getpid())
        return [
            Usage(name, round(seconds, 1), round(peaks.get(name, 0) / 1e6) or None)
            for name, seconds in cpu_seconds.items()
        ]

    def _start(self, *arguments: str) -> Child:
        log = self.directory / f"{'-'.join(arguments[:2])}.log"
        return Child(
            *arguments, environment=self._environment, directory=self.directory, log_file=log
        ).start()


async def watch(board: Board, children: Sequence[Child], servers: Servers) -> None:
    """Raises as soon as the demo cannot come to its end."""
    board.moved_at = time.monotonic()  # Installing the servers may have taken minutes.
    while True:
        require_running(children, servers)
        if time.monotonic() - board.moved_at > STALL_SECONDS:
            logs = "".join(f"\n{child.name}: {child.last_words}" for child in children)
            raise FanlineError(
                f"The demo got no further for {STALL_SECONDS} s, at {board.under_way}. The last "
                f"line of each process:{logs}"
            )
        await asyncio.sleep(0.5)


def require_running(children: Sequence[Child], servers: Servers) -> None:
    for title, server in servers.items():
        if not is_alive(server):
            raise FanlineError(f"The demo's {title} has died. Check the free memory and disk.")
    for child in children:
        if not child.running:
            raise FanlineError(
                f"The demo's `fanline {child.name}` {child.ending}. Its last line: "
                f"{child.last_words or 'none'}"
            )


def _cpu_seconds(pid: int) -> float:
    with suppress(psutil.Error):
        times = psutil.Process(pid).cpu_times()
        return times.user + times.system + times.children_user + times.children_system
    return 0
