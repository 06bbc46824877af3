"""Writes a file's batches to PostgreSQL, one transaction each, and accounts for every row."""

import asyncio
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psycopg
import tenacity
from psycopg import sql

from fanline.errors import FanlineError, UsageError
from fanline.postgres.database import Connection, is_away
from fanline.producers.imports.kinds import KINDS, Kind
from fanline.producers.imports.problems import Rejection
from fanline.producers.imports.reader import Batch, Options, Reader
from fanline.text import one_line

REJECTIONS_KEPT = 20
_LARGE_IMPORT = 10_000
_MOST_UNCOUNTED = 5_000_000

# ON COMMIT DROP leaves no session state behind, which PgBouncer's transaction mode requires.
_CREATE_STAGING = sql.SQL("""
    SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
    CREATE TEMPORARY TABLE import_staging (line bigint, {columns}) ON COMMIT DROP
""")
_COPY_TO_STAGING = "COPY pg_temp.import_staging FROM STDIN (FORMAT BINARY)"
# Duplicates are only counted, so that a repeated import sends next to nothing back.
_IMPORT_STAGED = sql.SQL("""
    SELECT verdict, count(*),
           array_agg(staged.lines[row_number]) FILTER (WHERE verdict <> 'duplicate')
    FROM (SELECT array_agg(line) AS lines, {arrays} FROM pg_temp.import_staging) AS staged,
         {function}({arguments})
    GROUP BY verdict
""")
_COUNT_A_PART = "SELECT fanline.count_uncounted_follows()"
_ANALYZE = sql.SQL("ANALYZE (SKIP_LOCKED) {tables}")

# The app may be live, and a batch locks many rows.
_despite_deadlocks = tenacity.retry(
    retry=tenacity.retry_if_exception_type(psycopg.errors.DeadlockDetected),
    stop=tenacity.stop_after_attempt(5),
    reraise=True,
)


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


class ImportStopped(FanlineError):
    """The import did not reach the file's end. `summary` counts what was committed."""

    def __init__(self, cause: str, summary: Summary, last_line: int) -> None:
        done = "Nothing was imported"
        if summary.rows:
            done = (
                f"Of the {summary.rows:,} rows up to line {last_line:,}, "
                f"{summary.imported:,} were imported"
            )
        super().__init__(f"{cause}\n{done}. Repeating the import is safe.")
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
    batches = Reader(KINDS[kind], path, options or Options()).batches()
    staging = _Staging(db, KINDS[kind])
    summary, last_line, counted = Summary(), 0, 0
    upcoming = _read_ahead(batches)
    try:
        await _count_follows(db)  # Those of an import that was cut short.
        while batch := await asyncio.wrap_future(upcoming):
            upcoming = _read_ahead(batches)
            duplicates, refused = await staging.write(batch) if batch.rows else (0, [])
            rejections = sorted(batch.rejections + refused)
            _count(summary, batch, duplicates, rejections)
            last_line = batch.last_line
            if on_rejections and rejections:
                on_rejections(rejections)
            if on_progress:
                total = round(summary.rows / batch.share_read) if batch.share_read else None
                on_progress(summary.rows, total)
            if summary.imported - counted >= _MOST_UNCOUNTED:
                await _count_follows(db)
                counted = summary.imported
            # Plans made for empty tables would slow the later batches down.
            await staging.analyze(summary.imported, if_grown_by=8)
        await _count_follows(db)
        await staging.analyze(summary.imported, if_grown_by=1.1)
    except FanlineError as error:
        with suppress(psycopg.Error):
            await _count_follows(db)
        raise ImportStopped(str(error), summary, last_line) from error
    except psycopg.Error as error:
        cause = one_line(error.diag.message_primary or error).rstrip(".")
        what = "PostgreSQL went away" if is_away(error) else "PostgreSQL refused a batch"
        raise ImportStopped(f"{what}: {cause}.", summary, last_line) from error
    return summary


@_despite_deadlocks
async def _count_follows(db: Connection) -> None:
    """Counts the follows that imports have left uncounted."""
    more = True
    while more:
        async with db.transaction():
            await db.execute("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
            more = await (await db.execute(_COUNT_A_PART)).fetchone() == (True,)


def _count(summary: Summary, batch: Batch, duplicates: int, rejections: list[Rejection]) -> None:
    rows = len(batch.rows) + len(batch.rejections) + batch.self_follows
    summary.rows += rows
    summary.imported += rows - duplicates - batch.self_follows - len(rejections)
    summary.duplicates += duplicates
    summary.self_follows += batch.self_follows
    summary.rejected += len(rejections)
    summary.rejections += rejections[: REJECTIONS_KEPT - len(summary.rejections)]
    summary.columns = batch.columns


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


class _Staging:
    def __init__(self, db: Connection, kind: Kind) -> None:
        self._db = db
        self._rows_at_analyze = 0
        self._types = ["bigint", *kind.arguments.values()]
        names = [sql.Identifier(name) for name in kind.arguments]
        types = [sql.SQL(type_name) for type_name in kind.arguments.values()]
        comma = sql.SQL(", ")
        self._create = _CREATE_STAGING.format(
            columns=comma.join(n + sql.SQL(" ") + t for n, t in zip(names, types, strict=True))
        )
        self._import = _IMPORT_STAGED.format(
            arrays=comma.join(sql.SQL("array_agg({0}) AS {0}").format(name) for name in names),
            function=sql.Identifier("fanline", f"import_{kind.name}"),
            arguments=comma.join(
                [sql.SQL("staged.") + name for name in names]
                + [sql.SQL("count_later => true")] * kind.counts_later
            ),
        )
        self._analyze = _ANALYZE.format(
            tables=comma.join(sql.Identifier("fanline", table) for table in kind.tables)
        )

    @_despite_deadlocks
    async def write(self, batch: Batch) -> tuple[int, list[Rejection]]:
        """Returns how many rows were duplicates, and the rows that were refused."""
        async with self._db.transaction(), self._db.cursor() as cursor:
            await cursor.execute(self._create, prepare=False)
            async with cursor.copy(_COPY_TO_STAGING) as copy:
                copy.set_types(self._types)
                for row in batch.rows:
                    await copy.write_row(row)
            await cursor.execute(self._import, prepare=False)
            verdicts = await cursor.fetchall()
        duplicates = sum(count for verdict, count, _ in verdicts if verdict == "duplicate")
        refused = [Rejection(n, verdict) for verdict, _, lines in verdicts for n in lines or ()]
        return duplicates, refused

    async def analyze(self, imported: int, *, if_grown_by: float) -> None:
        if imported >= max(_LARGE_IMPORT, self._rows_at_analyze * if_grown_by):
            await self._db.execute(self._analyze, prepare=False)
            self._rows_at_analyze = imported
