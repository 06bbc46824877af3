"""Signalling and waiting for processes that are not our children."""

import signal
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

import psutil


def with_descendants(processes: Iterable[psutil.Process]) -> set[psutil.Process]:
    family = set(processes)
    for process in tuple(family):
        with suppress(psutil.NoSuchProcess):
            family.update(process.children(recursive=True))
    return family


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        # A killed process is a zombie while its last threads still hold its ports.
        return process.is_running() and (
            process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        )
    return False


def send(number: signal.Signals, processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        # psutil compares start times first, so a pid that was reused gets no signal.
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def wait_until(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.05)
    return True


def wait_for_exit(processes: set[psutil.Process], seconds: float) -> bool:
    return wait_until(lambda: not any(map(is_alive, processes)), seconds)
