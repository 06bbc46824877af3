"""Keeps children running, and stops them in order."""

import asyncio
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

from fanline.errors import FanlineError
from fanline.logs import log
from fanline.processes.children import Child
from fanline.processes.environment import as_environment
from fanline.settings import Settings

FIRST_PAUSE = 0.5
LONGEST_PAUSE = 30.0
HEALTHY_AFTER = 10.0
# The order in which an event passes them, so that each can hand on what it has.
_STOP_ORDER = (("serve", "scheduler"), "relay", "consume", "dlq archive")


def next_pause(last_pause: float, lived: float) -> float:
    """The seconds until a restart. They double for as long as a child keeps dying young."""
    if lived >= HEALTHY_AFTER:
        return FIRST_PAUSE
    return min(max(2 * last_pause, FIRST_PAUSE), LONGEST_PAUSE)


@contextmanager
def _tolerating_a_failed_start() -> Iterator[None]:
    try:
        yield
    except FanlineError as error:  # Short of memory or pids, which may pass.
        log.error("A process did not start", error=str(error))


class Supervisor:
    def __init__(self, settings: Settings) -> None:
        self.children: dict[Child, float] = {}
        """Those that are meant to run, oldest first, each with its latest pause."""
        self._environment = dict(os.environ) | as_environment(settings)
        self._restart_at: dict[Child, float] = {}
        self._leaving: dict[Child, asyncio.Task[int | None]] = {}

    def named(self, start: str | tuple[str, ...]) -> list[Child]:
        return [child for child in self.children if child.name.startswith(start)]

    def workers(self, consumer: str) -> list[Child]:
        return [child for child in self.children if child.name == f"consume {consumer}"]

    def add(self, *arguments: str) -> None:
        self.children[Child(*arguments, environment=self._environment).start()] = 0

    def scale(self, consumer: str, count: int) -> None:
        """A surplus worker finishes what it has in hand, and nobody waits for that."""
        # One that is waiting for its restart goes first, and then the youngest.
        workers = sorted(self.workers(consumer), key=lambda each: not each.running)
        for _ in range(len(workers), count):
            with _tolerating_a_failed_start():
                self.add("consume", consumer)
        for worker in workers[count:]:
            self._dismiss(worker)

    def replace(self, children: list[Child]) -> None:
        """Starts each anew at once, while the old one finishes what it has in hand."""
        for child in children:
            self._dismiss(child)
            with _tolerating_a_failed_start():
                self.add(*child.name.split())

    def _dismiss(self, child: Child) -> None:
        del self.children[child]
        self._restart_at.pop(child, None)
        self._leaving = {each: stop for each, stop in self._leaving.items() if not stop.done()}
        self._leaving[child] = asyncio.create_task(child.stop())

    async def restart_ended(self) -> None:
        now = time.monotonic()
        for child in [child for child in self.children if not child.running]:
            if child not in self._restart_at:
                pause = next_pause(self.children[child], now - child.started_at)
                self.children[child], self._restart_at[child] = pause, now + pause
                ended = {"command": child.name, "pid": child.pid, "how": child.ending}
                log.warning("A process ended and will be restarted", **ended, in_seconds=pause)
            elif now >= self._restart_at[child]:
                del self._restart_at[child]
                with _tolerating_a_failed_start():
                    child.start()

    async def stop(self) -> None:
        try:
            for names in _STOP_ORDER:
                stops = [child.stop() for child in self.named(names)]
                await asyncio.gather(*stops, *self._leaving.values())
        finally:
            self.kill()

    def kill(self) -> None:
        for child in (*self.children, *self._leaving):
            child.kill()
