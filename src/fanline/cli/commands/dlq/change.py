"""The commands that change letters: replay, discard, purge and edit."""

import asyncio
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

import typer

from fanline import dead_letters
from fanline.cli.commands.dlq.options import Change, StateOption, letters, note_skips, with_call
from fanline.cli.output import confirm, note, print_json, progress, say
from fanline.dead_letters import Replay, ReplayOptions, Selection, count, current_user, moment
from fanline.dead_letters.bodies import MAX_PATCH_BYTES, indented
from fanline.dead_letters.editing import MAX_EDIT_BYTES, Edits, editable_body
from fanline.dead_letters.replay_run import SMALL_SELECTION
from fanline.dead_letters.resolving import pinned_for_purge
from fanline.durations import to_seconds
from fanline.errors import FanlineError, UsageError
from fanline.postgres import database
from fanline.store import consumers

app = typer.Typer()
_SECONDS_BETWEEN_NOTES = 10


@app.command("replay")
@with_call
async def replay(
    call: Change,
    limit: Annotated[int | None, typer.Option(min=1, help="Replay at most so many.")] = None,
    rate: Annotated[float | None, typer.Option(help="At most so many a second.")] = None,
    max_deaths: Annotated[int, typer.Option(min=0, help="Halt when more die again.")] = 0,
    wait: Annotated[bool, typer.Option(help="--no-wait queues all, with no trial or halt.")] = True,
    patience: Annotated[str, typer.Option(help="Stop when nothing moves for so long.")] = "5m",
    to: Annotated[str | None, typer.Option(help="The queue for letters that name none.")] = None,
    watch: Annotated[str, typer.Option(help="How soon a foreign message would die again.")] = "2s",
) -> None:
    """Send open letters to their consumer again. Tries a few first, and halts if any dies again."""
    options = ReplayOptions(
        limit, rate, max_deaths, wait, _seconds("--patience", patience), call.dry_run, call.why,
        to, _seconds("--watch", watch),
    )  # fmt: skip
    selection = await call.pin("open")
    if sys.stdin.isatty() and not (call.yes or call.dry_run):
        total = min(await count(call.db, selection), limit or sys.maxsize)
        confirm(f"Replay {letters(total)}?", total <= SMALL_SELECTION)
    cancel, next_note = asyncio.Event(), time.monotonic() + 2
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, cancel.set)

    def show(so_far: Replay) -> None:
        nonlocal next_note
        finished = so_far.replayed - (so_far.waiting if wait else 0)
        report(finished, min(so_far.selected - so_far.skipped, limit or sys.maxsize))
        if so_far.why and so_far.outcome == "running" and time.monotonic() > next_note:
            next_note = time.monotonic() + _SECONDS_BETWEEN_NOTES
            note(f"{so_far.why} {so_far.tally()}")

    with progress("Replaying") as report:
        result = await dead_letters.replay(
            call.settings, selection, options, actor=current_user(), progress=show, cancel=cancel
        )
    if call.as_json:
        print_json(result)
    else:
        say(result.summary, "red" if result.verdict == "failed" else "")
    note_skips(result)
    _explain_ending(result)
    if selection.is_named and result.skipped:
        raise typer.Exit(1)


def _seconds(option: str, given: str) -> float:
    try:
        return to_seconds(given)
    except ValueError as error:
        raise UsageError(f"{option}: {error}") from None


def _explain_ending(result: Replay) -> None:
    match result.outcome:
        case "queued" if not result.waiting:
            note(f"{result.why} Returned messages wait in their queue for a consumer.".strip())
        case "queued":
            note(f"{result.why} What waits is safely queued, and will be handled.".strip())
        case "halted":
            raise FanlineError(
                f"Halted: {result.why} See `fanline dlq show {result.died_ids[0]}`. Mend the cause "
                "and replay again, or allow some deaths with --max-deaths."
            )
        case "stalled":
            raise FanlineError(
                f"Stopped: {result.why} The other letters stay open. Replay again when events "
                "flow, or queue them unwatched with --no-wait."
            )
        case "cancelled":
            raise FanlineError("Interrupted. Run it again to replay the letters that are left.")


@app.command("discard")
@with_call
async def discard(call: Change) -> None:
    """Give up on open letters for good. The consumer will skip these events if they come again."""
    question = "Discard {}? Their events will never be handled."
    await _count_ask_act(call, dead_letters.discard, await call.pin("open"), question, "discarded")


@app.command("purge")
@with_call
async def purge(
    call: Change,
    state: StateOption = None,
    older_than: Annotated[str | None, typer.Option(help="Resolved before: 14d, or a time.")] = None,
) -> None:
    """Delete resolved letters. Open ones are never deleted."""
    before = None if older_than is None else moment(older_than)
    matching = await call.select(state or "any", required=not (before or state))
    selection = await pinned_for_purge(call.db, replace(matching, resolved_before=before))
    question = "Delete {}, with bodies and errors?"
    await _count_ask_act(call, dead_letters.purge, selection, question, "purged")
    if matching.is_named and (kept := await count(call.db, replace(matching, state="open"))):
        note(f"Kept {letters(kept)}: an open letter must be replayed or discarded first.")


