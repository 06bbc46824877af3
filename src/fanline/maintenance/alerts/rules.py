"""When each alert holds. A test keeps the names, labels and waits equal to Prometheus's."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from fanline.maintenance.monitoring import Sample, Status, history, read_status
from fanline.observability.figures import job_figures, new_letters
from fanline.observability.installation import awaiting_archiver
from fanline.postgres.database import Connection
from fanline.settings import Settings
from fanline.text import one_line

LARGE_BACKLOG = 1000
GROWTH_SECONDS = 300
STUCK_SECONDS = 60


@dataclass(frozen=True)
class Rule:
    name: str
    severity: Literal["warning", "critical"]
    wait_seconds: int
    """How long the condition must last."""
    label: str = ""
    """What its subject is."""


NEW_DEAD_LETTERS = Rule("FanlineNewDeadLetters", "warning", 0, "consumer")
BREAKER_OPEN = Rule("FanlineBreakerOpen", "critical", 30, "consumer")
BACKLOG_GROWING = Rule("FanlineBacklogGrowing", "warning", 300, "consumer")
OUTBOX_STUCK = Rule("FanlineOutboxStuck", "critical", 0)
JOB_FAILED = Rule("FanlineJobFailed", "warning", 0, "job_name")
NO_WORKER = Rule("FanlineNoWorker", "critical", 120, "consumer")
ARCHIVER_BEHIND = Rule("FanlineArchiverBehind", "warning", 300)
BROKER_AWAY = Rule("FanlineBrokerAway", "critical", 60)
RULES = {
    rule.name: rule
    for rule in (
        NEW_DEAD_LETTERS,
        BREAKER_OPEN,
        BACKLOG_GROWING,
        OUTBOX_STUCK,
        JOB_FAILED,
        NO_WORKER,
        ARCHIVER_BEHIND,
        BROKER_AWAY,
    )
}


@dataclass(frozen=True)
class Finding:
    rule: Rule
    subject: str
    summary: str
    error: str = ""
    """A handler's words, which may quote an event."""


async def find(settings: Settings, db: Connection) -> list[Finding]:
    status = await read_status(settings, db)
    findings = list(_in_status(status, next(iter(await history(db, GROWTH_SECONDS)), None)))
    if waiting := awaiting_archiver(status, settings):
        summary = f"Dead letters that wait in the broker for an archiver: {waiting:,}."
        findings.append(Finding(ARCHIVER_BEHIND, "", summary))
    for fresh in await new_letters(db):
        summary = f"New dead letters of {fresh.consumer or 'no consumer'}: {fresh.letters:,}."
        findings.append(Finding(NEW_DEAD_LETTERS, fresh.consumer, summary, one_line(fresh.error)))
    for job in await job_figures(db):
        if job.failed:
            summary = f"Failed runs of the job {job.name}: {job.failed:,}."
            findings.append(Finding(JOB_FAILED, job.name, summary, one_line(job.error or "")))
    return findings


def _in_status(status: Status, earlier: Sample | None) -> Iterator[Finding]:
    if status.broker_error:
        yield Finding(BROKER_AWAY, "", "RabbitMQ is away. Events wait in the outbox.")
    if (age := status.outbox.age_seconds or 0) > STUCK_SECONDS:
        yield Finding(OUTBOX_STUCK, "", f"The oldest event in the outbox has waited {age:,.0f} s.")
    for consumer in status.consumers:
        name, backlog = consumer.name, consumer.backlog or 0
        if consumer.breaker != "closed":
            error = one_line(consumer.breaker_error or "")
            yield Finding(BREAKER_OPEN, name, f"The breaker of {name} is open.", error)
        if backlog and not consumer.workers and consumer.state == "active":
            yield Finding(NO_WORKER, name, f"Events wait for {name}, which has no worker.")
        before = earlier.consumers.get(name) if earlier else None
        if before and backlog > max(before.backlog, LARGE_BACKLOG):
            yield Finding(BACKLOG_GROWING, name, f"The backlog of {name} has grown to {backlog:,}.")
