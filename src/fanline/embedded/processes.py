"""Starting processes that outlive us, finding them again, and ending them."""

import os
import resource
import signal
import subprocess
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

Command = Sequence[str | Path]
_OPEN_FILES = 65_536
# The shell exits at once, so the server is nobody's child and leaves no zombie with us.
_DETACH = 'ulimit -Sn "$1"; shift; "$@" >&2 & echo $!'


def spawn(
    command: Command, environment: Mapping[str, str], directory: Path, log: Path
) -> psutil.Process | None:
    """Starts `command` in a session of its own. None means that it has already exited."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    open_files = _OPEN_FILES if most == resource.RLIM_INFINITY else min(most, _OPEN_FILES)
    with log.open("ab") as output:
        shell = subprocess.run(
            ["/bin/sh", "-c", _DETACH, "sh", str(open_files), *command],
            env=environment,
            cwd=directory,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=output,
            start_new_session=True,
            umask=0o077,
        )
    try:
        return psutil.Process(int(shell.stdout))
    except (psutil.NoSuchProcess, ValueError):
        return None


def find(program: str, tag: str) -> dict[psutil.Process, str]:
    """The processes of `program` that carry `tag`, each with its command line.

    Unlike a pid file, this cannot go stale or point at a stranger who was given the pid since.
    """
    found = {}
    for pid in psutil.pids():
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            if process.name() == program and os.geteuid() in (0, process.uids().real):
                command_line = " ".join(process.cmdline())
                if tag in command_line:
                    found[process] = command_line
    return found


def with_descendants(processes: Iterable[psutil.Process]) -> set[psutil.Process]:
    family = set(processes)
    for process in tuple(family):
        with suppress(psutil.NoSuchProcess):
            family.update(process.children(recursive=True))
    return family


def is_alive(process: psutil.Process) -> bool:
    try:
        # A killed process is a zombie while its last threads still hold its ports.
        return process.is_running() and (
            process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        )
    except psutil.NoSuchProcess:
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
