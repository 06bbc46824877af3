"""Turns what is known into concerns, for `status`, the console, the metrics and the alerts.

It does no I/O. Each threshold lets pass what a healthy pipeline does by itself.
"""

from collections.abc import Iterator
from datetime import datetime, timedelta

from fanline.durations import span
from fanline.maintenance.monitoring import shedding
from fanline.maintenance.monitoring.concerns import EVERY_KIND, Concern, concern
from fanline.maintenance.monitoring.failures import Failures
from fanline.maintenance.monitoring.reading import Figures, Reading
from fanline.maintenance.monitoring.services import SourceStatus
from fanline.maintenance.monitoring.status import ConsumerStatus
from fanline.store import processes
from fanline.text import one_line

STUCK_SECONDS = 15
FAILING_SECONDS = 20
PARKED_SECONDS = 30
KEY_HELD_SECONDS = 900
FAR_BEHIND_SECONDS = 300
TOO_OLD_SECONDS = 900
"""A backlog or an outbox that is older is a concern even while it shrinks."""
LARGE_BACKLOG = 1000
_ASKED_SECONDS = 900
_PASSING_SECONDS = 5
_TRIES_OF_A_HANDLER = 3
_TRIES_OF_AN_EVENT = 5
_MANY_EVENTS = 10
_HOUSEKEEPING = "housekeeping"
# The monitor takes no samples without the broker either, and the last two are judged by those.
_NEED_THE_BROKER = {
    *("queue_missing", "unarchived", "undecodable", "backlog_growing"),
    *("shedding", "failing"),
}
_NEED_RECEIPTS = {"subscriber_silent", "subscriber_behind"}
_WITHOUT = {
    "relay": "Events wait in the outbox.",
    "archiver": "New dead letters stay in the broker, where nobody sees them.",
    "scheduler": "No job starts, old rows are not removed, and no history is kept.",
}

Concerns = Iterator[Concern]


def concerns_of(reading: Reading) -> list[Concern]:
    """Empty only when all is known to be well. The gravest come first."""
    found = list(_of_servers(reading))
    if now := reading.figures:
        found += [*_of_processes(now), *_of_the_flow(now), *_of_dead_letters(now)]
        found += [*_of_sources(now), *_of_subscribers(now)]
        for consumer in now.status.consumers:
            found += _of_consumer(now, consumer)
    order = list(EVERY_KIND)
    return sorted(found, key=lambda each: (each.severity != "critical", order.index(each.kind)))


def unknown_kinds(reading: Reading) -> set[str]:
    """Those that may hold although `concerns_of` does not name them."""
    if not reading.figures:
        return EVERY_KIND.keys() - {"database_away", "broker_away", "node_away", "redis_away"}
    if reading.broker_error:
        return _NEED_THE_BROKER | _NEED_RECEIPTS
    is_deaf = any(each.state == "unheard" for each in reading.figures.status.subscribers)
    return _NEED_RECEIPTS if is_deaf else set()


def _of_servers(now: Reading) -> Concerns:
    if error := now.database_error:
        message = "PostgreSQL is not available. Writes fail, and no event is handled."
        yield concern("database_away", message, now.at, error=error)
    elif not now.figures:
        message = "The pipeline's state cannot be read, so it is not known to be well."
        yield concern("unreadable", message, now.at, error=now.reading_error)
    if error := now.broker_error:
        message = "RabbitMQ is not available. Events wait in the outbox."
        yield concern("broker_away", message, now.at, error=error)
    if error := now.node_error:
        message = "A RabbitMQ node is not available. What its workers held may wait a minute."
        yield concern("node_away", message, now.at, error=error)
    if error := now.redis_error:
        message = "Redis is not available. The events of external handlers wait."
        yield concern("redis_away", message, now.at, error=error)


def _of_processes(now: Figures) -> Concerns:
    for role, consequence in _WITHOUT.items():
        if absence := _absence(now, role):
            since, how = absence
            yield concern(f"no_{role}", f"No {role} {how}. {consequence}", since)


def _absence(now: Figures, role: str) -> tuple[datetime, str] | None:
    if not (seen_at := now.seen.get(role, processes.Presence()).seen_at):
        return now.migrated_at, "is running"
    if (silence := _age(now, seen_at)) > processes.MISSING_SECONDS:
        return seen_at, f"has reported for {span(silence)}"
    return None


