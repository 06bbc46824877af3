"""The commands that only read."""

import sys
from contextlib import aclosing, nullcontext
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import msgspec
import typer

from fanline.cli.commands.dlq.selecting import Picks, StateOption, caught_up, letters, picking
from fanline.cli.output import (
    AsJson,
    cell,
    note,
    precise_time,
    print_json,
    print_table,
    printable_json,
    progress,
    say,
)
from fanline.errors import FanlineError, UsageError
from fanline.producers.ids import MAX_ID
from fanline.text import one_line, printable

if TYPE_CHECKING:
    from fanline.dead_letters import Details, Letter

app = typer.Typer()
_SCREENFUL = 50
_SHOWN_BODY_BYTES = 16 * 1024
_COLUMNS = ("id", "dead at", "state", "consumer", "type", "event", "reason", "attempts", "error")


@app.command("list")
@picking
async def list_letters(
    picks: Picks,
    state: StateOption = None,
    limit: Annotated[
        int | None, typer.Option(min=1, help=f"At most so many; {_SCREENFUL} for a table.")
    ] = None,
    before: Annotated[
        int | None, typer.Option(min=0, max=MAX_ID, help="The next page: ids below this one.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List dead letters, newest first. Open ones, unless you give ids or --state."""
    from fanline.dead_letters import page, pages

    if limit is None and not (as_json or picks.everything):
        limit = _SCREENFUL
    async with picks.chosen(state) as (_, db, selection):
        last = None
        async for found in pages(db, selection, limit=limit, before=before):
            if as_json:
                rows = printable_json(msgspec.json.encode(found).decode())[1:-1]
                print("[" if last is None else ",", rows, sep="", end="")
            else:
                _print_letters(found, heading=last is None)
            last = found[-1].id
        if as_json:
            print("[]" if last is None else "]")
        elif last is None:
            say("No dead letters match." if selection.is_narrowed or state else "No open letters.")
        elif limit and await page(db, selection, limit=1, before=last):
            note(f"There are more. Add --before {last} or --all, or run `fanline dlq groups`.")


def _print_letters(found: "list[Letter]", *, heading: bool) -> None:
    rows = [
        (str(x.id), x.dead_at, x.state, x.consumer, x.event_type, x.event_id, x.reason, x.attempts,
         one_line(f"{x.error_type}: {x.error}", 100))
        for x in found
    ]  # fmt: skip
    if heading and len(rows) <= 10 * _SCREENFUL:
        print_table(_COLUMNS, rows)
        return
    # Laying out a table takes a millisecond a row.
    for row in [_COLUMNS, *rows] if heading else rows:
        print(*(" ".join(cell(value).plain.split()) for value in row), sep="\t")


@app.command("groups")
@picking
async def list_groups(
    picks: Picks,
    state: StateOption = None,
    limit: Annotated[int, typer.Option(min=1, max=5000, help="The largest so many.")] = 100,
    as_json: AsJson = False,
) -> None:
    """Cluster dead letters by consumer, error type and the place in the code."""
    from fanline.dead_letters import groups

    async with picks.chosen(state) as (_, db, selection):
        found = await groups(db, selection, limit=limit)
    if as_json:
        print_json(found)
        return
    for group in found:
        say(f"{group.group}  {letters(group.count)}  {group.consumer or 'no consumer'}", "bold")
        say(f"  {one_line(f'{group.error_type}: {group.error}', 200)}", "red")
        if group.place:
            say(f"  at {group.place}")
        times = f"first {cell(group.first_at)}, last {cell(group.last_at)}"
        say(f"  {times}; example: fanline dlq show {group.example_id}\n")
    if not found:
        say("No dead letters match." if selection.is_narrowed or state else "No open letters.")
    elif len(found) == limit:
        note(f"These are the {limit:,} largest. Raise --limit to see any others.")


@app.command("show")
@picking
async def show(
    picks: Picks,
    state: StateOption = None,
    body: Annotated[bool, typer.Option("--body", help="Only the body's exact bytes.")] = False,
    original: Annotated[bool, typer.Option("--original", help="The same, before edits.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show a letter's error, traceback, attempts, headers and body, and who did what to it."""
    from fanline.dead_letters import body_chunks, count, details, snapshot
    from fanline.dead_letters.export import as_json as in_json

    async with picks.chosen(state, required=True) as (_, db, selection), snapshot(db):
        total = await count(db, selection)
        if (body or original) and total != 1:
            raise UsageError(f"That selects {letters(total)}. Give the id of one to get its body.")
        single = total == len(selection.ids) == 1 and not selection.event_ids
        if not (total or as_json):
            say("No dead letters match.")
        separator = "" if single else "["
        async for letter in details(db, selection):
            if body or original:
                async for chunk in body_chunks(db, letter, original=original):
                    _write_body(chunk)
            elif as_json:
                print(separator, end="")
                separator = ","
                async for piece in in_json(db, letter):
                    print(printable_json(piece.decode()), end="")
            else:
                _print_details(letter)
        if as_json and not (body or original):
            print("" if single else "]" if total else "[]")


def _write_body(chunk: bytes) -> None:
    if sys.stdout.isatty():
        print(printable(chunk.decode(errors="backslashreplace")), end="")
    else:
        sys.stdout.buffer.write(chunk)


def _print_details(letter: "Details") -> None:
    from fanline.dead_letters.bodies import indented

    say(f"Letter {letter.id}: {letter.state}", "bold")
    facts = {
        "consumer": letter.consumer and letter.consumer + (" (vip lane)" if letter.vip else ""),
        "event": letter.event_id,
        "type": letter.event_type,
        "reason": letter.reason,
        "attempts": letter.attempts,
        "dead at": letter.dead_at,
        "first died": letter.first_dead_at if letter.replays else None,
        "replays": letter.replays,
        "done at": letter.done_at,
        "group": letter.group,
        "place": letter.place,
        "error": f"{letter.error_type}: {letter.error}",
        "to replay": letter.flaw and f"edit it first. {letter.flaw}",
    }
    for name, value in facts.items():
        if value:
            say(f"  {name:<11}{cell(value).plain}".replace("\n", "\n" + " " * 13))
    _section("Traceback", letter.traceback.splitlines())
    history, actions, headers, properties = (
        msgspec.json.decode(raw)
        for raw in (letter.history, letter.actions, letter.headers, letter.properties)
    )
    _section("Attempts", [f"{x['attempt']:>2}  {_time(x['at'])}  {x['error']}" for x in history])
    _section(
        "Actions",
        [f"{_time(x['at'])}  {x['action']} by {x['actor']}  {x['note']}" for x in actions],
    )
    _section("Headers", [one_line(f"{name}: {value}", 500) for name, value in headers.items()])
    _section("Properties", [one_line(f"{name}: {value}") for name, value in properties.items()])
    lines = indented(letter.head[:_SHOWN_BODY_BYTES]).decode(errors="backslashreplace").split("\n")
    if letter.body_bytes > _SHOWN_BODY_BYTES:
        lines.append(f"… [cut] `fanline dlq show {letter.id} --body` gives all of it.")
    edited = "" if letter.original_body_bytes is None else ", edited; see --original"
    _section(f"Body ({letter.body_bytes:,} bytes{edited})", lines)


def _time(written: str) -> str:
    return precise_time(datetime.fromisoformat(written))


def _section(title: str, lines: list[str]) -> None:
    if lines:
        say(f"\n{title}", "bold")
        say("\n".join(f"  {line}".rstrip() for line in lines))


@app.command("export")
@picking
async def export_letters(
    picks: Picks,
    state: StateOption = None,
    form: Annotated[
        Literal["jsonl", "csv"] | None,
        typer.Option("--format", help="JSON Lines, unless the output's name ends in .csv."),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A file instead of standard output.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="The same as --format jsonl.")] = False,
) -> None:
    """Write dead letters out, oldest first: JSON Lines lose nothing, CSV suits a spreadsheet."""
    from fanline.dead_letters import current_user, export

    form = form or ("csv" if output and output.suffix == ".csv" and not as_json else "jsonl")
    on_terminal = output is None and sys.stdout.isatty()
    async with picks.chosen(state) as (_, db, selection):
        try:
            with (
                output.open("wb") if output else nullcontext(sys.stdout.buffer) as file,
                nullcontext(None) if on_terminal else progress("Exporting") as report,
            ):
                pieces = export(db, selection, form, actor=current_user(), progress=report)
                async with aclosing(pieces):
                    async for piece in pieces:
                        file.write(_for_terminal(piece) if on_terminal else piece)
        except BrokenPipeError:
            raise
        except OSError as error:
            raise FanlineError(
                f"Cannot write {output or 'the export'}: {error.strerror}. Choose another --output."
            ) from error


def _for_terminal(piece: bytes) -> bytes:
    return "\n".join(map(printable_json, piece.decode().replace("\r", "").split("\n"))).encode()


@app.command()
def history(
    limit: Annotated[int, typer.Option(min=1, max=5000, help="At most so many.")] = _SCREENFUL,
    as_json: AsJson = False,
) -> None:
    """Who replayed, edited, discarded, purged or exported what, newest first."""
    from fanline.cli.running import run
    from fanline.dead_letters import RecordedAction, recent_actions

    async def read() -> list[RecordedAction]:
        async with caught_up() as (_, db):
            return await recent_actions(db, limit=limit)

    actions = run(read())
    if as_json:
        print_json(actions)
    else:
        print_table(
            ("at", "who", "action", "letters", "selection", "note"),
            [(x.at, x.actor, x.action, x.letters, x.selection, x.note) for x in actions],
        )
