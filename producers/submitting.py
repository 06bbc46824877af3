"""Stores posts. Those that arrive together share a statement and its commit."""

from datetime import datetime

import msgspec
import psycopg

from fanline import tracing
from fanline.postgres import database
from fanline.postgres.coalescing import Coalescer
from fanline.settings import Settings
from fanline.web.routing import fetch

# Each is a subtransaction, and PostgreSQL slows every session down beyond 64 of them.
_AT_ONCE = 50
_DEADLINE_SECONDS = 10
_TOGETHER = "SELECT * FROM fanline.submit_posts(%s)"
# The condition reads no column, so PostgreSQL tests it first and skips the call if it fails.
_ALONE = """
    SELECT * FROM fanline.submit_post(
        %(author_id)s::bigint, %(body)s, %(id)s::bigint, %(created_at)s::timestamptz, %(key)s)
    WHERE NOT fanline.sheds_post(%(author_id)s::bigint, %(key)s)
"""

Submission = dict[str, object]
"""A value for each parameter of `_ALONE`."""
Stored = tuple[int, datetime, str]
"""The post's id, its time, and its event's id."""


class Submitter:
    def __init__(self, settings: Settings, pool: database.Pool) -> None:
        self._settings = settings
        self._pool = pool
        self._shared = Coalescer(self._together, at_most=_AT_ONCE)

    async def submit(self, post: Submission) -> Stored | None:
        """None if it was shed. A post that is refused or has to wait does so alone."""
        # A trace is passed on to the events of a whole transaction.
        stored = None if tracing.tracer else await self._shared(post)
        return stored or next(iter(await fetch(self._pool, _ALONE, post)), None)

    async def aclose(self) -> None:
        await self._shared.aclose()

    async def _together(self, posts: list[Submission]) -> list[Stored | None]:
        document = msgspec.json.encode(posts).decode()
        try:
            async with database.deadline(self._settings, _DEADLINE_SECONDS):
                rows = await fetch(self._pool, _TOGETHER, [document])
        except psycopg.Error:  # Not an outage, which is `ServerAway`, so nothing was committed.
            return [None] * len(posts)
        return [None if row[0] is None else row for row in rows]
