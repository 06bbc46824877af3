"""How letters are changed: one writer at a time, and with a record of who did it."""

import getpass
import os
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from datetime import datetime
from typing import Self

import msgspec

from fanline.dead_letters.selection import Selection
from fanline.postgres.database import Connection
from fanline.text import one_line

Progress = Callable[[int], object]
"""Is told how many letters are finished."""
_EXAMPLE_IDS = 10
_SKIP_REASONS = 50

# Writers meet the same rows in different orders, so they take turns, a batch each. The timeout
# frees the turn of one that is frozen. Scans are ruled out because each batch goes by key, and
# the statistics may be from before a burst.
_TAKE_TURN = """
    SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
    SET LOCAL idle_in_transaction_session_timeout = '15s';
    SET LOCAL enable_seqscan = off; SET LOCAL jit = off;
    SET LOCAL enable_hashjoin = off; SET LOCAL enable_mergejoin = off;
    SELECT pg_advisory_xact_lock(hashtext('fanline'), hashtext('dead letters'))
"""
_BEGIN = "SELECT nextval('fanline.dead_letter_action_ids')"
_RECORD = """
    INSERT INTO fanline.dead_letter_actions AS known (id, action, actor, letters, selection, note)
    VALUES (%s, %s, %s, %s, %s, %s)
    ON CONFLICT (id) DO UPDATE SET letters = known.letters + excluded.letters
"""
_RECENT = """
    SELECT id, action, actor, at, letters, selection, note FROM fanline.dead_letter_actions
    WHERE id < coalesce(%s, id + 1) ORDER BY id DESC LIMIT %s
"""


@asynccontextmanager
async def turn(db: Connection) -> AsyncIterator[None]:
    """A transaction in which nobody else archives or resolves letters."""
    async with db.transaction():
        await db.execute(_TAKE_TURN, prepare=False)
        yield


@dataclass(frozen=True)
class Action:
    id: int
    name: str
    actor: str
    selection: str
    note: str

    @classmethod
    async def begin(
        cls, db: Connection, name: str, selection: object, actor: str, note: str = ""
    ) -> Self:
        ((action_id,),) = await (await db.execute(_BEGIN)).fetchall()
        return cls(action_id, name, one_line(actor, 200), str(selection), one_line(note, 1000))

    async def record(self, db: Connection, letters: int) -> None:
        """Call it in the transaction that changes the letters."""
        if letters:
            row = [self.id, self.name, self.actor, letters, self.selection, self.note]
            await db.execute(_RECORD, row)

    def parameters(self, selection: Selection) -> dict[str, object]:
        return selection.parameters | {"action": self.id}


class RecordedAction(msgspec.Struct):
    id: int
    action: str
    actor: str
    at: datetime
    letters: int
    selection: str
    note: str


async def recent_actions(
    db: Connection, *, limit: int = 50, before: int | None = None
) -> list[RecordedAction]:
    cursor = await db.execute(_RECENT, [before, limit], prepare=False)
    return [RecordedAction(*row) for row in await cursor.fetchall()]


def current_user() -> str:
    try:
        name = os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        name = f"uid {os.getuid()}"
    return f"{name}@{socket.gethostname()}"


@dataclass
class Skip:
    why: str
    count: int = 0
    ids: list[int] = field(default_factory=list)
    """The first few."""


@dataclass
class Skipping:
    """The part of a result that says which letters were left as they are."""

    skipped: int = 0
    skips: list[Skip] = field(default_factory=list)

    def skip(self, letter_id: int, why: str) -> None:
        known = {skip.why: skip for skip in self.skips}
        if why not in known and len(known) >= _SKIP_REASONS:
            why = "Other reasons."
        if why not in known:
            self.skips.append(known.setdefault(why, Skip(why)))
        self.skipped += 1
        known[why].count += 1
        if len(known[why].ids) < _EXAMPLE_IDS:
            known[why].ids.append(letter_id)