def _of_the_flow(now: Figures) -> Concerns:
    status, outbox = now.status, now.status.outbox
    if missing := [queue.name for queue in status.queues if queue.missing]:
        more = f" and {len(missing) - 3:,} more" * (len(missing) > 3)
        message = f"RabbitMQ lacks the queue {', '.join(missing[:3])}{more}."
        yield concern("queue_missing", message, status.at)
    # A long transaction commits events that are old already, and a burst takes a while to drain.
    lately = [sample.outbox for sample in now.samples_of_last(STUCK_SECONDS)]
    age, patience = outbox.age_seconds or 0, STUCK_SECONDS * (4 if now.is_publishing else 1)
    is_shrinking = not all(lately) or outbox.due < max(lately, default=0)
    if age > (TOO_OLD_SECONDS if is_shrinking else patience):
        message = f"The oldest event in the outbox has waited {span(age)}."
        yield concern("outbox_stuck", message, _ago(now, age))
    # The first levels are how a large backlog drains, unless they last.
    level, calm = status.shedding_level, [each.at for each in now.samples if not each.level]
    since = max(calm, default=now.samples[0].at if now.samples else status.at)
    if level == len(shedding.EFFECTS) - 1 or (level and not calm and _age(now, since) > 240):
        yield concern(
            "shedding", f"Shedding is at level {level}: {shedding.EFFECTS[level]}.", since
        )


def _of_dead_letters(now: Figures) -> Concerns:
    for each in now.letters:
        kind, new = ("dead_letters", "new ") if each.is_new else ("old_dead_letters", "")
        letters = _counted(each.letters, f"{new}dead letter")
        whose = f"{each.consumer} has {letters}" if each.consumer else f"{letters} of no consumer"
        older = "" if each.is_new else " from over 15 minutes ago"
        yield concern(kind, f"{whose}{older}.", each.since, each.consumer, each.error)
    if now.status.queues:
        *_, dead, undecodable = now.status.queues
        for kind, queue, why in (
            ("unarchived", dead, "that no archiver has taken yet"),
            ("undecodable", undecodable, "that cannot be decoded"),
        ):
            if queue.ready:
                message = f"{queue.name} has {_counted(queue.ready, 'dead letter')} {why}."
                yield concern(kind, message, now.status.at)
    for job in now.jobs:
        if job.failed:
            message = f"The job {job.name} has {_counted(job.failed, 'failed run')}."
            since = job.failed_at or now.status.at
            yield concern("job_failed", message, since, job.name, job.error, consumer=job.consumer)


def source_name(source: SourceStatus) -> str:
    """A service and an exchange may have the same name."""
    return source.name if source.kind == "service" else f"exchange {source.name}"


def _of_sources(now: Figures) -> Concerns:
    for each in now.status.sources:
        name, since = source_name(each), each.silent_since
        which = f"The {each.kind} {each.name}"
        if each.state == "failing":
            yield concern("source_failing", f"{which} cannot be read.", since, name, each.problem)
        elif each.state == "silent":
            how = "has stopped answering" if each.heard_at else "has never answered"
            yield concern("source_silent", f"{which} {how}.", since, name)
        elif each.state == "unasked":
            message = f"{which} is not known to answer, since no relay has asked it lately."
            yield concern("source_silent", message, since, name)
        if each.refused_types:
            message = f"{which} refuses to send {', '.join(each.refused_types)}."
            yield concern("type_refused", message, now.status.at, name)


def _of_subscribers(now: Figures) -> Concerns:
    for each in now.status.subscribers:
        if each.state == "unheard" or now.status.broker_error:  # The fault is not the subscriber's.
            continue
        name, waiting = each.name, "over " * each.waiting_is_more + _counted(each.waiting, "event")
        if each.state == "silent":
            message = f"The subscriber {name} is silent, with {waiting} waiting."
            kept = "The log cannot expire past it."
            yield concern("subscriber_silent", f"{message} {kept}", each.heard_at, name)
        elif (age := each.behind_seconds or 0) > FAR_BEHIND_SECONDS:
            message = f"The subscriber {name} is {span(age)} behind, with {waiting} waiting."
            yield concern("subscriber_behind", message, _ago(now, age), name)


def _of_consumer(now: Figures, each: ConsumerStatus) -> Concerns:
    name = each.name
    if each.paused_at:
        message = f"{name} is paused, by {one_line(each.paused_by or 'somebody')}."
        if each.queues and each.queues.attached:
            message += f" {_counted(each.queues.attached, 'worker')} of it did not stop yet."
        yield concern("paused", message, each.paused_at, name)
    # The scheduler is housekeeping's worker.
    elif name != _HOUSEKEEPING and (absence := _absence(now, processes.worker_role(name))):
        since, how = absence
        waiting = f" Its backlog is {each.backlog:,}." if each.backlog else ""
        yield concern("no_worker", f"No worker of {name} {how}.{waiting}", since, name)
    if each.breaker != "closed":
        yield _of_breaker(now, each)
    else:  # An open breaker is why they are parked.
        yield from _parked(now, name)
    yield from _failing(now, each)
    yield from _behind(now, each)
    for key in [key for key in each.held_keys if key.blocker_state != "limited"][:1]:
        if key.seconds > KEY_HELD_SECONDS:
            message = f"A key of {name} has been held for {span(key.seconds)}. Its blocker"
            yield concern("key_held", f"{message} {key.why}.", key.since, name)


