"""The answers of the routes in `overview` and `controls` that have no type elsewhere."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from fanline.jobs.explaining import Advice
from fanline.jobs.manual import Summary
from fanline.maintenance.monitoring.concerns import Concern
from fanline.maintenance.monitoring.status import Status
from fanline.store.jobs import Run


@dataclass(frozen=True)
class StatusWithoutFigures:
    concerns: list[Concern]
    stale: bool
    age_seconds: float | None
    drills_allowed: bool


@dataclass(frozen=True)
class StatusWithFigures(Status, StatusWithoutFigures):
    shedding_effect: str


@dataclass(frozen=True)
class Executions:
    total_executed: int
    successful: int
    failed: int
    retried: int
    success_rate: float
    failure_rate: float
    retry_rate: float


@dataclass(frozen=True)
class Circuits:
    total_circuit_breakers: int
    open_circuits: int
    closed_circuits: int


@dataclass(frozen=True)
class OpenLetters:
    total_dead_letters: int
    by_task_type: dict[str, int]


@dataclass(frozen=True)
class Stats:
    execution_stats: Executions
    circuit_breaker_stats: Circuits
    dead_letter_stats: OpenLetters


@dataclass(frozen=True)
class Breaker:
    task_type: str
    state: Literal["closed", "open", "half-open"]
    opened_at: datetime | None
    error: str | None
    drill: bool


@dataclass(frozen=True)
class Breakers:
    circuit_breakers: list[Breaker]


@dataclass(frozen=True)
class ResetBreaker(Breaker):
    was_open: bool


@dataclass(frozen=True)
class DrilledBreaker(Breaker):
    ends_at: datetime


@dataclass(frozen=True)
class Paused:
    name: str
    stopped: bool
    message: str


@dataclass(frozen=True)
class Resumed:
    name: str
    was_paused: bool


@dataclass(frozen=True)
class Jobs:
    jobs: list[Summary]


@dataclass(frozen=True)
class Runs:
    runs: list[Run]
    advice: Advice | None


@dataclass(frozen=True)
class RequestedRun(Run):
    advice: Advice | None = None
