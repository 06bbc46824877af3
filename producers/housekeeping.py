"""The post service's retention rules and housekeeping job."""

from collections.abc import Awaitable, Callable
from datetime import datetime, timedelta
from importlib import import_module

from fanline import JobRun
from fanline.apps import Consumers
from fanline.postgres.database import Connection
from fanline.postgres.queries import fetch_value
from fanline.store.expiry import Expiry, Step, deleting

_IDEMPOTENCY_KEYS = """
    SELECT FROM generate_series(1, fanline.expire_idempotency_keys(now() - %(cutoff)s, %(rows)s))
"""
_KEEP_HOURS = timedelta(days=5 * 366)


def expiries(consumers: Consumers) -> dict[str, Expiry]:
    """A consumer's code is loaded, and its tables expire, only where FANLINE_APP has it."""
    tables = {"idempotency_keys": deleting(_IDEMPOTENCY_KEYS), "uncounted_follows": _count_follows}
    if _has(consumers, "push"):
        from fanline.consumers.push.deliveries import EXPIRE
        from fanline.consumers.push.settings import PushSettings

        # Past that age nothing is sent, so not even a pending row is missed.
        sendable = timedelta(seconds=PushSettings.load().push_max_age)
        tables["push_deliveries"] = deleting(EXPIRE, keep_at_least=sendable)
    if _has(consumers, "analytics"):  # Last, since counting waits until their step commits.
        for table in ("author_hours", "hourly_totals"):
            statement = f"SELECT FROM fanline.expire_{table}(%(cutoff)s, %(rows)s)"
            tables[table] = deleting(statement, keep_at_least=_KEEP_HOURS)
    return tables


def jobs(consumers: Consumers) -> dict[str, tuple[str, Callable[..., Awaitable[None]]]]:
    return {"housekeeping.trim": ("43 3 * * *", _trim)} if _has(consumers, "timeline") else {}


def _has(consumers: Consumers, name: str) -> bool:
    """Whether they include this built-in consumer, and not a user's own of the same name."""
    module = f"fanline.consumers.{name}"
    return name in consumers and consumers[name] is getattr(import_module(module), name)


async def _count_follows(db: Connection, _cutoff: datetime, _after: object) -> Step:
    """Counts the follows that a killed import has left uncounted."""
    counted = await fetch_value(db, "SELECT fanline.count_uncounted_follows()")
    return Step(int(counted), resume=counted or None)


async def _trim(run: JobRun, db: Connection) -> None:
    from fanline.consumers.timeline.trim import trim_step

    so_far = run.checkpoint or {"after": None, "removed": 0}
    step = await trim_step(db, so_far["after"])
    run.checkpoint = {"after": step.resume_after, "removed": so_far["removed"] + step.removed}
    if step.resume_after is not None:
        run.continue_with(run.checkpoint)
