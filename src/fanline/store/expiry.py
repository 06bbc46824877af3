"""The shape of a table's expiry: one bounded step, which housekeeping repeats until it is done.

The statements are unprepared, since a plan made for an empty table would scan a full one.
"""

from collections.abc import Awaitable, Callable
from datetime import datetime, timedelta
from typing import Any, LiteralString, NamedTuple

from fanline.postgres.database import Connection
from fanline.postgres.queries import clock, fetch
from fanline.settings import EnvironmentSettings, Seconds

STEP_ROWS = 10_000


class RetentionSettings(EnvironmentSettings):
    retention: Seconds = 14 * 24 * 3600


def retention_period() -> timedelta:
    return timedelta(seconds=RetentionSettings.load().retention)


class Step(NamedTuple):
    removed: int
    resume: Any = None
    """The next step's `after`, as plain JSON. None when the table is done."""


Expiry = Callable[[Connection, datetime, Any], Awaitable[Step]]
"""Called in a transaction, with the cutoff and `after`: where the last step ended, or None."""


def old_rows(
    table: LiteralString, condition: LiteralString, *, keep_at_least: timedelta = timedelta()
) -> Expiry:
    """Deletes the rows that meet the condition, which may name `%(cutoff)s`."""
    statement = f"""
        DELETE FROM fanline.{table} WHERE ctid = ANY(ARRAY(
            SELECT ctid FROM fanline.{table} WHERE {condition}
            LIMIT %(rows)s FOR UPDATE SKIP LOCKED))
    """
    return deleting(statement, keep_at_least=keep_at_least)


def deleting(statement: LiteralString, *, keep_at_least: timedelta = timedelta()) -> Expiry:
    """For a statement that removes at most `rows` rows older than `cutoff`, and counts them."""

    async def step(db: Connection, cutoff: datetime, _after: Any) -> Step:
        where = {"cutoff": min(cutoff, await clock(db) - keep_at_least), "rows": STEP_ROWS}
        return until_none_left((await db.execute(statement, where, prepare=False)).rowcount)

    return step


def walking(statement: LiteralString, **start: object) -> Expiry:
    """For a table whose old rows may have to stay, so that a step goes on from the last one's key.

    `start` names the key's columns, with values that come before any row. The statement reads
    `rows` rows after that key. It returns how many it removed, and its last key as a JSON array,
    or null at the table's end.
    """

    async def step(db: Connection, cutoff: datetime, after: Any) -> Step:
        key = dict(zip(start, after, strict=True)) if after else start
        where = key | {"cutoff": cutoff, "rows": STEP_ROWS}
        [(removed, last)] = await fetch(db, statement, where, prepare=False)
        return Step(removed, last)

    return step


def until_none_left(removed: int) -> Step:
    return Step(removed, True if removed >= STEP_ROWS else None)
