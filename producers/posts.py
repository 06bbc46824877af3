"""The routes for posts."""

import re
from typing import Annotated, Self

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field

from fanline.web.routing import STORABLE, Database, Hint, Id, Problem, Time, UtcTime, fetch

MAX_BODY_CHARACTERS = 10_000

_SHED_RETRY_AFTER = {"Retry-After": "10"}
_READ = "SELECT author_id, body, created_at FROM fanline.posts WHERE id = %s AND deleted_at IS NULL"
# A repeated delete succeeds, since its first answer may have been lost.
_DELETE = """
    SELECT fanline.delete_post(%(id)s) OR EXISTS (SELECT FROM fanline.posts WHERE id = %(id)s)
"""
_QUOTED = re.compile(r'"((?:[^"\\]|\\["\\])*)"')
_KEY_HEADER = {
    "name": "Idempotency-Key",
    "in": "header",
    "schema": {"type": "string", "minLength": 1},
    "description": "Up to 255 characters, bare or quoted. A repeat by the same author gets the "
    "first answer, and creates nothing.",
}

router = APIRouter(tags=["Posts"])


class NewPost(BaseModel, extra="forbid"):
    author_id: Id
    body: Annotated[str, Field(min_length=1, max_length=MAX_BODY_CHARACTERS), STORABLE]
    id: Id | None = Field(None, description="Your own id. Ids must rise with time.")
    created_at: Time | None = None


class Post(BaseModel):
    id: Id
    author_id: Id
    body: str
    created_at: UtcTime

    @classmethod
    def of(cls, *row: object) -> Self:
        """From values in the order of the fields."""
        return cls.model_validate(dict(zip(cls.model_fields, row, strict=True)))


class CreatedPost(Post):
    event_id: str


# The busiest route takes what it needs from the request, as each FastAPI dependency costs time.
@router.post("/posts", status_code=201, openapi_extra={"parameters": [_KEY_HEADER]})
async def create_post(post: NewPost, request: Request) -> CreatedPost:
    """Stores the post and its `post.created` event in one transaction."""
    state = request.app.state
    key = _unquoted(request.headers.get("idempotency-key"))
    if not (stored := await state.submitter.submit(vars(post) | {"key": key})):
        detail = "Timelines are far behind, so only verified authors can post. Send it again later."
        raise Problem(429, detail, _SHED_RETRY_AFTER)
    post_id, created_at, event_id = stored
    state.relay_hint.nudge()
    return CreatedPost.of(post_id, post.author_id, post.body, created_at, event_id)


@router.get("/posts/{post_id}")
async def read_post(post_id: Id, pool: Database) -> Post:
    for row in await fetch(pool, _READ, [post_id]):
        return Post.of(post_id, *row)
    raise Problem(404, f"There is no post {post_id}, or it was deleted.")


@router.delete("/posts/{post_id}", status_code=204)
async def delete_post(post_id: Id, pool: Database, hint: Hint) -> None:
    """The post is gone from the next read of every timeline."""
    [(known,)] = await fetch(pool, _DELETE, {"id": post_id})
    if not known:
        raise Problem(404, f"There is no post {post_id}.")
    hint.nudge()


def _unquoted(key: str | None) -> str | None:
    """The IETF draft writes the key as a quoted string, and most clients send it bare."""
    if key and (quoted := _QUOTED.fullmatch(key)):
        return re.sub(r"\\(.)", r"\1", quoted[1])
    return key
