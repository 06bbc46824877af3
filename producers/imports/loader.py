"""Writes a file's batches to PostgreSQL, one transaction each, and accounts for every row."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psycopg

from fanline.errors import FanlineError, UsageError
from fanline.postgres.database import Connection, is_away
from fanline.postgres.queries import fetch, read_committed
from fanline.producers.imports.kinds import FOLLOWS, KINDS, Kind
from fanline.producers.imports.reader import Batch, Options, Reader, Rejection, Row
from fanline.text import one_line

REJECTIONS_KEPT = 20
_LARGE_IMPORT = 10_000
_MOST_UNCOUNTED = 5_000_000
_TRIES_AT_DEADLOCK = 5

# ON COMMIT DROP leaves no session state behind, which PgBouncer's transaction mode requires.
_CREATE_STAGING = "CREATE TEMPORARY TABLE import_staging (line bigint, {columns}) ON COMMIT DROP"
# Duplicates are only counted, so that a repeated import sends next to nothing back.
_IMPORT_STAGED = """
    SELECT verdict, count(*),
           array_agg(staged.lines[row_number]) FILTER (WHERE verdict <> 'duplicate')
    FROM (SELECT array_agg(line) AS lines, {arrays} FROM pg_temp.import_staging) AS staged,
         fanline.import_{kind}({arguments})
    GROUP BY verdict
"""


@dataclass
class Summary:
    """`rows` is the sum of the four counts after it."""

    rows: int = 0
    imported: int = 0
    duplicates: int = 0
    self_follows: int = 0
    rejected: int = 0
    rejections: list[Rejection] = field(default_factory=list)
    """The first ones only."""
    columns: dict[str, str] = field(default_factory=dict)
    """For each field that was read, the column that it came from."""

    def add(self, batch: Batch, verdicts: list[Any]) -> None:
        """Takes the rows of `_IMPORT_STAGED`, and adds the refused to the batch's rejections."""
        duplicates = sum(count for verdict, count, _ in verdicts if verdict == "duplicate")
        refused = [Rejection(n, verdict) for verdict, _, lines in verdicts for n in lines or ()]
        batch.rejections = sorted(batch.rejections + refused)
        self.imported += len(batch.rows) - duplicates - len(refused)
        self.duplicates += duplicates
        self.self_follows += batch.self_follows
        self.rejected += len(batch.rejections)
        self.rejections += batch.rejections[: REJECTIONS_KEPT - len(self.rejections)]
        self.rows = self.imported + self.duplicates + self.self_follows + self.rejected


class ImportStopped(FanlineError):
    """The import did not reach the file's end. `summary` counts what was committed."""

    def __init__(self, cause: str, summary: Summary, last_line: int) -> None:
        read = f"Of the {summary.rows:,} rows up to line {last_line:,}"
        done = f"{read}, {summary.imported:,} were" if summary.rows else "Nothing was"
        super().__init__(f"{cause}\n{done} imported. Repeating the import is safe.")
        self.summary = summary


async def import_file(
    db: Connection,
    kind: str,
    path: str | Path,
    options: Options | None = None,
    *,
    on_progress: Callable[[int, int | None], None] | None = None,
    on_rejections: Callable[[Sequence[Rejection]], None] | None = None,
) -> Summary:
    """Imports follows, posts, blocks, mutes, users or devices from a path, or `-`.

    After each commit, `on_progress` gets the rows so far and an estimate of all of them (None for
    a pipe), and `on_rejections` gets that batch's rejections in line order.
    """
    if kind not in KINDS:
        raise UsageError(f"Cannot import {kind}. Choose from {', '.join(KINDS)}.")
    reader = Reader(KINDS[kind], path, options or Options())
    summary, last_line, counted, analyzed = Summary(columns=reader.column_names), 0, 0, 0
    tables = ", ".join(f"fanline.{table}" for table in KINDS[kind].tables)

    async def analyze(if_grown_by: float) -> None:
        nonlocal analyzed
        if summary.imported >= max(_LARGE_IMPORT, analyzed * if_grown_by):
            await db.execute(f"ANALYZE (SKIP_LOCKED) {tables}", prepare=False)
            analyzed = summary.imported

    upcoming = _read_ahead(batches := reader.batches())
    try:
        await _count_follows(db)  # Those of an import that was cut short.
        while batch := await asyncio.wrap_future(upcoming):
            upcoming = _read_ahead(batches)
            summary.add(batch, await _write(db, KINDS[kind], batch.rows))
            last_line = batch.last_line
            if on_rejections and batch.rejections:
                on_rejections(batch.rejections)
            if on_progress:
                total = round(summary.rows / batch.share_read) if batch.share_read else None
                on_progress(summary.rows, total)
            if summary.imported - counted >= _MOST_UNCOUNTED:
                await _count_follows(db)
                counted = summary.imported
            await analyze(if_grown_by=8)  # Plans made for empty tables would slow the rest down.
        await _count_follows(db)
        await analyze(if_grown_by=1.1)
    except FanlineError as error:
        with suppress(psycopg.Error):
            await _count_follows(db)
        raise ImportStopped(str(error), summary, last_line) from error
    except psycopg.Error as error:
        cause = one_line(error.diag.message_primary or error).rstrip(".")
        what = "PostgreSQL went away" if is_away(error) else "PostgreSQL refused a batch"
        raise ImportStopped(f"{what}: {cause}.", summary, last_line) from error
    return summary


async def _write(db: Connection, kind: Kind, rows: list[Row]) -> list[Any]:
    types = {name: sql_type for name, sql_type in kind.fields.items() if sql_type}
    create = _CREATE_STAGING.format(columns=", ".join(map(" ".join, types.items())))
    call = _IMPORT_STAGED.format(
        arrays=", ".join(f"array_agg({name}) AS {name}" for name in types),
        kind=kind.name,
        arguments=", ".join(types) + (", count_later => true" if kind is FOLLOWS else ""),
    )

    async def stage() -> None:
        await db.execute(create, prepare=False)
        async with db.cursor().copy("COPY pg_temp.import_staging FROM STDIN (FORMAT BINARY)") as to:
            to.set_types(["bigint", *types.values()])
            for row in rows:
                await to.write_row(row)

    return await _transact(db, call, stage) if rows else []


async def _count_follows(db: Connection) -> None:
    while await _transact(db, "SELECT fanline.count_uncounted_follows()") == [(True,)]:
        pass


async def _transact(
    db: Connection, query: str, first: Callable[[], Awaitable[None]] | None = None
) -> list[Any]:
    """Tries again after a deadlock: the app may be live, and a batch locks many rows."""
    tries_left = _TRIES_AT_DEADLOCK
    while True:
        try:
            async with read_committed(db):
                if first:
                    await first()
                return await fetch(db, query, prepare=False)
        except psycopg.errors.DeadlockDetected:
            if not (tries_left := tries_left - 1):
                raise


def _read_ahead(batches: Iterator[Batch]) -> Future[Batch | None]:
    """Reads the next batch while PostgreSQL works on this one."""
    upcoming: Future[Batch | None] = Future()
    upcoming.set_running_or_notify_cancel()

    def read() -> None:
        try:
            upcoming.set_result(next(batches, None))
        except Exception as error:
            upcoming.set_exception(error)

    # Not an executor's thread: one that waits on a silent pipe would hold up the exit.
    threading.Thread(target=read, name="import reader", daemon=True).start()
    return upcoming
