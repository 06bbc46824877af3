"""Every kind of concern, with its alert and its next step. `verdict.py` says when each holds.

Tests ask for each kind's rule in deploy/prometheus/alerts.yml, and for its section in the runbook.
"""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal, NamedTuple

from fanline.text import one_line

Severity = Literal["warning", "critical"]


class Kind(NamedTuple):
    alert: str
    severity: Severity
    wait_seconds: int
    """How long the concern must last before its alert fires."""
    label: str
    """What its subjects are, if it has any."""
    remedy: str
    """`{}` or `{0}` is the subject."""

    @property
    def anchor(self) -> str:
        return self.alert.lower()


# fmt: off
KINDS = {
    "database_away": Kind("FanlineDatabaseAway", "critical", 60, "",
        "Bring PostgreSQL back. `fanline doctor` checks the way to it."),
    "broker_away": Kind("FanlineBrokerAway", "critical", 60, "",
        "Bring RabbitMQ back. `fanline doctor` checks the way to it."),
    "node_away": Kind("FanlineNodeAway", "warning", 300, "",
        "Bring the node back, or take it out of FANLINE_AMQP_URL."),
    "redis_away": Kind("FanlineRedisAway", "critical", 15, "",
        "Bring Redis back. `fanline doctor` checks the way to it."),
    "unreadable": Kind("FanlineUnreadable", "critical", 60, "",
        "Run `fanline doctor`."),
    "no_relay": Kind("FanlineNoRelay", "critical", 15, "",
        "Run `fanline relay`, or restart the one that hangs."),
    "no_archiver": Kind("FanlineNoArchiver", "warning", 30, "",
        "Run `fanline dlq archive`, or restart the one that hangs."),
    "no_scheduler": Kind("FanlineNoScheduler", "warning", 30, "",
        "Run `fanline scheduler`, or restart the one that hangs."),
    "no_worker": Kind("FanlineNoWorker", "critical", 100, "consumer",
        "Run `fanline consume {}`, or restart the worker that hangs."),
    "queue_missing": Kind("FanlineQueueMissing", "critical", 90, "",
        "Run `fanline topology declare`."),
    "outbox_stuck": Kind("FanlineOutboxStuck", "critical", 45, "",
        "Run `fanline doctor`, and read the relay's log."),
    "breaker_open": Kind("FanlineBreakerOpen", "critical", 30, "consumer",
        "Mend what the error names. The first success closes the breaker."),
    "failing": Kind("FanlineConsumerFailing", "critical", 0, "consumer",
        "See `fanline failing list --consumer {0}`. After the fix, run "
        "`fanline failing retry --consumer {0}`."),
    "parked": Kind("FanlineEventsParked", "warning", 0, "consumer",
        "See `fanline failing list --consumer {0}`. Mend what the error names and run "
        "`fanline failing retry --consumer {0}`, or run `fanline failing give-up --consumer {0}`."),
    "backlog_growing": Kind("FanlineBacklogGrowing", "warning", 240, "consumer",
        "See `fanline status --watch`. `fanline consume {}` adds a worker."),
    "key_held": Kind("FanlineKeyHeld", "warning", 0, "consumer",
        "See `fanline keys {}`."),
    "paused": Kind("FanlineConsumerPaused", "warning", 900, "consumer",
        "Run `fanline consumers resume {}`."),
    "shedding": Kind("FanlineShedding", "warning", 60, "",
        "Add workers to the consumer that is behind: see `fanline autoscale --dry-run`."),
    "dead_letters": Kind("FanlineNewDeadLetters", "warning", 0, "consumer",
        "See `fanline dlq groups`, and replay or discard them."),
    "old_dead_letters": Kind("FanlineOldDeadLetters", "warning", 86_400, "consumer",
        "See `fanline dlq groups`, and replay or discard them."),
    "unarchived": Kind("FanlineArchiverBehind", "warning", 300, "",
        "Run `fanline dlq archive`."),
    "undecodable": Kind("FanlineUndecodable", "warning", 0, "",
        "Read them in RabbitMQ's own console, mend their publisher, and purge the queue."),
    "job_failed": Kind("FanlineJobFailed", "warning", 0, "job_name",
        "See `fanline jobs list {}`, which has the command that replays each run."),
    "source_silent": Kind("FanlineSourceSilent", "critical", 100, "source",
        "Check that its name is spelt right, and that both its relay and this service's run."),
    "source_failing": Kind("FanlineSourceFailing", "critical", 30, "source",
        "Mend what the error names. See `fanline services list`."),
    "type_refused": Kind("FanlineTypeRefused", "warning", 0, "source",
        "Ask for the type in the FANLINE_EXPORTS of {}, or retire the subscription."),
    "subscriber_silent": Kind("FanlineSubscriberSilent", "warning", 100, "subscriber",
        "Start its relay. If it is gone for good, run `fanline services remove {}`."),
    "subscriber_behind": Kind("FanlineSubscriberBehind", "warning", 0, "subscriber",
        "See `fanline services list` here, and `fanline status` in {}."),
}
# These fire no alert. Each shares the runbook's section of the alert that it names.
_QUIET_KINDS = {
    "breaker_untried": Kind("FanlineBreakerOpen", "warning", 0, "consumer",
        "The next event that succeeds closes it, and so does `fanline consumers reset {}`."),
}
# fmt: on
EVERY_KIND = KINDS | _QUIET_KINDS


@dataclass(frozen=True)
class Concern:
    kind: str
    consumer: str | None
    subject: str | None
    """The name of the consumer, job or service that it is about."""
    message: str
    severity: Severity
    since: datetime
    """The earliest time at which it is known to have held."""
    error: str | None
    """The latest. A handler's words may quote an event."""
    remedy: str
    runbook: str
    """An anchor of docs/how-to/runbook.md."""


def concern(
    kind: str,
    message: str,
    since: datetime,
    subject: str | None = None,
    error: str | None = None,
    *,
    consumer: str | None = None,
) -> Concern:
    known, subject = EVERY_KIND[kind], subject or None
    consumer = subject if known.label == "consumer" else consumer
    message = one_line(message, 500)
    error, remedy = one_line(error, 500) if error else None, known.remedy.format(subject)
    return Concern(
        kind, consumer, subject, message, known.severity, since, error, remedy, known.anchor
    )
