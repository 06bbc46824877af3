"""How commands print and ask. Results go to standard output, all else to standard error."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Annotated

import msgspec
import typer
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from fanline.errors import FanlineError, UsageError
from fanline.text import printable, without_passwords

AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]

# Markup is off because much of what is printed was written by somebody else.
stdout = Console(markup=False, emoji=False, highlight=False)
stderr = Console(markup=False, emoji=False, highlight=False, stderr=True)
_SECONDS_BETWEEN_PROGRESS_LINES = 5


def say(text: str, style: str = "") -> None:
    stdout.print(printable(text), style=style, soft_wrap=True)


def note(text: str) -> None:
    stderr.print(printable(text), style="dim", soft_wrap=True)


def complain(text: str) -> None:
    stderr.print("fanline: " + printable(without_passwords(text)), style="red", soft_wrap=True)


def print_json(result: object) -> None:
    print(printable_json(msgspec.json.encode(result, enc_hook=str).decode()))


def printable_json(text: str) -> str:
    """JSON escapes the low control characters itself; this escapes the rest in its syntax."""
    if text.isascii() and "\x7f" not in text:
        return text
    return "".join(c if printable(c) == c else f"\\u{ord(c):04x}" for c in text)


def cell(value: object) -> Text:
    match value:
        case Text():
            return value
        case None:
            return Text("")
        case bool():
            return Text("yes" if value else "no")
        case int():
            return Text(f"{value:,}", justify="right")
        case datetime():
            return Text(f"{value.astimezone(UTC):%Y-%m-%d %H:%M:%S}Z")
        case _:
            return Text(printable(str(value)))


def precise_time(at: datetime) -> str:
    """With milliseconds, which `cell` leaves out."""
    return at.astimezone(UTC).isoformat(" ", "milliseconds").replace("+00:00", "Z")


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """Integers are shown as counts, so pass an id as text."""
    cells = [[cell(value) for value in row] for row in rows]
    shown = Table(box=None, header_style="bold", pad_edge=False)
    for position, column in enumerate(columns):
        counts = any(row[position].justify == "right" for row in cells)
        shown.add_column(column, overflow="fold", justify="right" if counts else "left")
    for row in cells:
        shown.add_row(*row)
    return shown


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print_unwrapped(table(columns, rows))


def print_unwrapped(shown: RenderableType) -> None:
    if not stdout.is_terminal:
        stdout.width = 10_000  # One row a line, for grep.
    stdout.print(shown)


def confirm(question: str, yes: bool) -> None:
    if yes:
        return
    if not sys.stdin.isatty():
        raise UsageError(f"{question} There is no terminal to ask on, so pass --yes.")
    if not typer.confirm(printable(question), err=True):
        raise FanlineError("Nothing was changed.")


@contextmanager
def progress(label: str) -> Iterator[Callable[..., None]]:
    """Yields `report(done, total)`: a bar on a terminal, and an occasional line elsewhere."""
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=stderr, transient=True, disable=not stderr.is_terminal) as bar:
        task = bar.add_task(label, total=None)
        last_line = bar.get_time()

        def report(done: int, total: int | None = None, /) -> None:
            nonlocal last_line
            bar.update(task, completed=done, total=total)
            if bar.disable and bar.get_time() - last_line >= _SECONDS_BETWEEN_PROGRESS_LINES:
                last_line = bar.get_time()
                note(f"{label}: {done:,}" + (f" of {total:,}" if total else ""))

        yield report
