"""The trim pass: cuts stored timelines to their cap, and drops the entries of deleted posts."""

from typing import NamedTuple

from fanline.postgres.database import Connection
from fanline.postgres.queries import fetch


class TrimStep(NamedTuple):
    resume_after: int | None
    """The next step's `after`, or None when the pass is complete."""
    timelines: int
    removed: int


async def trim_step(db: Connection, after: int | None = None, *, entries: int = 50_000) -> TrimStep:
    """Trims the timelines of the users after `after`, until it has met about `entries` entries.

    It is one statement, safe to repeat and to run beside the workers. No read changes its result.
    """
    bounds = [-1 if after is None else after, entries]
    [row] = await fetch(db, "SELECT * FROM fanline.trim_timelines(%s, %s)", bounds)
    return TrimStep(*row)
