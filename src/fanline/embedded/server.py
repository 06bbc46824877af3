"""The life of one server: every kind is started, found, stopped and killed in the same way."""

import hashlib
import os
import signal
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import ClassVar

import psutil
from filelock import FileLock

from fanline.embedded import processes
from fanline.embedded.install import Report, install, quietly
from fanline.embedded.ports import is_free
from fanline.embedded.processes import Command
from fanline.errors import FanlineError

BOOT_SECONDS = 180
STOP_SECONDS = 60
_KILL_SECONDS = 20
_PORT_RELEASE_SECONDS = 2
_MAX_LOG_BYTES = 16 * 2**20


class Server(ABC):
    title: ClassVar[str]
    program: ClassVar[str]
    """The name that its processes have in `ps`."""
    package: ClassVar[str]
    specs: Sequence[str]
    """What to install from conda-forge. Set it on an instance to run another version."""
    stop_signal: ClassVar[signal.Signals] = signal.SIGTERM
    abort_signal: ClassVar[signal.Signals] = signal.SIGKILL

    def __init__(self, directory: Path, port: int, *other_ports: int) -> None:
        self.directory = directory.resolve()
        self.data_dir = self.directory / "data"
        self.log = self.directory / "server.log"
        self.port = port
        self.ports = (port, *other_ports)
        # It stands in the command line of the server's processes, and tells them from others.
        self.tag = "fanline-" + hashlib.sha256(os.fsencode(self.directory)).hexdigest()[:16]

    @abstractmethod
    def prepare(self) -> Command:
        """Writes what the server needs, and returns the command that runs it in the foreground."""

    @abstractmethod
    def answers(self) -> bool:
        """Whether a client would be served now."""

    @property
    def prefix(self) -> Path:
        return self.install()

    @property
    def environment(self) -> dict[str, str]:
        """Built from nothing, so that settings meant for the user's own servers stay out."""
        return {
            "PATH": os.pathsep.join([str(self.prefix / "bin"), os.defpath]),
            "HOME": str(self.directory),
            "LANG": "C.UTF-8",
            "LC_COLLATE": "C",
            "TZ": "UTC",
        }

    @property
    def pid(self) -> int | None:
        main = self._main_process()
        return main.pid if main else None

    def all_processes(self) -> set[psutil.Process]:
        return processes.with_descendants(processes.find(self.program, self.tag))

    def install(self, report: Report = quietly) -> Path:
        return install(self.package, list(self.specs), report)

    def start(self, report: Report = quietly) -> None:
        """Returns once the server answers, whatever state it was in."""
        self.install(report)
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        with self._lock():
            if main := self._main_process():
                if self.answers():
                    return
                # It may be booting, paused, or on its way out.
                report(f"Waiting for {self.title}, which runs as pid {main.pid}")
                self.resume()
                if self._comes_up(main):
                    return
            self._kill_all(self.all_processes())
            self._require_free_ports()
            report(f"Starting {self.title} on port {self.port}")
            if self.log.exists() and self.log.stat().st_size > _MAX_LOG_BYTES:
                self.log.replace(self.log.with_suffix(".log.1"))
            command = self.prepare()
            main = processes.spawn(command, self.environment, self.directory, self.log)
            if not (main and self._comes_up(main)):
                self._kill_all(self.all_processes())
                raise self._failure("exited while starting")

    def stop(self, *, abort: bool = False) -> None:
        """Shuts down in good order, or with `abort` at once. No process is left either way."""
        if not self.directory.exists():
            self._shut_down(self.abort_signal)  # Its files are gone, so there is nothing to save.
            return
        with self._lock():
            self._shut_down(self.abort_signal if abort else self.stop_signal)

    def kill(self) -> None:
        """A crash: SIGKILL to every process of the server."""
        self._kill_all(self.all_processes())

    def resume(self) -> None:
        """Undoes whatever keeps a running server from serving."""
        processes.send(signal.SIGCONT, self.all_processes())

    def is_main(self, command_line: str) -> bool:
        """Tells the server itself from the helpers that it forks."""
        return True

    def run_step(self, step: str, command: Command, stdin: str = "") -> None:
        """Runs a set-up program to its end, with its output in the log."""
        with self.log.open("ab") as log:
            finished = subprocess.run(
                command,
                input=stdin.encode(),
                env=self.environment,
                cwd=self.directory,
                stdout=log,
                stderr=log,
            )
        if finished.returncode:
            raise self._failure(f"could not {step}")

    def _lock(self) -> FileLock:
        return FileLock(self.directory / "lock")

    def _main_process(self) -> psutil.Process | None:
        found = processes.find(self.program, self.tag)
        # A helper looks like its parent just after the fork, but it is younger.
        candidates = [process for process, line in found.items() if self.is_main(line)]
        return min(candidates, key=lambda one: (one.create_time(), one.pid), default=None)

    def _comes_up(self, main: psutil.Process) -> bool:
        if not processes.wait_until(
            lambda: not processes.is_alive(main) or self.answers(), BOOT_SECONDS
        ):
            raise self._failure(f"runs as pid {main.pid} but gave no answer in {BOOT_SECONDS} s")
        return processes.is_alive(main)

    def _require_free_ports(self) -> None:
        for port in self.ports:
            if not processes.wait_until(partial(is_free, port), _PORT_RELEASE_SECONDS):
                raise self._failure(
                    f"cannot start: another program has taken its port {port}. Stop that "
                    "program, and start again"
                )

    def _shut_down(self, number: signal.Signals) -> None:
        family = self.all_processes()
        if main := self._main_process():
            processes.send(number, [main])
            processes.send(signal.SIGCONT, family)  # A paused server would never act on it.
            processes.wait_for_exit({main}, STOP_SECONDS)
        self._kill_all(family | self.all_processes())

    def _kill_all(self, family: set[psutil.Process]) -> None:
        while family:
            processes.send(signal.SIGKILL, family)
            if not processes.wait_for_exit(family, _KILL_SECONDS):
                raise self._failure("still runs after SIGKILL, which points to a stuck disk")
            family = self.all_processes()  # Any that were forked meanwhile.

    def _failure(self, what: str) -> FanlineError:
        return FanlineError(f"The embedded {self.title} {what.rstrip('.')}. Its log is {self.log}")
