"""The demo's processes on its throwaway servers: starts them, watches them and measures them."""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from fanline.embedded.ports import free_ports
from fanline.embedded.processes import is_alive, with_descendants
from fanline.errors import FanlineError
from fanline.processes.children import Child, peak_memory
from fanline.processes.environment import as_environment
from fanline.producers.app import app
from fanline.producers.demo.board import Board
from fanline.settings import Settings

# The default six retries, in a twentieth of the time.
RETRY_DELAYS = ("50ms", "100ms", "200ms", "400ms", "800ms", "1600ms")
STALL_SECONDS = 90
"""Longer than a handler may take."""
_TITLES = {"postgres": "PostgreSQL", "rabbitmq": "RabbitMQ", "redis": "Redis"}


class Processes:
    def __init__(self, settings: Settings, directory: Path, pids: dict[str, Any]) -> None:
        """`pids` are those of the servers."""
        ours = {"app": ("fanline.producers.demo.faulty_app",), "retry_delays": RETRY_DELAYS}
        self.settings, self.directory = settings.model_copy(update=ours), directory
        self.port = free_ports(1)[0]
        self.children: list[Child] = []
        self._environment = dict(os.environ) | as_environment(self.settings)
        self._servers = {_TITLES[name]: psutil.Process(pid) for name, pid in pids.items()}

    def start(self, *, webhooks_at: str) -> None:
        self._environment["FANLINE_PUSH_ALLOW_HOSTS"] = webhooks_at
        workers = (f"consume {name}" for name in app.consumers)
        for command in (f"serve --port {self.port}", "relay", *workers, "dlq archive"):
            self.children.append(self._start(*command.split()))

    async def run(self, *arguments: str) -> None:
        child = self._start(*arguments)
        try:
            if await child.wait(STALL_SECONDS) != 0:
                raise FanlineError(f"The demo's `fanline {child.name}` failed: {child.last_words}")
        finally:
            child.kill()

    async def watch(self, board: Board) -> None:
        """Raises if the demo cannot come to its end."""
        for title, server in self._servers.items():
            if not is_alive(server):
                raise FanlineError(f"The demo's {title} has died. Check the free memory and disk.")
        for child in self.children:
            if not child.running:
                raise FanlineError(
                    f"The demo's `fanline {child.name}` {child.ending}. Its last line: "
                    f"{child.last_words or 'none'}"
                )
        if time.monotonic() - board.moved_at > STALL_SECONDS:
            logs = "".join(f"\n{child.name}: {child.last_words}" for child in self.children)
            raise FanlineError(
                f"The demo got no further for {STALL_SECONDS} s, at {board.under_way}. The last "
                f"line of each process:{logs}"
            )

    def cpu_seconds(self) -> dict[str, float]:
        """What each process has used so far, a server's helpers included."""
        spent = {child.name: _cpu_seconds(child.pid) for child in self.children}
        spent["demo"] = time.process_time()
        for title, server in self._servers.items():
            spent[title] = sum(_cpu_seconds(each.pid) for each in with_descendants([server]))
        return spent

    def usage(self, before: dict[str, float], after: dict[str, float]) -> list[dict[str, Any]]:
        """CPU between two readings, and the peak memory of the whole run, but for a server."""
        peaks = {child.name: peak_memory(child.pid) for child in self.children}
        peaks["demo"] = peak_memory(os.getpid())
        mb = {name: round(peak / 1e6) or None for name, peak in peaks.items()}
        return [
            {"process": name, "cpu_seconds": round(after[name] - cpu, 1), "peak_mb": mb.get(name)}
            for name, cpu in before.items()
        ]

    def _start(self, *arguments: str) -> Child:
        log = self.directory / f"{'-'.join(arguments[:2])}.log"
        return Child(
            *arguments, environment=self._environment, directory=self.directory, log_file=log
        ).start()


def _cpu_seconds(pid: int) -> float:
    with suppress(psutil.Error):
        times = psutil.Process(pid).cpu_times()
        return times.user + times.system + times.children_user + times.children_system
    return 0
