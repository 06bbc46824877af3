"""One contender at one job: its processes, and what they and the servers use."""

import asyncio
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from benchmarks.compare.contender import Command, Contender, Job
from benchmarks.compare.measured import STOLEN
from benchmarks.compare.webhook import Webhook
from fanline.embedded import Embedded
from fanline.embedded.ports import free_ports
from fanline.postgres import database
from fanline.processes.children import peak_memory, tie_to_parent
from fanline.processes.environment import as_environment
from fanline.settings import Settings

ROOT = Path(__file__).parents[2]
SERVERS = {"postgres": "PostgreSQL", "rabbitmq": "RabbitMQ", "redis": "Redis"}
_PATIENCE_SECONDS = 30
_QUIET_SHARE, _QUIET_SECONDS = 0.2, 0.15
# Settings of the caller's must not change a contender, or point one at another host.
_SETTINGS = ("FANLINE_", "DBOS", "PGQUEUER_", "OTEL_")


class Disqualified(Exception):
    """A contender's result is wrong or never came, so it has no figure."""


@dataclass
class Run:
    contender: Contender
    job: Job
    servers: Embedded
    settings: Settings
    source: Settings
    """Where events are committed. It has a database of its own between services."""
    db: database.Connection
    webhook: Webhook
    port: int = field(default_factory=lambda: free_ports(1)[0])
    """Stands for `{port}` in a command."""
    processes: dict[str, subprocess.Popen[bytes]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.commands = self.contender.commands(self.job)
        self._logs = self.servers.home / "logs"
        self._logs.mkdir(exist_ok=True)

    async def start_relay(self) -> None:
        if self.commands.prepare:
            preparing = self.start("prepare", self.commands.prepare)
            await asyncio.to_thread(preparing.wait, _PATIENCE_SECONDS)
            if preparing.returncode:
                self._require_running()
            del self.processes["prepare"]
        if self.commands.relay:
            own = {"FANLINE_DATABASE_URL": self.source.database_url}
            self.start("relay", self.commands.relay, **own, **self.commands.at_source or {})
            if self.commands.at_source:
                self.start("second relay", self.commands.relay)

    def start_workers(self) -> None:
        for number, command in enumerate(self.commands.workers, 1):
            name = command[-1] if "consume" in command else "worker"
            self.start(f"{name} {number}" if name in self.processes else name, command)

    def start(self, name: str, command: Command, **own: str) -> subprocess.Popen[bytes]:
        environment = {k: v for k, v in os.environ.items() if not k.startswith(_SETTINGS)}
        environment |= as_environment(self.settings) | {
            "FANLINE_PUSH_ALLOW_HOSTS": self.webhook.address,
            "BENCH_JOB": self.job,
            "BENCH_WEBHOOK_URL": self.webhook.url,
            **self.commands.environment,
            **own,
        }
        with self._log_of(name).open("wb") as log:
            self.processes[name] = subprocess.Popen(
                [sys.executable, *(part.replace("{port}", str(self.port)) for part in command)],
                env=environment,
                cwd=ROOT,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                preexec_fn=tie_to_parent(),
            )
        return self.processes[name]

    def kill(self, *names: str) -> None:
        for name in names or list(self.processes):
            process = self.processes.pop(name)
            for member in reversed(_family(process.pid)):
                with suppress(psutil.Error):
                    member.send_signal(signal.SIGKILL)
            process.wait()

    async def wake_relay(self, db: database.Connection) -> None:
        """What a rival's writer sends after its commit. fanline's writers send nothing."""
        if self.commands.relay and self.contender.name != "fanline":
            await db.execute("NOTIFY fanline_outbox")

    async def set_wake_up(self, enabled: bool) -> None:
        """Switches the trigger by which a commit wakes fanline's relay."""
        async with database.connection(self.source) as db:
            verb = "ENABLE" if enabled else "DISABLE"
            await db.execute(f"ALTER TABLE fanline.outbox {verb} TRIGGER wakes")

    async def until_quiet(self) -> None:
        """Waits until every process has finished starting, which a first event does not show."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while time.monotonic() < deadline:
            family = [each for process in self.processes.values() for each in _family(process.pid)]
            before = _cpu_seconds(family)
            await asyncio.sleep(_QUIET_SECONDS)
            self._require_running()
            if _cpu_seconds(family) - before < _QUIET_SHARE * _QUIET_SECONDS:
                return
        raise Disqualified("its processes stay busy with nothing to do")

    async def value(self, query: str, *parameters: object) -> Any:
        cursor = await self.db.execute(query, parameters or None, prepare=False)
        [(value,)] = await cursor.fetchall()
        return value

    async def until(self, what: str, query: str, goal: int, every: float = 0.1) -> int:
        """Waits for a count to reach its goal, and returns the first that does."""
        count, changed = 0, time.monotonic()
        while (latest := int(await self.value(query) or 0)) < goal:
            self._require_running()
            if latest != count:
                count, changed = latest, time.monotonic()
            elif time.monotonic() - changed > _PATIENCE_SECONDS:
                raise Disqualified(f"{what} stand at {count:,} of {goal:,}")
            await asyncio.sleep(every)
        return latest

    async def require_none(self, wrong: str, query: str, *parameters: object) -> None:
        if count := await self.value(query, *parameters):
            raise Disqualified(f"{count:,} {wrong}")

    def cpu_seconds(self) -> Counter[str]:
        """So far, by process and by server, with all that each has started."""
        roots = {name: process.pid for name, process in self.processes.items()}
        roots |= {SERVERS[name]: server.pid for name, server in self.servers.status().items()}
        spent: Counter[str] = Counter()
        spent[STOLEN] += psutil.cpu_times().steal
        for name, pid in roots.items():
            spent[name] += family_cpu_seconds(pid)
        return spent

    def peak_megabytes(self) -> dict[str, float]:
        return {
            name: max(peak_memory(member.pid) for member in _family(process.pid)) / 1e6
            for name, process in self.processes.items()
        }

    def _require_running(self) -> None:
        for name, process in self.processes.items():
            if process.poll() is not None:
                last_lines = self._log_of(name).read_text(errors="replace")[-1500:]
                raise Disqualified(f"its {name} exited with {process.returncode}:\n{last_lines}")

    def _log_of(self, name: str) -> Path:
        return self._logs / f"{self.contender.name}-{self.job}-{name.replace(' ', '-')}.log"


def family_cpu_seconds(pid: int) -> float:
    return _cpu_seconds(_family(pid))


def _cpu_seconds(processes: list[psutil.Process]) -> float:
    seconds = 0.0
    for process in processes:
        with suppress(psutil.Error):
            seconds += sum(process.cpu_times()[:4])
    return seconds


def _family(pid: int) -> list[psutil.Process]:
    with suppress(psutil.Error):
        return [root := psutil.Process(pid), *root.children(recursive=True)]
    return []
