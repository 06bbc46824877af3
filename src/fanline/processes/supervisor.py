"""Keeps children running, and stops them in order."""

import asyncio
import time
from dataclasses import dataclass

import structlog

from fanline.errors import FanlineError
from fanline.processes.children import GRACE_SECONDS, Child

log = structlog.get_logger()

FIRST_PAUSE = 0.5
LONGEST_PAUSE = 30.0
HEALTHY_AFTER = 10.0
_LOOK_SECONDS = 0.5


def next_pause(last_pause: float, lived: float) -> float:
    """The seconds until a restart. They double for as long as a child keeps dying young."""
    if lived >= HEALTHY_AFTER:
        return FIRST_PAUSE
    return min(max(2 * last_pause, FIRST_PAUSE), LONGEST_PAUSE)


@dataclass
class _Ward:
    stops_in_turn: int
    started_at: float
    pause: float = 0
    restart_at: float | None = None


class Supervisor:
    def __init__(self) -> None:
        self._wards: dict[Child, _Ward] = {}
        self._leaving: dict[Child, asyncio.Task[int | None]] = {}

    @property
    def children(self) -> list[Child]:
        """Those that are meant to run, oldest first."""
        return list(self._wards)

    def add(self, child: Child, *, stops_in_turn: int = 0) -> Child:
        """Starts it. At the end, a turn begins when all of the lower ones have exited."""
        self._wards[child.start()] = _Ward(stops_in_turn, time.monotonic())
        return child

    def remove(self, child: Child) -> None:
        """Lets it finish what it has in hand, and does not wait for that."""
        del self._wards[child]
        self._leaving[child] = asyncio.create_task(_stop(child))
        self._leaving[child].add_done_callback(lambda _: self._leaving.pop(child))

    async def run(self) -> None:
        """Restarts whatever ends, until it is cancelled."""
        while True:
            for child, ward in self._wards.items():
                if not child.running:
                    _revive(child, ward, time.monotonic())
            await asyncio.sleep(_LOOK_SECONDS)

    async def stop(self) -> None:
        try:
            for turn in sorted({ward.stops_in_turn for ward in self._wards.values()}):
                due = [child for child, ward in self._wards.items() if ward.stops_in_turn == turn]
                await asyncio.gather(*map(_stop, due), *self._leaving.values())
            await asyncio.gather(*self._leaving.values())
        finally:
            self.kill()

    def kill(self) -> None:
        for child in (*self._wards, *self._leaving):
            child.kill()


def _revive(child: Child, ward: _Ward, now: float) -> None:
    if ward.restart_at is None:
        ward.pause = next_pause(ward.pause, now - ward.started_at)
        ward.restart_at = now + ward.pause
        log.warning(
            "A process ended and will be restarted",
            command=child.name,
            pid=child.pid,
            how=child.ending,
            in_seconds=ward.pause,
        )
    elif now >= ward.restart_at:
        ward.started_at, ward.restart_at = now, None
        try:
            child.start()
        except FanlineError as error:  # Short of memory or pids, which may pass.
            log.error("A process did not start", error=str(error))


async def _stop(child: Child) -> int | None:
    began = time.monotonic()
    code = await child.stop()
    if time.monotonic() - began >= GRACE_SECONDS:
        log.warning("A process did not stop and was killed", command=child.name, pid=child.pid)
    return code
