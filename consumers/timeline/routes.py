"""The route that reads a home timeline."""

from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import BaseModel, BeforeValidator, Field, WithJsonSchema

from fanline.producers.ids import ID_PATTERN
from fanline.producers.posts import Post
from fanline.producers.routing import Id, fetch
from fanline.web.routing import Database

MAX_PAGE = 200

Cursor = Annotated[
    Id | None,
    # Many clients write a parameter that has no value yet as `cursor=`.
    BeforeValidator(lambda given: None if given == "" else given),
    WithJsonSchema({"type": "string", "pattern": f"^$|{ID_PATTERN}"}),
    Query(description="The last page's `next_cursor`."),
]

router = APIRouter(tags=["Timelines"])


class TimelinePage(BaseModel):
    posts: list[Post]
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
    query = "SELECT * FROM fanline.timeline_page(%s, %s, %s)"
    rows = await fetch(pool, query, [user_id, limit + 1, cursor])
    posts = [Post.of(*row) for row in rows[:limit]]
    return TimelinePage(posts=posts, next_cursor=posts[-1].id if len(rows) > limit else None)
