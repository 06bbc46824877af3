"""The commands that only read."""

import sys
from contextlib import aclosing, nullcontext
from datetime import datetime
from operator import itemgetter
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from fanline.cli import output
from fanline.cli.commands.dlq.options import Call, StateOption, archive_first, letters, with_call
from fanline.cli.output import cell, note, print_json, print_table, printable_json, progress, say
from fanline.cli.running import run_on_database
from fanline.dead_letters import browse, current_user
from fanline.dead_letters.bodies import indented
from fanline.dead_letters.export import Format, as_masked_json, export
from fanline.dead_letters.masked import masked
from fanline.dead_letters.returning import NAMES_NO_QUEUE
from fanline.errors import FanlineError, UsageError
from fanline.event import MAX_BIGINT
from fanline.store import consumers, dead_letter_actions
from fanline.text import one_line, printable

app = typer.Typer()
_SCREENFUL = 50
_SHOWN_BODY_BYTES = 16 * 1024
_COLUMNS = ("id", "dead at", "state", "consumer", "type", "event", "reason", "attempts", "error")
Limit = Annotated[int, typer.Option(min=1, max=browse.MAX_PAGE, help="At most so many.")]


@app.command("list")
@with_call
async def list_letters(
    call: Call,
    state: StateOption = None,
    limit: Annotated[int | None, typer.Option(min=1, help="At most so many.")] = None,
    before: Annotated[int | None, typer.Option(min=0, max=MAX_BIGINT, help="Ids below it.")] = None,
) -> None:
    """List dead letters, newest first. Open ones, unless you give ids or --state."""
    if limit is None and not (call.as_json or call.everything):
        limit = _SCREENFUL
    selection, last = await call.select(state), None
    async for found in browse.pages(call.db, selection, limit=limit, before=before):
        if call.as_json:
            rows = printable_json(msgspec.json.encode(found).decode())[1:-1]
            print("[" if last is None else ",", rows, sep="", end="")
        else:
            _print_letters(found, heading=last is None)
        last = found[-1].id
    if call.as_json:
        print("[]" if last is None else "]")
    elif last is None:
        say("No dead letters match." if selection.is_narrowed or state else "No open letters.")
    elif limit and await browse.page(call.db, selection, limit=1, before=last):
        note(f"There are more. Add --before {last} or --all, or run `fanline dlq groups`.")


def _print_letters(found: list[browse.Letter], *, heading: bool) -> None:
    rows = [
        (str(x.id), x.dead_at, x.state, x.consumer, _kind(x.event_type, x.source, x.task),
         x.event_id, x.reason, x.attempts, one_line(f"{x.error_type}: {x.error}", 100))
        for x in found
    ]  # fmt: skip
    if heading and len(rows) <= 10 * _SCREENFUL:
        print_table(_COLUMNS, rows)
        return
    # Laying out a table takes a millisecond a row.
    for row in [_COLUMNS, *rows] if heading else rows:
        print(*(" ".join(cell(value).plain.split()) for value in row), sep="\t")


def _kind(event_type: str | None, source: str | None, task: str | None = None) -> str:
    return " ".join(filter(None, [event_type, task, source and f"from {source}"]))


@app.command("groups")
@with_call
async def groups(call: Call, state: StateOption = None, limit: Limit = 100) -> None:
    """Cluster dead letters by consumer, error and the place in the code, largest first."""
    selection = await call.select(state)
    found = await browse.groups(call.db, selection, limit=limit)
    if call.as_json:
        print_json(found)
        return
    for group in found:
        whose = [group.consumer, _kind(group.event_type, group.source)]
        title = "  ".join(filter(None, whose)) or "no consumer"
        say(f"{group.group}  {letters(group.count)}  {title}", "bold")
        say(f"  {one_line(f'{group.error_type}: {group.error}', 200)}", "red")
        if group.example_error != group.error:
            say(f"  such as: {one_line(group.example_error, 200)}")
        if group.place:
            say(f"  at {group.place}")
        times = f"first {cell(group.first_at)}, last {cell(group.last_at)}"
        say(f"  {times}; example: fanline dlq show {group.example_id}\n")
    if not found:
        say("No dead letters match." if selection.is_narrowed or state else "No open letters.")
    elif len(found) == limit:
        note(f"These are the {limit:,} largest. Raise --limit to see any others.")


