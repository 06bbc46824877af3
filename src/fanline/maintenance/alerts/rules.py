"""Every alert, and when it holds.

A new alert is one function here. Tests then ask for the same name, label, severity and wait in
deploy/prometheus/alerts.yml, and for a section in the runbook.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from fanline.maintenance.monitoring.status import Reading

LARGE_BACKLOG = 1000
STUCK_SECONDS = 60
KEY_HELD_SECONDS = 900


@dataclass(frozen=True)
class Finding:
    summary: str
    subject: str = ""
    error: str | None = None
    """A handler's words, which may quote an event."""


Findings = Iterator[Finding]
Condition = Callable[[Reading], Findings]


@dataclass(frozen=True)
class Alert:
    name: str
    severity: Literal["warning", "critical"]
    wait_seconds: int = 0
    """How long the condition must last."""
    label: str = ""
    """What the subjects of its findings are."""

    def __call__(self, condition: Condition) -> None:
        ALERTS[self.name], CONDITIONS[self] = self, condition


ALERTS: dict[str, Alert] = {}
CONDITIONS: dict[Alert, Condition] = {}


@Alert("FanlineNewDeadLetters", "warning", label="consumer")
def _new_dead_letters(now: Reading) -> Findings:
    for name, count, error in now.new_letters:
        yield Finding(f"New dead letters of {name or 'no consumer'}: {count:,}.", name, error)


@Alert("FanlineBreakerOpen", "critical", wait_seconds=30, label="consumer")
def _breaker_open(now: Reading) -> Findings:
    for each in now.status.consumers:
        if each.breaker != "closed":
            yield Finding(f"The breaker of {each.name} is open.", each.name, each.breaker_error)


@Alert("FanlineBacklogGrowing", "warning", wait_seconds=300, label="consumer")
def _backlog_growing(now: Reading) -> Findings:
    for each in now.status.consumers:
        before = now.earlier.consumers.get(each.name)
        if before and (each.backlog or 0) > max(before.backlog, LARGE_BACKLOG):
            yield Finding(f"The backlog of {each.name} has grown to {each.backlog:,}.", each.name)


@Alert("FanlineKeyHeld", "warning", label="consumer")
def _key_held(now: Reading) -> Findings:
    for each in now.status.consumers:
        if (seconds := each.key_held_seconds) > KEY_HELD_SECONDS:
            yield Finding(f"A key of {each.name} has been held for {seconds:,.0f} s.", each.name)


@Alert("FanlineOutboxStuck", "critical")
def _outbox_stuck(now: Reading) -> Findings:
    if (age := now.status.outbox.age_seconds or 0) > STUCK_SECONDS:
        yield Finding(f"The oldest event in the outbox has waited {age:,.0f} s.")


@Alert("FanlineJobFailed", "warning", label="job_name")
def _job_failed(now: Reading) -> Findings:
    for job in now.jobs:
        if job.failed:
            yield Finding(
                f"Failed runs of the job {job.name}: {job.failed:,}.", job.name, job.error
            )


@Alert("FanlineNoWorker", "critical", wait_seconds=120, label="consumer")
def _no_worker(now: Reading) -> Findings:
    for each in now.status.consumers:
        if each.backlog and not each.workers and each.state == "active":
            yield Finding(f"Events wait for {each.name}, which has no worker.", each.name)


@Alert("FanlineArchiverBehind", "warning", wait_seconds=300)
def _archiver_behind(now: Reading) -> Findings:
    if now.unarchived:
        yield Finding(f"Dead letters that wait in the broker for an archiver: {now.unarchived:,}.")


@Alert("FanlineBrokerAway", "critical", wait_seconds=60)
def _broker_away(now: Reading) -> Findings:
    if now.status.broker_error:
        yield Finding("RabbitMQ is away. Events wait in the outbox.")
