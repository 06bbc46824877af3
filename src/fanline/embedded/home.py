"""A home: one directory with the three servers' ports, passwords, data and logs."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import msgspec

from fanline.embedded.install import Report, locked, quietly
from fanline.embedded.ports import free_ports
from fanline.embedded.postgres import Postgres
from fanline.embedded.processes import wait_until
from fanline.embedded.rabbitmq import Epmd, NodePorts, RabbitNode
from fanline.embedded.redis import Redis
from fanline.embedded.server import Server
from fanline.embedded.state import State, Urls, new_secret, write_private
from fanline.errors import FanlineError, UsageError

_REAP_SECONDS = 3
# Servers are found by their directories alone, so stopping them needs no state.
_NO_STATE = State(0, 0, 0, 0, 0, 0, "", "", "", "")
# `read` returns when the pipe closes, which the kernel sees to however its writer ends.
_AFTER_OUR_EXIT = ("/bin/sh", "-c", 'read -r _; exec "$@" >/dev/null 2>&1', "sh")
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
        home = home or Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share", "fanline")
        try:
            self.home = Path(home).expanduser().resolve()
        except RuntimeError as error:
            raise UsageError(f"Cannot find {home}: {error} Check FANLINE_HOME.") from error
        self._state_file = self.home / "servers.json"

    @classmethod
    @contextmanager
    def throwaway(cls, report: Report = quietly) -> Iterator[Self]:
        """Started servers in a temporary home, gone afterwards even if this process is killed."""
        embedded = cls(tempfile.mkdtemp(prefix="fanline-"))
        discard = [*_AFTER_OUR_EXIT, sys.executable, "-P", "-c", _DISCARD, str(embedded.home)]
        with subprocess.Popen(discard, stdin=subprocess.PIPE, start_new_session=True) as watchdog:
            try:
                embedded.start(report=report)
                yield embedded
            finally:
                embedded._discard()
                watchdog.kill()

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

    def rabbitmqctl(self, *arguments: str) -> str:
        return self.rabbitmq.ctl(*arguments)

    def start(self, *names: str, report: Report = quietly) -> None:
        """Brings up whichever of the servers is down, and returns when all of them answer."""
        self._servers(_NO_STATE, names)  # A wrong name creates no home.
        with self._explaining_os_errors(), ThreadPoolExecutor() as threads:
            self.home.mkdir(mode=0o700, parents=True, exist_ok=True)
            with locked(self.home / "servers.lock"):
                if not self.exists:
                    self._set_up()
            servers = self._servers(self._state(), names).values()
            for started in [threads.submit(server.start, report) for server in servers]:
                started.result()

    def stop(self, *names: str, until_reaped: bool = False, abort: bool = False) -> None:
        """Returns when every process has exited.

        Some containers' init takes seconds to reap them; `until_reaped` waits a while for that.
        """
        servers = self._servers(_NO_STATE, names)
        with self._explaining_os_errors(), ThreadPoolExecutor() as threads:
            stops = [threads.submit(server.stop, abort=abort) for server in servers.values()]
            ended = [process for stop in stops for process in stop.result()]
            if "rabbitmq" in servers:
                ended += self._rabbitmq(_NO_STATE).epmd.stop(abort=abort)
        if until_reaped:
            wait_until(lambda: not any(process.is_running() for process in ended), _REAP_SECONDS)

    def kill(self, name: str) -> None:
        """Crashes a server with SIGKILL, and returns when it is gone."""
        self._servers(_NO_STATE, [name])[name].kill()

    def status(self) -> dict[str, ServerStatus]:
        servers = self._servers(self._state() if self.exists else _NO_STATE)
        return {
            name: ServerStatus(bool(pid := one.pid), pid, one.port or None, one.data_dir, one.log)
            for name, one in servers.items()
        }

    def _set_up(self) -> None:
        for name, server in self._servers(_NO_STATE).items():
            if server.data_dir.exists():
                raise FanlineError(
                    f"{self.home} holds data for {name}, but no {self._state_file.name} with its "
                    "password. Restore that file, or set FANLINE_HOME to a new directory."
                )
        self.stop(abort=True)  # Servers outlive a home that was deleted under them.
        values: list[Any] = [*free_ports(6), *(new_secret() for _ in range(4))]
        write_private(self._state_file, json.dumps(vars(State(*values)), indent=2) + "\n")

    def _discard(self) -> None:
        self.stop(abort=True)
        shutil.rmtree(self.home, ignore_errors=True)

    def _state(self) -> State:
        if not self.exists:
            raise FanlineError(
                f"There are no embedded servers in {self.home} yet. Run `fanline embedded start`."
            )
        try:
            with self._explaining_os_errors():
                return msgspec.json.decode(self._state_file.read_bytes(), type=State)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise FanlineError(
                f"{self._state_file} is damaged ({error}). Mend it, or set FANLINE_HOME to a new "
                "directory."
            ) from error

    def _servers(self, state: State, names: Iterable[str] = ()) -> dict[str, Server]:
        """Those that are named, or else all."""
        known = {
            "postgres": Postgres(
                self.home / "postgres", state.postgres_port, state.postgres_password
            ),
            "rabbitmq": self._rabbitmq(state),
            "redis": Redis(self.home / "redis", state.redis_port, state.redis_password),
        }
        if unknown := [name for name in names if name not in known]:
            raise UsageError(f"There is no server {unknown[0]!r}. Choose from {', '.join(known)}.")
        return {name: known[name] for name in names or known}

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
