import csv
import gc
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Option

from fanline.cli.output import AsJson, note, print_json, progress, say
from fanline.cli.running import run_on_database
from fanline.errors import FanlineError, UsageError
from fanline.migrations.runner import require_app
from fanline.postgres.database import Connection
from fanline.producers.app import app as post_service
from fanline.producers.imports import Options, import_file
from fanline.producers.imports.loader import Summary
from fanline.producers.imports.times import DateOrder, find_zone

app = typer.Typer()

_KINDS = {
    "follows": "Import follower_id, followee_id and optionally created_at. "
    "Without a header, the first id follows the second.",
    "posts": "Import id, author_id, body and optionally created_at, and build the timelines.",
    "blocks": "Import blocker_id and blocked_id. Without a header, the first blocks the second.",
    "mutes": "Import muter_id and muted_id. Without a header, the first mutes the second.",
    "users": "Import id, and optionally verified and push.",
    "devices": "Import user_id, provider, address and what the provider needs, such as secret.",
}

_FILE = "CSV, an edge list or JSON Lines, gzipped or not; - is standard input."
_COLUMN = (
    "Take a field from this column, by name or by number from 1. "
    "With nothing after the =, leave an optional field unread. Repeatable."
)
_ENCODING = "Such as cp1252. UTF-8, UTF-16 and UTF-32 are recognised."
_SEPARATOR = "One sign, or tab or space. The usual ones are recognised."
_ORDER = "How to read dates like 01/02/2024."
_TIMEZONE = "For times that name no zone, such as Europe/Berlin or +05:30."
_REJECTIONS = "Write every rejected row's line and reason here, as CSV."


def _import(
    context: typer.Context,
    file: Annotated[str, typer.Argument(metavar="FILE", help=_FILE)],
    column: Annotated[list[str] | None, Option(metavar="FIELD=COLUMN", help=_COLUMN)] = None,
    encoding: Annotated[str | None, Option(help=_ENCODING)] = None,
    separator: Annotated[str | None, Option(help=_SEPARATOR)] = None,
    date_order: Annotated[DateOrder | None, Option(help=_ORDER)] = None,
    timezone: Annotated[str, Option(help=_TIMEZONE)] = "UTC",
    rejections: Annotated[Path | None, Option(metavar="FILE", help=_REJECTIONS)] = None,
    as_json: AsJson = False,
) -> None:
    kind = str(context.info_name)
    options = Options(
        columns=dict(map(_pick, column or ())),
        encoding=encoding,
        separator=separator,
        date_order=date_order,
        timezone=find_zone(timezone),
    )

    async def load(_settings: object, db: Connection) -> Summary:
        await require_app(db, post_service)
        log = _rejection_log(rejections, file) if rejections else None
        with progress(f"Importing {kind}") as bar:
            return await import_file(db, kind, file, options, on_progress=bar, on_rejections=log)

    # A batch is tens of thousands of lists, none of them in a cycle.
    gc.freeze()
    gc.set_threshold(200_000)
    try:
        summary = run_on_database(load)
    except KeyboardInterrupt:
        note("Interrupted. The finished batches stay, and repeating the import is safe.")
        raise
    if as_json:
        print_json(asdict(summary) | {"rejections": [r._asdict() for r in summary.rejections]})
    else:
        _print_summary(kind, summary, rejections)


for _kind, _help in _KINDS.items():
    app.command(_kind, help=_help)(_import)


def _pick(given: str) -> tuple[str, str]:
    field, equals, column = given.partition("=")
    if not equals:
        raise UsageError(f"--column takes FIELD=COLUMN, as in follower_id=2, and not {given}.")
    return field, column


def _rejection_log(path: Path, source: str) -> Callable[[Sequence[Sequence[object]]], None]:
    with suppress(OSError):  # One of the two doesn't exist.
        if path.samefile("/dev/stdin" if source == "-" else source):
            raise UsageError("--rejections would overwrite the file to import. Name another.")

    def write(rows: Sequence[Sequence[object]], mode: Literal["w", "a"] = "a") -> None:
        try:
            with path.open(mode, encoding="utf-8", newline="") as log:
                csv.writer(log, lineterminator="\n").writerows(rows)
        except OSError as error:
            raise FanlineError(f"Cannot write --rejections {path}: {error.strerror}.") from error

    write([("line", "reason")], "w")
    return write


def _print_summary(kind: str, summary: Summary, log: Path | None) -> None:
    counts = [f"{summary.imported:,} imported", f"{summary.duplicates:,} duplicates"]
    if kind == "follows":
        counts.append(f"{summary.self_follows:,} self-follows dropped")
    say(f"{summary.rows:,} rows: {', '.join(counts)}, {summary.rejected:,} rejected.")
    sources = (f"{field} from {column}" for field, column in summary.columns.items())
    say(f"Read {', '.join(sources)}.", "dim")
    for line, reason in summary.rejections:
        say(f"line {line}: {reason}", "yellow")
    if more := summary.rejected - len(summary.rejections):
        where = f"{log} lists" if log else "--rejections FILE would list"
        say(f"And {more:,} more; {where} them all.", "yellow")
