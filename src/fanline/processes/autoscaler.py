"""Reads each consumer's backlog, asks the rule, and starts or stops workers on this machine."""

import socket
from collections import defaultdict
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from time import monotonic

from fanline.apps import Consumers
from fanline.lifecycle import repeat_with
from fanline.logs import log
from fanline.maintenance.monitoring.depths import ConsumerDepths, Servers, both_servers, read_depths
from fanline.postgres import database
from fanline.processes import capacity
from fanline.processes.rule import LOW_READINGS, AutoscaleSettings, Rule
from fanline.processes.supervisor import Supervisor
from fanline.settings import Settings
from fanline.topology.layout import Layout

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
        self, settings: Settings, consumers: Consumers, supervisor: Supervisor | None = None
    ) -> None:
        self._settings, self._supervisor = settings, supervisor
        self._tuning = AutoscaleSettings.load()
        # When connections run short, the most important consumer gets those that are left.
        ranked = sorted(consumers.values(), key=lambda each: _FIRST_SERVED.index(each.importance))
        self._costs = {consumer.name: capacity.connections_of(consumer) for consumer in ranked}
        self._rules: dict[str, Rule] = defaultdict(lambda: Rule(self._tuning))
        self._progress: dict[str, tuple[int, int]] = {}
        """Each consumer's blocked and done events, at the last reading."""

    def adopt(self, names: list[str]) -> None:
        """The app has these consumers now. A new one counts as the costliest."""
        assert self._supervisor is not None
        before, costliest = self._costs, max(self._costs.values())
        self._costs = {name: before.get(name, costliest) for name in names}
        for name in before.keys() ^ set(names):
            self._supervisor.scale(name, int(name in names))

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
            if scaling.workers != scaling.running:
                log.info("Scaling", **vars(scaling))
            self._supervisor.scale(scaling.consumer, scaling.workers)

    async def plan(self, servers: Servers) -> list[Scaling]:
        async with database.deadline(self._settings, _DEADLINE_SECONDS):
            read = await read_depths(
                *servers, Layout(self._settings.prefix), retired=True, quick=True
            )
            room, _ = await capacity.connection_room(servers[0])
        known, floor = {each.name: each for each in read}, self._tuning.min_workers
        retired = {each.name for each in read if each.state == "retired"}
        ours = {name: self._own_workers(name, known.get(name)) for name in self._costs}
        reserved = {name: 0 if name in retired else max(len(ours[name]), floor) for name in ours}
        spare = room - capacity.SERVICE_CONNECTIONS
        spare -= sum(cost * reserved[name] for name, cost in self._costs.items())
        for each in read:  # A consumer whose code is not here counts as our costliest one.
            others = [w for w in each.workers if (w.host, w.pid) not in ours.get(each.name, ())]
            spare -= len(others) * self._costs.get(each.name, max(self._costs.values()))

        scalings, most, now = [], self._tuning.max_workers or capacity.usable_cores(), monotonic()
        for name, cost in self._costs.items():
            running, cap = len(ours[name]), max(floor, min(most, reserved[name] + spare // cost))
            depth, blocked = self._demand(known[name]) if name in known else (None, "")
            decision = self._rules[name].decide(running, depth, cap, blocked, now)
            workers, reason = (0, "retired") if name in retired else decision
            spare -= cost * max(0, workers - reserved[name])
            scalings.append(Scaling(name, depth, running, workers, cap, reason))
        return scalings

    def _own_workers(self, name: str, consumer: ConsumerDepths | None) -> list[tuple[str, int]]:
        """Each one's host and pid."""
        if self._supervisor:
            return [(socket.gethostname(), child.pid) for child in self._supervisor.workers(name)]
        return [(worker.host, worker.pid) for worker in consumer.workers] if consumer else []

    def _demand(self, consumer: ConsumerDepths) -> tuple[int | None, str]:
        """Its depth, unless a lane is missing, and why more workers would get nothing done."""
        queues, now = consumer.queues, (consumer.blocked, consumer.outcomes.get("done", 0))
        before, self._progress[consumer.name] = self._progress.get(consumer.name, (0, now[1])), now
        blocked: str = "" if consumer.state == "active" else consumer.state
        if consumer.breaker != "closed" and consumer.state != "paused":
            blocked = "breaker open"
        elif not blocked and now[0] - before[0] > now[1] - before[1]:
            blocked = "most events are held"  # So the rest of the lane is likely to be, too.
        if not queues or queues.vip.missing or queues.normal.missing:
            return None, blocked
        limited = {event_type for each in consumer.limits for event_type in each.event_types}
        runnable = consumer.held - consumer.blocked
        if limited and all(t in limited or t.startswith("fanline.") for t in consumer.event_types):
            return runnable, blocked  # All that is in its lanes is about to be held.
        # With what is in flight, or a new worker's prefetch would make it look unneeded.
        return queues.backlog + runnable + consumer.in_flight, blocked
