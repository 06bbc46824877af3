"""The route that reads a home timeline."""

from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import BaseModel, BeforeValidator, Field, WithJsonSchema

from fanline.producers.ids import ID_PATTERN
from fanline.web.routing import Database, Id, UtcTime, fetch

MAX_PAGE = 200

Cursor = Annotated[
    Id | None,
    # Many clients write a parameter that has no value yet as `cursor=`.
    BeforeValidator(lambda given: None if given == "" else given),
    WithJsonSchema({"type": "string", "pattern": f"^$|{ID_PATTERN}"}),
    Query(description="The last page's `next_cursor`."),
]

router = APIRouter(tags=["Timelines"])


class TimelinePost(BaseModel):
    id: Id
    author_id: Id
    body: str
    created_at: UtcTime


class TimelinePage(BaseModel):
    posts: list[TimelinePost]
    next_cursor: Id | None = Field(description="Null at the end.")


@router.get("/users/{user_id}/timeline")
async def read_timeline(
    user_id: Id,
    pool: Database,
    limit: Annotated[int, Query(ge=1, le=MAX_PAGE)] = 20,
    cursor: Cursor = None,
) -> TimelinePage:
    """The user's own posts and those of everyone they follow, newest first."""
    # One more than the page tells whether there is another.
    rows = await fetch(
        pool, "SELECT * FROM fanline.timeline_page(%s, %s, %s)", [user_id, limit + 1, cursor]
    )
    posts = [
        TimelinePost(id=post_id, author_id=author_id, body=body, created_at=created_at)
        for post_id, author_id, body, created_at in rows[:limit]
    ]
    return TimelinePage(posts=posts, next_cursor=posts[-1].id if len(rows) > limit else None)
