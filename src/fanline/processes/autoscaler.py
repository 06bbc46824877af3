"""Reads each consumer's backlog, asks the rule, and starts or stops workers on this machine."""

import socket
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass

import structlog

from fanline import Consumer
from fanline.lifecycle import repeat_with
from fanline.maintenance.monitoring.depths import ConsumerDepths, Servers, both_servers, read_depths
from fanline.postgres import database
from fanline.processes import capacity
from fanline.processes.rule import LOW_READINGS, AutoscaleSettings, Rule
from fanline.processes.supervisor import Supervisor
from fanline.settings import Settings
from fanline.topology.layout import Layout

log = structlog.get_logger()

_READ_SECONDS = 3.0
_DEADLINE_SECONDS = 30
_FIRST_SERVED = ("high", "normal", "low")


@dataclass(frozen=True)
class Scaling:
    consumer: str
    depth: int | None
    running: int
    workers: int
    """How many there should be."""
    cap: int
    reason: str


class Autoscaler:
    """Without a supervisor it can only `plan`, and takes every running worker for its own."""

    def __init__(
        self,
        settings: Settings,
        consumers: Iterable[Consumer],
        supervisor: Supervisor | None = None,
    ) -> None:
        self._settings, self._supervisor = settings, supervisor
        self._tuning = AutoscaleSettings.load()
        # When connections run short, the most important consumer gets those that are left.
        ranked = sorted(consumers, key=lambda each: _FIRST_SERVED.index(each.importance))
        self._costs = {consumer.name: capacity.connections_of(consumer) for consumer in ranked}
        self._rules: dict[str, Rule] = defaultdict(lambda: Rule(self._tuning))

    async def run(self) -> None:
        """Until it is cancelled. While a server is away, the workers stay as they are."""

        def connect() -> AbstractAsyncContextManager[Servers]:
            self._rules.clear()  # An outage breaks every run of readings.
            return both_servers(self._settings)

        every = min(_READ_SECONDS, max(0.1, self._tuning.scale_in_after / LOW_READINGS))
        await repeat_with(connect, self.scale, every)

    async def scale(self, servers: Servers) -> None:
        assert self._supervisor is not None
        for scaling in await self.plan(servers):
            workers = self._supervisor.workers(scaling.consumer)
            if len(workers) != scaling.workers:
                log.info("Scaling", **vars(scaling))
            for _ in range(len(workers), scaling.workers):
                self._supervisor.add("consume", scaling.consumer)
            # One that is waiting for its restart goes first, and then the youngest.
            for worker in sorted(workers, key=lambda each: not each.running)[scaling.workers :]:
                self._supervisor.remove(worker)

    async def plan(self, servers: Servers) -> list[Scaling]:
        async with database.deadline(self._settings, _DEADLINE_SECONDS):
            read = await read_depths(*servers, Layout(self._settings.prefix), retired=True)
            room, _ = await capacity.connection_room(servers[0])
        known, floor = {each.name: each for each in read}, self._tuning.min_workers
        retired = {each.name for each in read if each.state == "retired"}
        running = {name: self._running(name, known.get(name)) for name in self._costs}
        reserved = {name: 0 if name in retired else max(running[name], floor) for name in running}
        spare = room - capacity.SERVICE_CONNECTIONS - self._connections_of_others(read)
        spare -= sum(cost * reserved[name] for name, cost in self._costs.items())

        scalings, most = [], self._tuning.max_workers or capacity.usable_cores()
        for name, cost in self._costs.items():
            cap = max(floor, min(most, reserved[name] + spare // cost))
            depth, blocked = _demand(known[name]) if name in known else (None, "")
            decision = self._rules[name].decide(
                running[name], depth, cap, blocked, time.monotonic()
            )
            workers, reason = (0, "retired") if name in retired else decision
            spare -= cost * max(0, workers - reserved[name])
            scalings.append(Scaling(name, depth, running[name], workers, cap, reason))
        return scalings

    def _running(self, name: str, consumer: ConsumerDepths | None) -> int:
        if self._supervisor:
            return len(self._supervisor.workers(name))
        return len(consumer.workers) if consumer else 0

    def _connections_of_others(self, consumers: list[ConsumerDepths]) -> int:
        """A worker of a consumer whose code is not here counts as our costliest one."""
        children = self._supervisor.children if self._supervisor else {}
        ours = {(socket.gethostname(), child.pid) for child in children}
        return sum(
            self._costs.get(each.name, max(self._costs.values()))
            for each in consumers
            if self._supervisor or each.name not in self._costs
            for worker in each.workers
            if (worker.host, worker.pid) not in ours
        )


def _demand(consumer: ConsumerDepths) -> tuple[int | None, str]:
    """Its depth, unless a lane is missing, and why more workers would get nothing done."""
    queues = consumer.queues
    blocked: str = "" if consumer.state == "active" else consumer.state
    if consumer.breaker != "closed" and consumer.state != "paused":
        blocked = "breaker open"
    if not queues or queues.vip.missing or queues.normal.missing:
        return None, blocked
    # With what is in flight, or a new worker's prefetch would make it look unneeded.
    return queues.backlog + consumer.held + consumer.in_flight, blocked