@app.command("show")
@with_call
async def show(
    call: Call,
    state: StateOption = None,
    body: Annotated[bool, typer.Option("--body", help="Only the body's exact bytes.")] = False,
    original: Annotated[bool, typer.Option("--original", help="The same, before edits.")] = False,
) -> None:
    """Show a letter's error, traceback, attempts, headers and body, and who did what to it."""
    db, selection = call.db, await call.select(state, required=True)
    async with browse.snapshot(db):
        total, found = await browse.count(db, selection), browse.details(db, selection)
        masks = await consumers.masks(db)
        if body or original:
            if total != 1:
                raise UsageError(f"That selects {letters(total)}. Give one's id to get its body.")
            [letter] = [letter async for letter in found]
            async for chunk in browse.body_chunks(db, letter, original=original):
                if sys.stdout.isatty():
                    chunk = printable(chunk.decode(errors="backslashreplace")).encode()
                sys.stdout.buffer.write(chunk)
        elif call.as_json:
            single = total == len(selection.ids) == 1 and not selection.event_ids
            separator = "" if single else "["
            async for letter in found:
                print(separator, end="")
                separator = ","
                async for piece in as_masked_json(db, letter, masks):
                    print(printable_json(piece.decode()), end="")
            print("" if single else "]" if total else "[]")
        elif total:
            async for letter in found:
                _print_details(masked(letter, masks).plain())
        else:
            say("No dead letters match.")


def _print_details(letter: browse.Details) -> None:
    say(f"Letter {letter.id}: {letter.state}", "bold")
    facts = {
        "consumer": letter.consumer and letter.consumer + (" (vip lane)" if letter.vip else ""),
        "event": letter.event_id,
        "type": letter.event_type,
        "task": letter.task,
        "source": letter.source,
        "died in": letter.queue,
        "taken from": letter.archived_from,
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
    if letter.foreign and not letter.queue:
        facts["to replay"] = NAMES_NO_QUEUE
    for name, value in facts.items():
        if value:
            say(f"  {name:<11}{cell(value).plain}".replace("\n", "\n" + " " * 13))
    raw = letter.history, letter.actions, letter.headers, letter.properties
    history, actions, headers, properties = map(msgspec.json.decode, raw)
    _section("Traceback", letter.traceback.splitlines())
    _section("Attempts", [f"{x['attempt']:>2}  {_at(x)}  {x['error']}" for x in history])
    _section("Actions", [f"{_at(x)}  {x['action']} by {x['actor']}  {x['note']}" for x in actions])
    _section("Headers", [one_line(f"{name}: {value}", 500) for name, value in headers.items()])
    _section("Properties", [one_line(f"{name}: {value}") for name, value in properties.items()])
    lines = indented(letter.head[:_SHOWN_BODY_BYTES]).decode(errors="backslashreplace").split("\n")
    if letter.body_bytes > _SHOWN_BODY_BYTES:
        lines.append(f"… [cut] `fanline dlq show {letter.id} --body` gives all of it.")
    edited = "" if letter.original_body_bytes is None else ", edited; see --original"
    _section(f"Body ({letter.body_bytes:,} bytes{edited})", lines)


def _at(entry: dict[str, str]) -> str:
    return output.precise_time(datetime.fromisoformat(entry["at"]))


def _section(title: str, lines: list[str]) -> None:
    if lines:
        say(f"\n{title}", "bold")
        say("\n".join(f"  {line}".rstrip() for line in lines))


@app.command("export")
@with_call
async def export_letters(
    call: Call,
    state: StateOption = None,
    form: Annotated[Format | None, typer.Option("--format", help="Else by the file name.")] = None,
    path: Annotated[Path | None, typer.Option("--output", "-o", help="A file to write.")] = None,
) -> None:
    """Write dead letters out, oldest first: JSON Lines lose nothing, CSV suits a spreadsheet."""
    form = form or ("csv" if path and path.suffix == ".csv" and not call.as_json else "jsonl")
    selection, on_terminal = await call.select(state), path is None and sys.stdout.isatty()
    try:
        with (
            path.open("wb") if path else nullcontext(sys.stdout.buffer) as file,
            nullcontext(lambda done: None) if on_terminal else progress("Exporting") as report,
        ):
            pieces = export(call.db, selection, form, actor=current_user(), progress=report)
            async with aclosing(pieces):
                async for piece in pieces:
                    file.write(_for_terminal(piece) if on_terminal else piece)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise FanlineError(
            f"Cannot write {path or 'the export'}: {error.strerror}. Choose another --output."
        ) from error


def _for_terminal(piece: bytes) -> bytes:
    return "\n".join(map(printable_json, piece.decode().replace("\r", "").split("\n"))).encode()


@app.command()
def history(limit: Limit = _SCREENFUL, in_json: output.AsJson = False) -> None:
    """Who replayed, edited, discarded, purged or exported what, newest first."""
    run_on_database(archive_first)
    actions = run_on_database(lambda _, db: dead_letter_actions.recent(db, limit))
    if in_json:
        print_json(actions)
    else:
        rows = map(itemgetter("at", "actor", "action", "letters", "selection", "note"), actions)
        print_table(("at", "who", "action", "letters", "selection", "note"), rows)
