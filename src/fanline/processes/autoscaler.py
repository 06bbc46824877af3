"""Reads each consumer's backlog, asks the rule, and starts or stops workers on this machine."""

import asyncio
import os
import socket
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Self

import structlog
from psycopg.rows import class_row
from pydantic import Field, model_validator

from fanline import Consumer
from fanline.amqp.connection import Broker, connected
from fanline.lifecycle import keep_running
from fanline.maintenance.monitoring.depths import read_queues
from fanline.maintenance.monitoring.held import count_held
from fanline.postgres import database
from fanline.processes.capacity import connections_for_workers, connections_of, usable_cores
from fanline.processes.children import Child
from fanline.processes.environment import as_environment
from fanline.processes.rule import LOW_READINGS, Limits, Lull, Reading, decide
from fanline.processes.supervisor import Supervisor
from fanline.settings import EnvironmentSettings, Seconds, Settings
from fanline.topology.layout import Layout

log = structlog.get_logger()

WORKERS_TURN = 2
"""Workers stop after what feeds them, and before what they feed."""
_LOOK_SECONDS = 3.0
_DEADLINE_SECONDS = 30
_FIRST_SERVED = ("high", "normal", "low")

_STANDING = """
    SELECT name, retired_at IS NOT NULL AS retired,
           CASE WHEN paused_at IS NOT NULL THEN 'paused'
                WHEN breaker_open_until IS NOT NULL THEN 'breaker open'
                WHEN shed_until > now() THEN 'shed' ELSE '' END AS held,
           count(worker.id) AS workers,
           count(worker.id) FILTER (WHERE host <> %(host)s OR pid <> ALL (%(pids)s::integer[]))
               AS not_ours,
           coalesce(sum(in_flight), 0) AS in_flight
    FROM fanline.consumers
    LEFT JOIN fanline.workers worker ON consumer = name AND seen_at > now() - interval '5 seconds'
    GROUP BY name
"""

Workers = Annotated[int, Field(ge=1, le=1000)]


class AutoscaleSettings(EnvironmentSettings):
    min_workers: Workers = 1
    max_workers: Workers | None = None
    """By default the usable cores."""
    events_per_worker: Annotated[int, Field(ge=1)] = 10_000
    scale_in_after: Seconds = 30

    @model_validator(mode="after")
    def _floor_is_under_cap(self) -> Self:
        if self.max_workers and self.min_workers > self.max_workers:
            raise ValueError("FANLINE_MIN_WORKERS is above FANLINE_MAX_WORKERS. Change either.")
        return self


@dataclass(frozen=True)
class _Standing:
    name: str
    retired: bool = False
    held: str = ""
    workers: int = 0
    not_ours: int = 0
    in_flight: int = 0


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
    """Without a supervisor it can only `look`, and takes every running worker for its own."""

    def __init__(
        self,
        settings: Settings,
        tuning: AutoscaleSettings,
        consumers: Mapping[str, Consumer],
        supervisor: Supervisor | None = None,
    ) -> None:
        self._settings = settings
        self._tuning = tuning
        # When connections run short, the most important consumer gets those that are left.
        ranked = sorted(consumers.values(), key=lambda each: _FIRST_SERVED.index(each.importance))
        self._costs = {consumer.name: connections_of(consumer) for consumer in ranked}
        self._supervisor = supervisor
        self._lulls: dict[str, Lull | None] = {}

    async def run(self) -> None:
        """Until it is cancelled. While a server is away, the workers stay as they are."""
        await keep_running(self._scale_on, asyncio.Event())

    async def look_once(self) -> list[Scaling]:
        async with database.connection(self._settings) as db, connected(self._settings) as broker:
            return await self.look(db, broker)

    async def look(self, db: database.Connection, broker: Broker) -> list[Scaling]:
        async with database.deadline(self._settings, _DEADLINE_SECONDS):
            standings = await self._standings(db)
            held = await count_held(db)
            spare = await connections_for_workers(db)
        tuning, running = self._tuning, {}
        for name, standing in standings.items():
            running[name] = len(self._workers(name)) if self._supervisor else standing.workers
            cost = self._costs.get(name, max(self._costs.values()))
            if name in self._costs and not standing.retired:
                spare -= cost * max(running[name], tuning.min_workers)
            if self._supervisor or name not in self._costs:
                spare -= cost * standing.not_ours

        scalings, most = [], tuning.max_workers or usable_cores()
        for name, cost in self._costs.items():
            standing, reserved = standings[name], max(running[name], tuning.min_workers)
            cap = max(tuning.min_workers, min(most, reserved + spare // cost))
            depth = await self._depth(broker, standing, held.get(name, 0))
            decision = decide(
                running[name],
                Reading(depth, standing.held, standing.retired),
                Limits(tuning.events_per_worker, tuning.min_workers, cap, tuning.scale_in_after),
                self._lulls.get(name),
                time.monotonic(),
            )
            self._lulls[name] = decision.lull
            spare -= cost * max(0, decision.workers - reserved)
            scalings.append(
                Scaling(name, depth, running[name], decision.workers, cap, decision.reason)
            )
        return scalings

    def apply(self, scalings: list[Scaling]) -> None:
        assert self._supervisor is not None
        for scaling in scalings:
            workers = self._workers(scaling.consumer)
            if len(workers) != scaling.workers:
                log.info("Scaling", **vars(scaling))
            for _ in range(len(workers), scaling.workers):
                worker = fanline_process(self._settings, "consume", scaling.consumer)
                self._supervisor.add(worker, stops_in_turn=WORKERS_TURN)
            # One that is waiting for its restart goes first, and then the youngest.
            for worker in sorted(workers, key=lambda each: not each.running)[scaling.workers :]:
                self._supervisor.remove(worker)

    async def _scale_on(self) -> None:
        self._lulls.clear()  # An outage breaks every run of readings.
        pause = min(_LOOK_SECONDS, max(0.1, self._tuning.scale_in_after / LOW_READINGS))
        async with database.connection(self._settings) as db, connected(self._settings) as broker:
            while True:
                self.apply(await self.look(db, broker))
                await asyncio.sleep(pause)

    def _workers(self, consumer: str) -> list[Child]:
        children = self._supervisor.children if self._supervisor else []
        return [child for child in children if child.name == f"consume {consumer}"]

    async def _standings(self, db: database.Connection) -> dict[str, _Standing]:
        pids = [child.pid for child in self._supervisor.children] if self._supervisor else []
        cursor = db.cursor(row_factory=class_row(_Standing))
        await cursor.execute(_STANDING, {"host": socket.gethostname(), "pids": pids})
        unregistered = {name: _Standing(name) for name in self._costs}
        return unregistered | {standing.name: standing for standing in await cursor.fetchall()}

    async def _depth(self, broker: Broker, standing: _Standing, held: int) -> int | None:
        if standing.retired:
            return None
        queues = await read_queues(broker, Layout(self._settings.prefix), standing.name)
        if any(queue.missing for queue in queues.all):
            return None
        # With what is in flight, or a new worker's prefetch would make it look unneeded.
        return queues.backlog + held + standing.in_flight


def fanline_process(settings: Settings, *arguments: str) -> Child:
    """A child with our directory and environment, on these servers."""
    return Child(*arguments, environment=dict(os.environ) | as_environment(settings))