def _of_breaker(now: Figures, each: ConsumerStatus) -> Concern:
    name, since = each.name, each.breaker_opened_at or now.status.at
    # The events of its other handlers pass through the lanes meanwhile.
    age = each.backlog_age_seconds
    is_passing = each.backlog == 0 or (each.backlog and age is not None and age < _PASSING_SECONDS)
    if each.breaker == "half-open" and is_passing and not (each.held or now.failures.get(name)):
        message = (
            f"The breaker of {name} is half-open. No event waits for it, so nothing has been "
            "tried since its last failure."
        )
        return concern("breaker_untried", message, since, name, each.breaker_error)
    message = f"The breaker of {name} is open: a handler's events wait for an outage to end."
    return concern("breaker_open", message, since, name, each.breaker_error)


def _failing(now: Figures, consumer: ConsumerStatus) -> Concerns:
    """A handler has no success any more, most tries fail, or an event fails again and again."""
    name = consumer.name
    retried = [each for each in now.failures.get(name, []) if each.outcome == "retried"]
    before = next((s.consumers[name] for s in now.samples if name in s.consumers), None)
    done = consumer.outcomes.get("done", 0)
    mostly = before is not None and consumer.failed - before.failed > 2 * (done - before.done)
    if any(
        (each.unanswered and each.tries >= _TRIES_OF_A_HANDLER)
        or (mostly and each.events >= _MANY_EVENTS)
        or each.most_tries >= _TRIES_OF_AN_EVENT
        for each in retried
        if _age(now, each.first_at) > FAILING_SECONDS
    ):
        yield _about("failing", f"{name} is failing, with {{}} to be retried.", name, retried)


def _parked(now: Figures, name: str) -> Concerns:
    """A handler that asks for a wait, as under the other side's rate limit, gets more patience."""
    parked = [
        each
        for each in now.failures.get(name, [])
        if each.outcome != "retried"
        and _age(now, each.first_at)
        > (_ASKED_SECONDS if each.outcome == "asked" else PARKED_SECONDS)
        and (each.most_tries if each.outcome == "asked" else each.tries) > 1
    ]
    if parked:
        yield _about("parked", f"{name} has {{}} parked.", name, parked)


def _about(kind: str, message: str, name: str, groups: list[Failures]) -> Concern:
    events = _counted(sum(each.events for each in groups), "event")
    events = events if groups[0].complete else f"at least {events}"
    since, latest = min(each.first_at for each in groups), max(groups, key=lambda g: g.last_at)
    return concern(kind, message.replace("{}", events), since, name, latest.error)


def _behind(now: Figures, each: ConsumerStatus) -> Concerns:
    """Its backlog is old and is not shrinking, or is very old with no limit to explain that."""
    if not (backlog := each.backlog) or each.state == "shed":
        return
    is_limited = 2 * each.blocked > backlog
    patience = 3600 if is_limited else 60 if backlog > LARGE_BACKLOG else 300
    known = [s for s in now.samples if each.name in s.consumers]
    # Other publishers' events are in no log, so only the samples tell how long they have waited.
    waiting = [s.at for s in known if not s.consumers[each.name].backlog] or [
        s.at for s in known[:1]
    ]
    age = each.backlog_age_seconds or _age(now, max(waiting, default=now.status.at))
    # What the relay moves from the outbox is no growth.
    lately = [s.consumers[each.name].backlog + s.outbox for s in known if _age(now, s.at) < 60]
    is_shrinking = backlog + now.status.outbox.due < max(lately, default=0)
    is_shrinking |= bool(each.rates and each.rates.growth < 0)
    if age > patience and (not is_shrinking or (age > TOO_OLD_SECONDS and not is_limited)):
        trend = ", and is not shrinking" * (bool(lately) and not is_shrinking)
        message = f"The backlog of {each.name}, {backlog:,}, is {span(age)} old{trend}."
        yield concern("backlog_growing", message, _ago(now, age), each.name)


def _age(now: Figures, moment: datetime) -> float:
    return (now.status.at - moment).total_seconds()


def _ago(now: Figures, seconds: float) -> datetime:
    return now.status.at - timedelta(seconds=seconds)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
