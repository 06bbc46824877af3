"""A test host, and the processes on it."""

import asyncio
import signal
import subprocess
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from fanline.embedded.processes import send, wait_for_exit, with_descendants
from fanline.processes.children import tie_to_parent
from tests.support.waiting import eventually

CLOCK_FILE = "clock"
"""The seconds by which a host is ahead."""


class Process:
    def __init__(self, host, name, command, environment):
        self.name, self.started_at = f"{host.name} {name}", time.monotonic()
        self._log = host.directory / f"{name}.log"
        with self._log.open("ab") as log:
            self._log_start = log.tell()
            self._child = subprocess.Popen(
                [*host.entrance, *command],
                env=environment,
                cwd=host.directory,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                preexec_fn=tie_to_parent(),
            )
        self.was_ended = False
        """By the run, and not by itself."""

    @property
    def running(self):
        return self._child.poll() is None

    @property
    def log(self):
        with self._log.open("rb") as log:
            log.seek(self._log_start)
            return log.read().decode(errors="replace")

    def kill(self):
        if self.running:
            self.was_ended = True
            send(signal.SIGSTOP, self._family())  # So that it forks no more.
            send(signal.SIGKILL, family := self._family())
            wait_for_exit(family, 20)
            self._child.wait()

    async def stop(self, grace=120):
        """Whether it ended in good order."""
        self.was_ended = True
        self._child.terminate()
        try:
            return await eventually(lambda: not self.running, timeout=grace)
        except AssertionError:
            self.kill()
            return False

    @contextmanager
    def frozen(self):
        send(signal.SIGSTOP, family := self._family())
        try:
            yield
        finally:
            send(signal.SIGCONT, family)

    def _family(self):
        with suppress(psutil.NoSuchProcess):
            if self.running:
                return with_descendants([psutil.Process(self._child.pid)])
        return set()


@dataclass(eq=False)
class Host:
    name: str
    directory: Path
    address: str
    """Where the others reach it."""
    own_address: str
    """Where its servers listen."""
    entrance: tuple[str, ...] = ()
    """What goes before a command that is to run on it."""
    processes: list[Process] = field(default_factory=list)

    def start(self, name, command, environment):
        self.processes.append(Process(self, name, command, environment))
        return self.processes[-1]

    async def run(self, command, environment, stdin="", *, check=True, seconds=120):
        """Returns a `CompletedProcess`, which has failed if it took too long."""
        command = [*self.entrance, *map(str, command)]
        options = {"env": environment, "cwd": self.directory, "capture_output": True, "text": True}
        try:
            done = await asyncio.to_thread(
                subprocess.run, command, input=stdin, timeout=seconds, **options
            )
        except subprocess.TimeoutExpired:
            done = subprocess.CompletedProcess(command, 1, "", f"It did not end in {seconds} s.")
        if check and done.returncode:
            raise RuntimeError(f"{' '.join(command)} failed: {done.stderr or done.stdout}")
        return done
