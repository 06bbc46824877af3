"""The hosts, the servers and the two services of a run."""

import asyncio
import json
import os
import secrets
import sys
import time
from collections import defaultdict
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path

from fanline.lifecycle import in_background
from tests.chaos.partitions import postgres, rabbitmq, redis
from tests.chaos.partitions.hosts import CLOCK_FILE, Host, Process
from tests.chaos.partitions.outside import Outside
from tests.chaos.partitions.workload import OTHER, TABLES
from tests.support.waiting import eventually

_PACKAGE = "tests.chaos.partitions"
_LAUNCHER = [sys.executable, "-m", f"{_PACKAGE}.launcher"]
_ON_EACH_HOST = ("relay", "ledger", "orders", "mailer", "scheduler")
_RESTART_SECONDS = 3
_STARTED = '"level": "info"'
OF_THE_POISON = {"dead_letters", "old_dead_letters"}
# A key waits behind a doomed event until somebody replays it.
_LASTING = OF_THE_POISON | {"key_held"}


@dataclass(eq=False)
class Role:
    """A process that is started again whenever it ends, as an orchestrator would."""

    service: str
    host: Host
    name: str
    process: Process | None = None
    holds: int = 0
    """How many faults keep it from being started."""


class Stage:
    def __init__(self, network, plan):
        self.network, self._plan = network, plan
        self.outside, self.roles, self.hosts = Outside(), [], []
        self.copiers = dict.fromkeys(OTHER, "copier")
        self.violations = defaultdict(list)
        """Those that show while it runs, each in words, by kind."""
        self.thaws = []
        """Which process was woken when."""
        self.erasures = []
        """Which service had erased whom by when."""

    async def set_up(self):
        password = secrets.token_hex(16)
        self.desk = (await self._add_hosts("desk", 1))[0]
        """The operator's host, whose links never fail."""
        hosts = await self._add_hosts("pg", 2, [postgres.PORT])
        self.databases = postgres.Databases(self.network, hosts, password)
        hosts = await self._add_hosts("mq", 3, rabbitmq.PORTS)
        self.brokers = rabbitmq.Brokers(hosts, self.desk, password)
        self.sentinels = redis.Sentinels(await self._add_hosts("redis", 3, redis.PORTS), password)
        self.app_hosts = {h: name for name in OTHER for h in await self._add_hosts(name, 2)}
        """Each with its service."""
        for host in (self.desk, *self.app_hosts):
            self.set_clock(host, 0)
        self.outside.listen(self.network.address)
        servers = self.databases.set_up(), self.sentinels.set_up(), self.brokers.replace(*hosts)
        await asyncio.gather(*servers)
        await asyncio.gather(*map(self._set_up_service, OTHER))

    async def _add_hosts(self, name, count, ports=()):
        self.hosts += [await self.network.add_host(f"{name}{n + 1}", ports) for n in range(count)]
        return self.hosts[-count:]

    async def _set_up_service(self, service):
        await self.databases.rows("postgres", f"CREATE DATABASE {service}")
        await self.databases.rows(service, TABLES)
        await self.operate(service, "migrate")
        await self.operate(
            service, "topology", "declare", FANLINE_APP=f"{_PACKAGE}.app,{_PACKAGE}.renamed"
        )
        hosts = self.hosts_of(service)
        self.roles += [Role(service, host, name) for host in hosts for name in _ON_EACH_HOST]
        self.roles += [Role(service, hosts[0], "archiver"), Role(service, hosts[1], "copier")]

    def hosts_of(self, service):
        return [host for host, own in self.app_hosts.items() if own == service]

    def roles_of(self, service, name):
        return [role for role in self.roles if (role.service, role.name) == (service, name)]

    def set_clock(self, host, seconds_ahead):
        (host.directory / CLOCK_FILE).write_text(str(seconds_ahead))

    def environment(self, service):
        """All but the servers' addresses is at its default."""
        return {
            "PATH": os.defpath,
            "PYTHONPATH": str(Path(__file__).parents[3]),
            "FANLINE_DATABASE_URL": self.databases.url(service),
            "FANLINE_AMQP_URL": self.brokers.url,
            "FANLINE_REDIS_URL": self.sentinels.url,
            "FANLINE_NAMESPACE": service,
            "FANLINE_APP": f"{_PACKAGE}.app",
            "CHAOS_BUG": self._plan.bug,
            "CHAOS_SEED": str(self._plan.seed),
            "CHAOS_OUTSIDE": self.outside.address,
            "CHAOS_COPIER": self.copiers[service],
        }

    def start_writers(self):
        return [
            host.start("writer", [*_LAUNCHER, "write"], self.environment(service))
            for host, service in self.app_hosts.items()
        ]

    async def keep_roles_running(self):
        while True:
            for role in self.roles:
                if not role.holds and not (role.process and role.process.running):
                    self._restart(role)
            await asyncio.sleep(0.25)

    def have_all_started(self):
        return all(role.process and _STARTED in role.process.log for role in self.roles)

    def _restart(self, role):
        if old := role.process:
            if time.monotonic() < old.started_at + _RESTART_SECONDS:
                return
            # One that meets an outage as it starts is right to exit, in one line.
            if "\nTraceback" in f"\n{old.log}" or (_STARTED in old.log and not old.was_ended):
                self.violations["gave up"].append(f"{old.name}: {old.log[-1500:]}")
        environment = self.environment(role.service)
        environment["CHAOS_PROCESS"] = f"{role.host.name} {role.name}"
        match role.name:
            case "relay" | "scheduler":
                command = [role.name]
            case "archiver":
                command = ["dlq", "archive"]
            case "copier":
                command = ["consume", self.copiers[role.service]]
                environment["FANLINE_APP"] = f"{_PACKAGE}.renamed"
            case _:
                command = ["consume", role.name]
        role.process = role.host.start(role.name, [*_LAUNCHER, *command], environment)

    async def stop(self, processes):
        async def stop(process):
            if not await process.stop():
                self.violations["stalled"].append(f"{process.name} did not end on SIGTERM.")

        await asyncio.gather(*map(stop, processes))

    def running(self, *names):
        """The roles of those names, or of any, that a fault can strike now."""
        return [r for r in self.roles if r.name in (names or [r.name]) and r.process.running]

    @contextmanager
    def not_restarting(self, roles):
        for role in roles:
            role.holds += 1
        try:
            yield
        finally:
            for role in roles:
                role.holds -= 1

    async def operate(self, service, *arguments, **environment):
        """Runs a command until it works, as an operator would. Returns its output."""

        async def works():
            command, given = [*_LAUNCHER, *arguments], self.environment(service) | environment
            done = await self.desk.run(command, given, check=False)
            with (self.desk.directory / "commands.log").open("a") as log:
                print(time.strftime("%T"), service, *arguments, done.stdout, done.stderr, file=log)
            if "Traceback" in done.stderr:
                self.violations["gave up"].append(f"{' '.join(arguments)}: {done.stderr[-1500:]}")
            return await asyncio.sleep(2) if done.returncode else done

        return (await eventually(works, timeout=300)).stdout

    async def concerns(self, service, host, but_for=_LASTING):
        """The kinds that `fanline status` names on that host, but for those that always hold."""
        command = [*_LAUNCHER, "status", "--json"]
        done = await host.run(command, self.environment(service), check=False)
        with (host.directory / "status.log").open("a") as log:
            print(time.strftime("%T"), done.stdout, done.stderr, file=log)
        if not done.stdout:
            self.violations["gave up"].append(f"status on {host.name}: {done.stderr[-1500:]}")
            return {"no answer"}
        return {concern["kind"] for concern in json.loads(done.stdout)["concerns"]} - but_for


@asynccontextmanager
async def set_up(network, plan):
    with network:
        stage = Stage(network, plan)
        try:
            await stage.set_up()
            async with in_background(stage.keep_roles_running()):
                yield stage
        finally:
            for host in reversed(stage.hosts):
                for process in host.processes:
                    process.kill()
