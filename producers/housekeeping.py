"""Housekeeping for the built-in consumers. An app pays only for those that it has."""

from collections.abc import Awaitable, Callable, Mapping
from datetime import datetime, timedelta
from importlib import import_module

from fanline import Consumer, JobRun
from fanline.postgres.database import Connection
from fanline.store.expiry import Expiry, Step, deleting

_PUSH_DELIVERIES = """
    DELETE FROM fanline.push_deliveries WHERE ctid = ANY(ARRAY(
        SELECT ctid FROM fanline.push_deliveries WHERE planned_at < %(cutoff)s
        ORDER BY planned_at LIMIT %(rows)s FOR UPDATE SKIP LOCKED))
"""
_AUTHOR_HOURS = "SELECT FROM fanline.expire_author_hours(%(cutoff)s, %(rows)s)"
_HOURLY_TOTALS = "SELECT FROM fanline.expire_hourly_totals(%(cutoff)s, %(rows)s)"
_IDEMPOTENCY_KEYS = """
    SELECT FROM generate_series(1, fanline.expire_idempotency_keys(now() - %(cutoff)s, %(rows)s))
"""
_KEEP_HOURS = timedelta(days=5 * 366)

author_hours = deleting(_AUTHOR_HOURS, keep_at_least=_KEEP_HOURS)
hourly_totals = deleting(_HOURLY_TOTALS, keep_at_least=_KEEP_HOURS)


def expiries(consumers: Mapping[str, Consumer]) -> dict[str, Expiry]:
    tables = {"idempotency_keys": deleting(_IDEMPOTENCY_KEYS), "uncounted_follows": _count_follows}
    if has(consumers, "push"):
        tables["push_deliveries"] = push_deliveries()
    if has(consumers, "analytics"):  # Last, since counting waits until their step commits.
        tables |= {"author_hours": author_hours, "hourly_totals": hourly_totals}
    return tables


def jobs(
    consumers: Mapping[str, Consumer],
) -> dict[str, tuple[str, Callable[..., Awaitable[None]]]]:
    trim = {"housekeeping.trim": ("43 3 * * *", trim_timelines)}
    return {**trim} if has(consumers, "timeline") else {}


async def _count_follows(db: Connection, _cutoff: datetime, _after: object) -> Step:
    """Counts the follows that a killed import has left uncounted."""
    [(counted,)] = await (await db.execute("SELECT fanline.count_uncounted_follows()")).fetchall()
    return Step(int(counted), resume=counted or None)


def has(app: Mapping[str, Consumer], name: str) -> bool:
    """Whether the app has this built-in consumer, and not one of its own by the same name."""
    return name in app and app[name] is getattr(import_module(f"fanline.consumers.{name}"), name)


def push_deliveries() -> Expiry:
    from fanline.consumers.push.settings import PushSettings

    # Past that age nothing is sent, so not even a pending row is missed.
    sendable = timedelta(seconds=PushSettings.load().push_max_age)
    return deleting(_PUSH_DELIVERIES, keep_at_least=sendable)


async def trim_timelines(run: JobRun, db: Connection) -> None:
    from fanline.consumers.timeline.trim import trim_step

    so_far = run.checkpoint or {"after": None, "removed": 0}
    step = await trim_step(db, so_far["after"])
    run.checkpoint = {"after": step.resume_after, "removed": so_far["removed"] + step.removed}
    if step.resume_after is not None:
        run.continue_with(run.checkpoint)
