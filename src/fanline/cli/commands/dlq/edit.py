"""Mends bodies: one in an editor or from a file, or many with a patch."""

import os
import shlex
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fanline.cli.commands.dlq.selecting import DryRun, Note, Picks, letters, note_skips, picking
from fanline.cli.output import AsJson, Yes, confirm, print_json, progress, say
from fanline.errors import FanlineError, UsageError

if TYPE_CHECKING:
    from fanline.dead_letters.editing import Edits
    from fanline.settings import Settings

app = typer.Typer()


@app.command("edit")
@picking
async def edit_letters(
    picks: Picks,
    patch: Annotated[
        str | None,
        typer.Option(help="A JSON patch (RFC 6902) for each envelope: its text, a file, or -."),
    ] = None,
    file: Annotated[str | None, typer.Option(help="One letter's new body: a file, or -.")] = None,
    restore: Annotated[bool, typer.Option("--restore", help="Undo one letter's edits.")] = False,
    why: Note = "",
    dry_run: DryRun = False,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Change one body in $EDITOR, or many with --patch. The original is kept."""
    from fanline import dead_letters
    from fanline.dead_letters.editing import MAX_EDIT_BYTES
    from fanline.dead_letters.patches import MAX_PATCH_BYTES

    if (patch is not None) + (file is not None) + restore > 1:
        raise UsageError("Give only one of --patch, --file and --restore.")
    actor = dead_letters.current_user()
    async with picks.chosen(required=True) as (settings, db, selection):
        if patch is not None:
            inline = patch.lstrip().startswith(("[", "{"))
            document = os.fsencode(patch) if inline else _read(patch, MAX_PATCH_BYTES)
            total = await dead_letters.count(db, selection)
            if total > 1 and sys.stdin.isatty() and not dry_run:
                confirm(f"Patch {letters(total)}?", yes)
            with progress("Patching") as report:
                result = await dead_letters.patch(
                    db,
                    selection,
                    document,
                    actor=actor,
                    note=why,
                    dry_run=dry_run,
                    progress=lambda done: report(done, total),
                )
        else:
            found = await dead_letters.page(db, selection, limit=2)
            if len(found) != 1:
                raise UsageError("Give the id of one letter, or change many with --patch.")
            letter_id = found[0].id
            if restore:
                result = await dead_letters.restore(
                    db, letter_id, actor=actor, note=why, dry_run=dry_run
                )
            elif file is not None:
                body = _read(file, MAX_EDIT_BYTES)
                result = await dead_letters.edit(
                    db, letter_id, body, actor=actor, note=why, dry_run=dry_run
                )
            else:
                body = await dead_letters.editable_body(db, letter_id)
                result = await _in_editor(settings, letter_id, body, why, dry_run=dry_run)
    _report(result, dry_run=dry_run, as_json=as_json)
    if result.skipped and not (result.edited or result.unchanged):
        raise typer.Exit(1)


def _read(name: str, limit: int) -> bytes:
    """One byte more than the limit, so that whoever checks it can tell."""
    try:
        with sys.stdin.buffer if name == "-" else Path(name).open("rb") as source:
            return source.read(limit + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {name:.200}: {error.strerror}. Check the path.") from error


async def _in_editor(
    settings: "Settings", letter_id: int, body: bytes, why: str, *, dry_run: bool
) -> "Edits":
    from fanline.dead_letters import current_user, edit
    from fanline.dead_letters.bodies import indented
    from fanline.dead_letters.editing import MAX_EDIT_BYTES, Edits
    from fanline.postgres import database

    editor = os.environ.get("VISUAL") or os.environ.get("EDITOR") or (sys.stdin.isatty() and "vi")
    if not editor:
        raise UsageError("There is no editor. Set EDITOR, or use --file or --patch.")
    shown = indented(body)
    with tempfile.NamedTemporaryFile(
        prefix=f"fanline-letter-{letter_id}-", suffix=".json", delete=False
    ) as file:
        file.write(shown)
    try:
        # Through the shell, as git does it: the variable may hold arguments.
        subprocess.run(f"{editor} {shlex.quote(file.name)}", shell=True, check=True)
        result = Edits(unchanged=1)
        if (new := _read(file.name, MAX_EDIT_BYTES)) != shown:
            # A connection of its own, since the first may not have outlasted the editing.
            async with database.connection(settings) as db:
                actor = current_user()
                result = await edit(
                    db, letter_id, new, actor=actor, based_on=body, note=why, dry_run=dry_run
                )
    except (FanlineError, subprocess.CalledProcessError) as error:
        cause = error if isinstance(error, FanlineError) else f"The editor `{editor}` failed."
        raise FanlineError(
            f"Nothing was changed. {cause} Your text is kept: mend it, then run "
            f"`fanline dlq edit {letter_id} --file {file.name}`."
        ) from error
    Path(file.name).unlink()
    return result


def _report(result: "Edits", *, dry_run: bool, as_json: bool) -> None:
    if as_json:
        print_json(asdict(result) | {"dry_run": dry_run})
    else:
        for preview in result.previews if dry_run else ():
            say(f"Letter {preview['id']}", "bold")
            say(preview["diff"] + "\n")
        unchanged = f", {result.unchanged:,} unchanged" if result.unchanged else ""
        say(f"{'Would edit' if dry_run else 'Edited'} {letters(result.edited)}{unchanged}.")
    note_skips(result)
