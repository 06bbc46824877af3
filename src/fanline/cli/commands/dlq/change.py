"""The commands that resolve or delete letters."""

import asyncio
import signal
import sys
import time
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from fanline.cli.commands.dlq.selecting import (
    DryRun,
    Note,
    Picks,
    StateOption,
    letters,
    note_skips,
    picking,
)
from fanline.cli.output import AsJson, Yes, confirm, note, print_json, progress, say
from fanline.durations import to_seconds
from fanline.errors import FanlineError, UsageError

if TYPE_CHECKING:
    from fanline.dead_letters import Replay

app = typer.Typer()
_SECONDS_BETWEEN_NOTES = 10


@app.command("replay")
@picking
async def replay_letters(
    picks: Picks,
    limit: Annotated[int | None, typer.Option(min=1, help="Replay at most so many.")] = None,
    rate: Annotated[float | None, typer.Option(help="At most so many a second.")] = None,
    max_deaths: Annotated[int, typer.Option(min=0, help="Halt when more die again.")] = 0,
    wait: Annotated[
        bool, typer.Option(help="--no-wait queues them all, with no trial and no halt.")
    ] = True,
    patience: Annotated[str, typer.Option(help="Stop when nothing moves for so long.")] = "5m",
    why: Note = "",
    dry_run: DryRun = False,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Send open letters to their consumer again. Tries a few first, and halts if any dies again."""
    from fanline.dead_letters import ReplayOptions, count, current_user, replay
    from fanline.dead_letters.replaying import SMALL_SELECTION

    try:
        seconds = to_seconds(patience)
    except ValueError as error:
        raise UsageError(f"--patience: {error}") from None
    options = ReplayOptions(
        limit=limit,
        rate=rate,
        max_deaths=max_deaths,
        wait=wait,
        patience=seconds,
        dry_run=dry_run,
        note=why,
    )
    async with picks.chosen("open", required=True) as (settings, db, selection):
        if sys.stdin.isatty() and not (yes or dry_run):
            total = min(await count(db, selection), limit or sys.maxsize)
            confirm(f"Replay {letters(total)}?", total <= SMALL_SELECTION)
    cancel = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, cancel.set)
    next_note = time.monotonic() + 2

    def watch(so_far: "Replay") -> None:
        nonlocal next_note
        finished = so_far.replayed - (so_far.waiting if wait else 0)
        report(finished, min(so_far.selected - so_far.skipped, limit or sys.maxsize))
        if so_far.why and so_far.outcome == "running" and time.monotonic() > next_note:
            next_note = time.monotonic() + _SECONDS_BETWEEN_NOTES
            note(f"{so_far.why} {_tally(so_far)}")

    with progress("Replaying") as report:
        result = await replay(
            settings, selection, options, actor=current_user(), progress=watch, cancel=cancel
        )
    _report_replay(result, as_json=as_json)
    if selection.is_named and result.skipped:
        raise typer.Exit(1)


def _tally(result: "Replay") -> str:
    return (
        f"Replayed {letters(result.replayed)}: {result.done:,} done, {result.died:,} died again, "
        f"{result.waiting:,} waiting."
    )


def _report_replay(result: "Replay", *, as_json: bool) -> None:
    if as_json:
        print_json(result)
    elif not result.selected:
        say("No open letters match, so nothing was replayed.")
    elif result.outcome == "dry-run":
        say(f"Would replay {letters(result.replayed)} of {result.selected:,} selected.")
    else:
        say(_tally(result))
    note_skips(result)
    match result.outcome:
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
@picking
async def discard_letters(
    picks: Picks, why: Note = "", dry_run: DryRun = False, yes: Yes = False, as_json: AsJson = False
) -> None:
    """Give up on open letters for good. The consumer will skip these events if they come again."""
    from fanline.dead_letters import count, current_user, discard

    async with picks.chosen("open", required=True) as (_, db, selection):
        total = await count(db, selection)
        if total and not dry_run:
            confirm(f"Discard {letters(total)}? Their events will never be handled.", yes)
            with progress("Discarding") as report:
                total = await discard(
                    db,
                    selection,
                    actor=current_user(),
                    note=why,
                    progress=lambda done: report(done, total),
                )
    _report("discard", "discarded", total, dry_run=dry_run, as_json=as_json)


@app.command("purge")
@picking
async def purge_letters(
    picks: Picks,
    state: StateOption = None,
    older_than: Annotated[
        str | None, typer.Option(help="Resolved before this: 14d, or an ISO time.")
    ] = None,
    why: Note = "",
    dry_run: DryRun = False,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Delete resolved letters. Open ones are never deleted."""
    from fanline.dead_letters import count, current_user, moment, purge
    from fanline.dead_letters.resolving import pinned_for_purge

    before = None if older_than is None else moment(older_than)
    actor = current_user()
    async with picks.chosen(state or "any", required=not (before or state)) as (_, db, selection):
        selection = await pinned_for_purge(db, replace(selection, as_of=None))
        total = await purge(db, selection, actor=actor, resolved_before=before, dry_run=True)
        if total and not dry_run:
            confirm(f"Delete {letters(total)}, with bodies and errors?", yes)
            with progress("Purging") as report:
                total = await purge(
                    db,
                    selection,
                    actor=actor,
                    resolved_before=before,
                    note=why,
                    progress=lambda done: report(done, total),
                )
        if selection.is_named and (kept := await count(db, replace(selection, state="open"))):
            note(f"Kept {letters(kept)}: an open letter must be replayed or discarded first.")
    _report("purge", "purged", total, dry_run=dry_run, as_json=as_json)


def _report(verb: str, past: str, total: int, *, dry_run: bool, as_json: bool) -> None:
    if as_json:
        print_json({past: total, "dry_run": dry_run})
    else:
        say(f"{f'Would {verb}' if dry_run else past.capitalize()} {letters(total)}.")
