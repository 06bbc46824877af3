"""The routes that read the counts."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query
from pydantic import BaseModel, Field

from fanline.producers.routing import Answer, Id, Time, UtcTime, fetch
from fanline.web.routing import Database

MAX_HOURS = 24 * 366
MAX_AUTHORS = 1000

# The window is the last `hours` hours, ending with the one that holds `until`.
_LAST_HOUR = "date_bin('1 hour', coalesce(%(until)s::timestamptz, now()), '0001-01-01Z')"
_IN_WINDOW = f"hour <= {_LAST_HOUR} AND hour > {_LAST_HOUR} - %(hours)s * interval '1 hour'"
_COLUMNS = "posts, deletes, follows_gained, follows_lost, pushes"
_SUMS = ", ".join(f"coalesce(sum({name}), 0)::bigint AS {name}" for name in _COLUMNS.split(", "))
# The consumer purges them, but it is the first to be held back under load.
_NOT_ERASED = """NOT EXISTS (
    SELECT FROM fanline.users WHERE id = author_id AND erased_at IS NOT NULL)"""
# The totals come first, without an hour. One statement keeps the two parts consistent.
_AUTHOR = f"""
    SELECT {_SUMS}, NULL::timestamptz AS hour FROM fanline.author_totals
    WHERE author_id = %(id)s AND {_NOT_ERASED}
    UNION ALL
    SELECT {_COLUMNS}, hour FROM fanline.author_hours
    WHERE author_id = %(id)s AND {_IN_WINDOW} AND {_NOT_ERASED}
    ORDER BY hour NULLS FIRST
"""
_SUMMARY = f"""
    SELECT {_SUMS}, NULL::timestamptz AS hour FROM fanline.hourly_totals
    UNION ALL
    SELECT {_COLUMNS}, hour FROM fanline.hourly_totals WHERE {_IN_WINDOW}
    ORDER BY hour NULLS FIRST
"""
_RANKING = f"""
    SELECT {_COLUMNS}, author_id FROM {{counts}}
    WHERE {{by}} > 0 AND {_NOT_ERASED} ORDER BY {{by}} DESC, author_id LIMIT %(limit)s
"""
_COUNTS_IN_WINDOW = f"""(
    SELECT author_id, {_SUMS} FROM fanline.author_hours WHERE {_IN_WINDOW} GROUP BY author_id
) counts"""

Measure = Literal["posts", "deletes", "follows_gained", "follows_lost", "pushes"]
Hours = Annotated[int, Query(ge=1, le=MAX_HOURS, description="The length of the window.")]
Until = Annotated[Time | None, Query(description="A time in its last hour. By default now.")]

router = APIRouter(tags=["Analytics"], prefix="/analytics")


class Counts(Answer):
    posts: int = Field(description="Posts created, including those deleted since.")
    deletes: int
    follows_gained: int
    follows_lost: int
    pushes: int = Field(description="Notifications sent about the author's posts.")


class HourCounts(Counts):
    hour: UtcTime


class AuthorCounts(Counts):
    author_id: Id


class Summary(Counts):
    hours: list[HourCounts] = Field(description="The window's active hours, oldest first.")


class AuthorSummary(Summary):
    author_id: Id


class TopAuthors(BaseModel):
    authors: list[AuthorCounts]


@router.get("/authors/{author_id}")
async def read_author(
    author_id: Id, pool: Database, hours: Hours = 24, until: Until = None
) -> AuthorSummary:
    """One author's counts of all time, and by the hour within a window."""
    rows = await fetch(pool, _AUTHOR, {"id": author_id, "hours": hours, "until": until})
    return AuthorSummary.of(*_summary(rows), author_id)


@router.get("/summary")
async def read_summary(pool: Database, hours: Hours = 24, until: Until = None) -> Summary:
    """Everybody's counts of all time, and by the hour within a window."""
    return Summary.of(*_summary(await fetch(pool, _SUMMARY, {"hours": hours, "until": until})))


@router.get("/top-authors")
async def read_top_authors(
    pool: Database,
    by: Measure = "posts",
    limit: Annotated[int, Query(ge=1, le=MAX_AUTHORS)] = 10,
    hours: Annotated[int | None, Query(ge=1, le=MAX_HOURS)] = None,
    until: Until = None,
) -> TopAuthors:
    """The authors with the highest count: of all time, or with `hours` or `until` in a window."""
    counts = "fanline.author_totals" if hours is None and until is None else _COUNTS_IN_WINDOW
    parameters = {"limit": limit, "hours": hours or 24, "until": until}
    rows = await fetch(pool, _RANKING.format(counts=counts, by=by), parameters)
    return TopAuthors(authors=[AuthorCounts.of(*row) for row in rows])


def _summary(rows: list[Any]) -> list[object]:
    return [*rows[0][:-1], [HourCounts.of(*row) for row in rows[1:] if any(row[:-1])]]
