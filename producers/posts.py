"""The routes for posts. New posts that arrive together share a statement and its commit."""

import re
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Annotated, Any

import msgspec
import psycopg
from fastapi import APIRouter, FastAPI, Request
from pydantic import AfterValidator, BaseModel, Field

from fanline import tracing
from fanline.postgres import database
from fanline.postgres.coalescing import Coalescer
from fanline.producers.routing import Answer, Id, Time, UtcTime, fetch
from fanline.web.routing import Database, Problem

# Each is a subtransaction, and PostgreSQL slows every session down beyond 64 of them.
_POSTS_AT_ONCE = 50
_DEADLINE_SECONDS = 10
_SUBMIT_TOGETHER = "SELECT * FROM fanline.submit_posts(%s)"
# The condition reads no column, so PostgreSQL tests it first and skips the call if it fails.
_SUBMIT_ALONE = """
    SELECT * FROM fanline.submit_post(
        %(author_id)s::bigint, %(body)s, %(id)s::bigint, %(created_at)s::timestamptz, %(key)s)
    WHERE NOT fanline.sheds_post(%(author_id)s::bigint, %(key)s)
"""
_READ = "SELECT author_id, body, created_at FROM fanline.posts WHERE id = %s AND deleted_at IS NULL"
# A repeated delete succeeds, since its first answer may have been lost.
_DELETE = """
    SELECT fanline.delete_post(%(id)s) OR EXISTS (SELECT FROM fanline.posts WHERE id = %(id)s)
"""
_QUOTED = re.compile(r'"((?:[^"\\]|\\["\\])*)"')
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
_KEY_HEADER = {
    "name": "Idempotency-Key",
    "in": "header",
    "schema": {"type": "string", "minLength": 1},
    "description": "Up to 255 characters, bare or quoted. A repeat by the same author gets the "
    "first answer, and creates nothing.",
}


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    async def submit(posts: list[dict[str, object]]) -> list[Any]:
        """Each post's id, time and event id, or None if it must be sent alone."""
        document = msgspec.json.encode(posts).decode()
        try:
            async with database.deadline(app.state.settings, _DEADLINE_SECONDS):
                rows = await fetch(app.state.pool, _SUBMIT_TOGETHER, [document])
        except psycopg.Error:  # Not an outage, which is `ServerAway`, so nothing was committed.
            return [None] * len(posts)
        return [None if row[0] is None else row for row in rows]

    async with aclosing(Coalescer(submit, at_most=_POSTS_AT_ONCE)) as app.state.submit_together:
        yield


router = APIRouter(tags=["Posts"], lifespan=_lifespan)


def _storable(text: str) -> str:
    if _UNSTORABLE.search(text):
        raise ValueError("text cannot hold the character U+0000 or half a surrogate pair")
    return text


class NewPost(BaseModel, extra="forbid"):
    author_id: Id
    body: Annotated[str, Field(min_length=1, max_length=10_000), AfterValidator(_storable)]
    id: Id | None = Field(None, description="Your own id. Ids must rise with time.")
    created_at: Time | None = None


class Post(Answer):
    id: Id
    author_id: Id
    body: str
    created_at: UtcTime


class CreatedPost(Post):
    event_id: str


# The busiest route takes what it needs from the request, as each FastAPI dependency costs time.
@router.post("/posts", status_code=201, openapi_extra={"parameters": [_KEY_HEADER]})
async def create_post(post: NewPost, request: Request) -> CreatedPost:
    """Stores the post and its `post.created` event in one transaction."""
    state = request.app.state
    fields = vars(post) | {"key": _unquoted(request.headers.get("idempotency-key"))}
    # A trace is passed on to the events of a whole transaction, so a traced post goes alone.
    stored = None if tracing.tracer else await state.submit_together(fields)
    stored = stored or next(iter(await fetch(state.pool, _SUBMIT_ALONE, fields)), None)
    if not stored:
        detail = "Timelines are far behind, so only verified authors can post. Send it again later."
        raise Problem(429, detail, {"Retry-After": "10"})
    post_id, created_at, event_id = stored
    return CreatedPost.of(post_id, post.author_id, post.body, created_at, event_id)


@router.get("/posts/{post_id}")
async def read_post(post_id: Id, pool: Database) -> Post:
    for row in await fetch(pool, _READ, [post_id]):
        return Post.of(post_id, *row)
    raise Problem(404, f"There is no post {post_id}, or it was deleted.")


@router.delete("/posts/{post_id}", status_code=204)
async def delete_post(post_id: Id, request: Request) -> None:
    """The post is gone from the next read of every timeline."""
    [(known,)] = await fetch(request.app.state.pool, _DELETE, {"id": post_id})
    if not known:
        raise Problem(404, f"There is no post {post_id}.")


def _unquoted(key: str | None) -> str | None:
    """The IETF draft writes the key as a quoted string, and most clients send it bare."""
    if key and (quoted := _QUOTED.fullmatch(key)):
        return re.sub(r"\\(.)", r"\1", quoted[1])
    return key
