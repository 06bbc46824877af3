"""Who did what to dead letters: one row for each command, however many letters it touched."""

import getpass
import os
import socket
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from datetime import datetime
from typing import Any, NotRequired, TypedDict

from psycopg.rows import dict_row

from fanline.postgres.database import Connection
from fanline.postgres.queries import fetch_value
from fanline.store.expiry import old_rows
from fanline.text import one_line

_NEXT_ID = "SELECT nextval('fanline.dead_letter_action_ids')"
_RECORD = """
    INSERT INTO fanline.dead_letter_actions AS known (id, action, actor, letters, selection, note)
    VALUES (%s, %s, %s, %s, %s, %s)
    ON CONFLICT (id) DO UPDATE SET letters = known.letters + excluded.letters
"""
_RECENT = """
    SELECT id, action, actor, at, letters, selection, note FROM fanline.dead_letter_actions
    WHERE id < coalesce(%s, id + 1) ORDER BY id DESC LIMIT %s
"""
_FORGET = """
    UPDATE fanline.dead_letter_actions
    SET selection = '[erased]', note = CASE WHEN note = '' THEN '' ELSE '[erased]' END
    WHERE id = ANY(%(ids)b::bigint[]) OR EXISTS (
        SELECT FROM unnest(%(names)b::text[]) name
        WHERE strpos(' ' || selection || ' ', ' ' || name || ' ') > 0
           OR length(name) > 7 AND strpos(note, name) > 0)
"""
expire = old_rows(
    "dead_letter_actions",
    "at < %(cutoff)s AND id NOT IN (SELECT DISTINCT unnest(action_ids) FROM fanline.dead_letters)",
)

Progress = Callable[[int], object]
"""Is told how many letters are finished."""


class ActionOptions(TypedDict):
    """The keywords that every change of letters takes."""

    actor: str
    note: NotRequired[str]
    dry_run: NotRequired[bool]
    progress: NotRequired[Progress]


@dataclass
class Action:
    """One command. With `as_of` it leaves alone the letters that changed later."""

    name: str
    selection: str
    as_of: datetime | None = None
    _: KW_ONLY
    actor: str
    note: str = ""
    dry_run: bool = False
    progress: Progress = field(default=lambda done: None)
    _id: int = 0

    async def id(self, db: Connection) -> int:
        if not self._id:
            self._id = await fetch_value(db, _NEXT_ID)
        return self._id

    async def record(self, db: Connection, letters: int) -> None:
        """Call it in the transaction that changes the letters."""
        if letters:
            actor, note = one_line(self.actor, 200), one_line(self.note, 1000)
            row = [await self.id(db), self.name, actor, letters, self.selection, note]
            await db.execute(_RECORD, row)


async def recent(db: Connection, limit: int, before: int | None = None) -> list[dict[str, Any]]:
    cursor = await db.cursor(row_factory=dict_row).execute(_RECENT, [before, limit], prepare=False)
    return await cursor.fetchall()


async def forget(db: Connection, ids: list[int], names: list[str]) -> None:
    """Blanks what people wrote in these actions, and in those that name these letters or events."""
    await db.execute(_FORGET, {"ids": ids, "names": names}, prepare=False)


def current_user() -> str:
    """The actor of a command that runs in a terminal."""
    try:
        name = os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        name = f"uid {os.getuid()}"
    return f"{name}@{socket.gethostname()}"
