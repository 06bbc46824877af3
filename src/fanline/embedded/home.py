"""A home: one directory with the three servers' ports, passwords, data and logs."""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import psutil
from filelock import FileLock
from platformdirs import user_data_path

from fanline.embedded.install import Report, quietly
from fanline.embedded.postgres import Postgres
from fanline.embedded.processes import wait_until
from fanline.embedded.rabbitmq import Epmd, NodePorts, RabbitNode
from fanline.embedded.redis import Redis
from fanline.embedded.server import Server
from fanline.embedded.state import State, Urls
from fanline.errors import FanlineError, UsageError

NAMES = ("postgres", "rabbitmq", "redis")
_REAP_SECONDS = 3
# Finds the servers of a home that has no state, because they go by their directories alone.
_NO_STATE = State(0, 0, 0, 0, 0, 0)
# `read` returns when the pipe closes, which the kernel sees to however its writer ends.
_AFTER_OUR_EXIT = 'read -r _; exec "$@"'
_DISCARD = "import sys, fanline.embedded as e; e.Embedded(sys.argv[1])._discard()"


@dataclass(frozen=True)
class ServerStatus:
    running: bool
    pid: int | None
    port: int | None
    """None until the home is first started."""
    data_dir: Path
    log: Path


class Embedded:
    def __init__(self, home: Path | str | None = None) -> None:
        try:
            self.home = Path(home or user_data_path("fanline")).expanduser().resolve()
        except RuntimeError as error:
            raise UsageError(f"Cannot find {home}: {error} Check FANLINE_HOME.") from error
        self._state_file = self.home / "servers.json"

    @classmethod
    @contextmanager
    def throwaway(cls, report: Report = quietly) -> Iterator[Self]:
        """Started servers in a temporary home, gone afterwards even if this process is killed."""
        embedded = cls(tempfile.mkdtemp(prefix="fanline-"))
        discard = [sys.executable, "-P", "-c", _DISCARD, str(embedded.home)]
        with subprocess.Popen(
            ["/bin/sh", "-c", _AFTER_OUR_EXIT, "sh", *discard],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        ) as undertaker:
            try:
                embedded.start(report=report)
                yield embedded
            finally:
                embedded._discard()
                undertaker.kill()

    @property
    def exists(self) -> bool:
        """Whether this home has ever been set up."""
        with self._explaining_os_errors():
            return self._state_file.exists()

    @property
    def urls(self) -> Urls:
        return self._state().urls

    @property
    def rabbitmq(self) -> RabbitNode:
        return self._rabbitmq(self._state())

    def start(self, *names: str, report: Report = quietly) -> None:
        """Brings up whichever of the servers is down, and returns when all of them answer."""
        names = _checked(names)
        with self._explaining_os_errors():
            self.home.mkdir(mode=0o700, parents=True, exist_ok=True)
            with FileLock(self.home / "servers.lock"):
                if not self.exists:
                    self._set_up()
            _in_parallel(lambda server: server.start(report), self._servers(names).values())

    def stop(self, *names: str, until_reaped: bool = False) -> None:
        """Returns when every process has exited.

        Some containers' init takes seconds to reap them; `until_reaped` waits a while for that.
        """
        ended = self._stop(_checked(names), abort=False)
        if until_reaped:
            wait_until(lambda: not any(process.is_running() for process in ended), _REAP_SECONDS)

    def kill(self, name: str) -> None:
        """Crashes a server with SIGKILL, and returns when it is gone."""
        with self._explaining_os_errors():
            self._servers(_checked([name]))[name].kill()

    def status(self) -> dict[str, ServerStatus]:
        statuses = {}
        for name, server in self._servers(NAMES).items():
            pid = server.pid
            statuses[name] = ServerStatus(
                pid is not None, pid, server.port or None, server.data_dir, server.log
            )
        return statuses

    def rabbitmqctl(self, *arguments: str) -> str:
        return self.rabbitmq.ctl(*arguments)

    def _set_up(self) -> None:
        for name, server in self._servers(NAMES).items():
            if server.data_dir.exists():
                raise FanlineError(
                    f"{self.home} holds data for {name}, but no {self._state_file.name} with its "
                    "password. Restore that file, or set FANLINE_HOME to a new directory."
                )
        self._stop(NAMES, abort=True)  # Servers outlive a home that was deleted under them.
        State.create(self._state_file)

    def _stop(self, names: Iterable[str], *, abort: bool) -> list[psutil.Process]:
        ended: list[psutil.Process] = []

        def stop(server: Server) -> None:
            ended.extend(server.all_processes())
            server.stop(abort=abort)
            if isinstance(server, RabbitNode):
                stop(server.epmd)

        with self._explaining_os_errors():
            _in_parallel(stop, self._servers(names, _NO_STATE).values())
        return ended

    def _discard(self) -> None:
        self._stop(NAMES, abort=True)
        shutil.rmtree(self.home, ignore_errors=True)

    def _state(self) -> State:
        if not self.exists:
            raise FanlineError(
                f"There are no embedded servers in {self.home} yet. Run `fanline embedded start`."
            )
        with self._explaining_os_errors():
            return State.read(self._state_file)

    def _servers(self, names: Iterable[str], state: State | None = None) -> dict[str, Server]:
        state = state or (self._state() if self.exists else _NO_STATE)
        servers = {
            "postgres": Postgres(
                self.home / "postgres", state.postgres_port, state.postgres_password
            ),
            "rabbitmq": self._rabbitmq(state),
            "redis": Redis(self.home / "redis", state.redis_port, state.redis_password),
        }
        return {name: servers[name] for name in names}

    def _rabbitmq(self, state: State) -> RabbitNode:
        return RabbitNode(
            self.home / "rabbitmq",
            ports=NodePorts(state.amqp_port, state.management_port, state.distribution_port),
            epmd=Epmd(self.home / "rabbitmq/epmd", state.epmd_port),
            password=state.rabbitmq_password,
            cookie=state.erlang_cookie,
        )

    @contextmanager
    def _explaining_os_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise FanlineError(
                f"Cannot use {self.home} for the embedded servers: {error}. Set FANLINE_HOME to "
                "a directory of your own, on a disk with room."
            ) from error


def _checked(names: Iterable[str]) -> tuple[str, ...]:
    for name in names:
        if name not in NAMES:
            raise UsageError(f"There is no server {name!r}. Choose from {', '.join(NAMES)}.")
    return tuple(names) or NAMES


def _in_parallel(action: Callable[[Server], None], servers: Iterable[Server]) -> None:
    """Lets every action finish, then raises the first failure."""
    with ThreadPoolExecutor(len(NAMES)) as threads:
        outcomes = [threads.submit(action, server) for server in servers]
    for outcome in outcomes:
        outcome.result()