async def _count_ask_act(
    call: Change, act: Callable[..., Awaitable[int]], selection: Selection, question: str, done: str
) -> None:
    total = await act(call.db, selection, **call.options | {"dry_run": True})
    if total and not call.dry_run:
        confirm(question.format(letters(total)), call.yes)
        with progress(done.capitalize()) as report:
            options = call.options | {"progress": lambda so_far: report(so_far, total)}
            total = await act(call.db, selection, **options)
    if call.as_json:
        print_json({done: total, "dry_run": call.dry_run})
    else:
        say(f"{f'Would {act.__name__}' if call.dry_run else done.capitalize()} {letters(total)}.")


@app.command("edit")
@with_call
async def edit(
    call: Change,
    patch: Annotated[str | None, typer.Option(help="A JSON patch: its text, a file, or -.")] = None,
    file: Annotated[str | None, typer.Option(help="One letter's new body: a file, or -.")] = None,
    restore: Annotated[bool, typer.Option("--restore", help="Undo one letter's edits.")] = False,
) -> None:
    """Change one body in $EDITOR, or many with --patch. The original is kept."""
    if (patch is not None) + (file is not None) + restore > 1:
        raise UsageError("Give only one of --patch, --file and --restore.")
    db, selection = call.db, await call.pin()
    if patch is not None:
        result = await _patch(call, selection, patch)
    elif len(found := await dead_letters.page(db, selection, limit=2)) != 1:
        raise UsageError("Give the id of one letter, or change many with --patch.")
    elif restore:
        result = await dead_letters.restore(db, found[0].id, **call.options)
    elif file is not None:
        body = _read(file, MAX_EDIT_BYTES)
        result = await dead_letters.edit(db, found[0].id, body, **call.options)
    else:
        result = await _in_editor(call, found[0].id)

    if call.as_json:
        print_json(asdict(result) | {"dry_run": call.dry_run})
    else:
        for preview in result.previews if call.dry_run else ():
            say(f"Letter {preview['id']}", "bold")
            say(preview["diff"] + "\n")
        unchanged = f", {result.unchanged:,} unchanged" if result.unchanged else ""
        say(f"{'Would edit' if call.dry_run else 'Edited'} {letters(result.edited)}{unchanged}.")
    note_skips(result)
    if result.skipped and not (result.edited or result.unchanged):
        raise typer.Exit(1)


async def _patch(call: Change, selection: Selection, given: str) -> Edits:
    inline = given.lstrip().startswith(("[", "{"))
    document = os.fsencode(given) if inline else _read(given, MAX_PATCH_BYTES)
    total = await count(call.db, selection)
    if total > 1 and sys.stdin.isatty() and not call.dry_run:
        confirm(f"Patch {letters(total)}?", call.yes)
    with progress("Patching") as report:
        options = call.options | {"progress": lambda done: report(done, total)}
        return await dead_letters.patch(call.db, selection, document, **options)


async def _in_editor(call: Change, letter_id: int) -> Edits:
    body, result = await editable_body(call.db, letter_id), Edits(unchanged=1)
    editor = os.environ.get("VISUAL") or os.environ.get("EDITOR") or (sys.stdin.isatty() and "vi")
    if not editor:
        raise UsageError("There is no editor. Set EDITOR, or use --file or --patch.")
    descriptor, path = tempfile.mkstemp(".json", f"fanline-letter-{letter_id}-")
    with os.fdopen(descriptor, "wb") as file:
        file.write(shown := indented((await consumers.masks(call.db)).in_body(body)))
    try:
        # Through the shell, as git does it: the variable may hold arguments.
        subprocess.run(f"{editor} {shlex.quote(path)}", shell=True, check=True)
        if (new := _read(path, MAX_EDIT_BYTES)) != shown:
            # A connection of its own, since the first may not have outlasted the editing.
            async with database.connection(call.settings) as db:
                result = await dead_letters.edit(db, letter_id, new, based_on=body, **call.options)
    except (FanlineError, subprocess.CalledProcessError) as error:
        cause = error if isinstance(error, FanlineError) else f"The editor `{editor}` failed."
        raise FanlineError(
            f"Nothing was changed. {cause} Your text is kept: mend it, then run "
            f"`fanline dlq edit {letter_id} --file {path}`."
        ) from error
    Path(path).unlink()
    return result


def _read(name: str, limit: int) -> bytes:
    """One byte more than the limit, so that whoever checks it can tell."""
    try:
        with sys.stdin.buffer if name == "-" else Path(name).open("rb") as source:
            return source.read(limit + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {name:.200}: {error.strerror}. Check the path.") from error
