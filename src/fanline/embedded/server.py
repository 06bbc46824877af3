"""The life of one server: every kind is started, found, stopped and killed in the same way."""

import hashlib
import os
import signal
import socket
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

from fanline.embedded.install import Report, install, locked, quietly
from fanline.embedded.ports import LOOPBACK, is_free
from fanline.embedded.processes import is_alive, send, wait_for_exit, wait_until, with_descendants
from fanline.errors import FanlineError

Command = Sequence[str | Path]

BOOT_SECONDS = 180
STOP_SECONDS = 60
_KILL_SECONDS = 20
_PORT_RELEASE_SECONDS = 2
_MAX_LOG_BYTES = 16 * 2**20
# The shell exits at once, so the server is nobody's child and leaves no zombie with us.
_DETACH = 'ulimit -Sn 65536 2>/dev/null || ulimit -Sn "$(ulimit -Hn)"; "$@" >&2 & echo $!'


class Server(ABC):
    title: str
    program: str
    """The name that its processes have in `ps`."""
    helpers: tuple[str, ...] = ()
    """How the command lines of the processes that it forks begin."""
    package: str
    specs: Sequence[str]
    """What to install from conda-forge. Set it on an instance to run another version."""
    stop_signal = signal.SIGTERM
    abort_signal = signal.SIGKILL

    def __init__(self, directory: Path, port: int, password: str = "") -> None:
        self.directory = directory.resolve()
        self.data_dir = self.directory / "data"
        self.log = self.directory / "server.log"
        self.port, self.ports = port, [port]
        self.password = password
        # It stands in the command line of the server's processes, and tells them from others.
        # Unlike a pid file, it cannot go stale or point at a stranger who was given the pid since.
        self.tag = "fanline-" + hashlib.sha256(os.fsencode(self.directory)).hexdigest()[:16]

    @abstractmethod
    def prepare(self) -> Command:
        """Writes what the server needs, and returns the command that runs it in the foreground."""

    @abstractmethod
    def answers(self) -> bool:
        """Whether a client would be served now."""

    def install(self, report: Report = quietly) -> Path:
        return install(self.package, list(self.specs), report)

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
        return main.pid if (main := self._main_process()) else None

    def start(self, report: Report = quietly) -> None:
        """Returns once the server answers, whatever state it was in."""
        self.install(report)
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        with locked(self.directory / "lock"):
            if main := self._main_process():
                if self.answers():
                    return
                # It may be booting, paused, or on its way out.
                report(f"Waiting for {self.title}, which runs as pid {main.pid}")
                self.resume()
                if self._comes_up(main):
                    return
            self.kill()  # A crash may have left orphans.
            self._boot(report)

    def stop(self, *, abort: bool = False) -> set[psutil.Process]:
        """Shuts down in good order, or with `abort` at once. Returns the processes that ended."""
        if not self.directory.exists():
            return self._shut_down(self.abort_signal)  # There are no files left to save.
        with locked(self.directory / "lock"):
            return self._shut_down(self.abort_signal if abort else self.stop_signal)

    def kill(self) -> None:
        """A crash: SIGKILL to every process of the server, and to any that is forked meanwhile."""
        while family := with_descendants(self._tagged()):
            send(signal.SIGKILL, family)
            if not wait_for_exit(family, _KILL_SECONDS):
                raise self.failure("still runs after SIGKILL, which points to a stuck disk")

    def resume(self) -> None:
        """Undoes whatever keeps a running server from serving."""
        send(signal.SIGCONT, with_descendants(self._tagged()))

    def run(self, step: str, command: Command, stdin: str = "") -> bytes:
        """Runs a program to its end and returns its output. Its errors go to the log."""
        with self.log.open("ab") as log:
            finished = subprocess.run(
                command,
                input=stdin.encode(),
                env=self.environment,
                cwd=self.directory,
                stdout=subprocess.PIPE,
                stderr=log,
                start_new_session=True,
                umask=0o077,
            )
        if finished.returncode:
            raise self.failure(f"could not {step}")
        return finished.stdout

    def reply_to(self, request: bytes) -> bytes:
        """The first bytes that its port answers, if any."""
        with suppress(OSError), socket.create_connection((LOOPBACK, self.port), 2) as connection:
            connection.sendall(request)
            return connection.recv(4096)
        return b""

    def failure(self, what: str) -> FanlineError:
        return FanlineError(f"The embedded {self.title} {what.rstrip('.')}. Its log is {self.log}")

    def _boot(self, report: Report) -> None:
        for port in self.ports:
            if not wait_until(partial(is_free, port), _PORT_RELEASE_SECONDS):
                raise self.failure(
                    f"cannot start: another program has taken its port {port}. Stop that "
                    "program, and start again"
                )
        report(f"Starting {self.title} on port {self.port}")
        if self.log.exists() and self.log.stat().st_size > _MAX_LOG_BYTES:
            self.log.replace(self.log.with_suffix(".log.1"))
        pid = self.run("start", ["/bin/sh", "-c", _DETACH, "sh", *self.prepare()])
        with suppress(psutil.NoSuchProcess):
            if self._comes_up(psutil.Process(int(pid))):
                return
        self.kill()
        raise self.failure("exited while starting")

    def _comes_up(self, main: psutil.Process) -> bool:
        if not wait_until(lambda: not is_alive(main) or self.answers(), BOOT_SECONDS):
            raise self.failure(f"runs as pid {main.pid} but gave no answer in {BOOT_SECONDS} s")
        return is_alive(main)

    def _shut_down(self, number: signal.Signals) -> set[psutil.Process]:
        family = with_descendants(self._tagged())
        if main := self._main_process():
            send(number, [main])
            send(signal.SIGCONT, family)  # A paused server would never act on it.
            wait_for_exit({main}, STOP_SECONDS)
        self.kill()
        send(signal.SIGKILL, family)  # Children without the tag, which have lost their parent.
        wait_for_exit(family, _KILL_SECONDS)
        return family

    def _tagged(self) -> dict[psutil.Process, str]:
        """The processes of our user that carry the tag, each with its command line."""
        found = {}
        for pid in psutil.pids():
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                if process.name() == self.program and os.geteuid() in (0, process.uids().real):
                    found[process] = " ".join(process.cmdline())
        return {process: line for process, line in found.items() if self.tag in line}

    def _main_process(self) -> psutil.Process | None:
        # A helper looks like its parent just after the fork, but it is younger.
        found = [one for one, line in self._tagged().items() if not line.startswith(self.helpers)]
        return min(found, key=lambda one: (one.create_time(), one.pid), default=None)
