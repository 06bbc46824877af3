"""What the HTTP routes of the post service and of the consumers share.

A package with routes has `routes.py` with `router = APIRouter()`. `fanline serve` mounts it, turns
errors into problem documents, and puts `pool` and `relay_hint` into `app.state`.
"""

import re
from datetime import UTC, datetime
from typing import Annotated, Any

from fastapi import Depends, Request
from psycopg.abc import Params
from pydantic import AfterValidator, BeforeValidator, PlainSerializer, WithJsonSchema

from fanline import tracing
from fanline.postgres.database import Pool, RelayHint
from fanline.producers.ids import ID_PATTERN, MAX_ID, parse_id


class Problem(Exception):
    """Ends a request with an RFC 9457 problem document. `detail` names the cause and the remedy."""

    def __init__(self, status: int, detail: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(detail)
        self.status = status
        self.detail = detail
        self.headers = headers


def _parse_id(given: object) -> int:
    if (parsed := parse_id(given)) is None:
        raise ValueError(f"an id is a whole number from 0 to {MAX_ID}, as a string or a number")
    return parsed


_AS_STRING = {"type": "string", "pattern": ID_PATTERN, "examples": ["42"]}
_AS_NUMBER = {"type": "integer", "minimum": 0, "format": "int64"}
Id = Annotated[
    int,
    BeforeValidator(_parse_id),
    # JavaScript rounds a number above 2**53.
    PlainSerializer(str, return_type=str, when_used="json"),
    WithJsonSchema({"anyOf": [_AS_STRING, _AS_NUMBER]}, mode="validation"),
    WithJsonSchema(_AS_STRING, mode="serialization"),
]


_EARLIEST, _LATEST = datetime(1970, 1, 1, tzinfo=UTC), datetime(9999, 1, 1, tzinfo=UTC)


def _parse_time(given: object) -> datetime:
    wanted = "a time is written like 2026-03-01T12:00:00Z, with its zone, in the years 1970 to 9998"
    try:
        time = datetime.fromisoformat(given.upper()) if isinstance(given, str) else given
    except ValueError:
        raise ValueError(wanted) from None
    if not isinstance(time, datetime) or time.tzinfo is None or not _EARLIEST <= time <= _LATEST:
        raise ValueError(wanted)
    return time.astimezone(UTC)


def _storable(text: str) -> str:
    if _UNSTORABLE.search(text):
        raise ValueError("text cannot hold the character U+0000 or half a surrogate pair")
    return text


_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
Time = Annotated[datetime, BeforeValidator(_parse_time)]
"""A time that a client sends."""
UtcTime = Annotated[datetime, AfterValidator(lambda time: time.astimezone(UTC))]
"""A time in an answer, whatever the time zone of the database."""
STORABLE = AfterValidator(_storable)
"""Marks text that goes into PostgreSQL."""


async def fetch(pool: Pool, query: str, parameters: Params) -> list[Any]:
    """The rows of one statement, which is a transaction of its own: one round trip."""
    async with pool.connection() as db:
        if tracing.tracer and (trace := tracing.current_trace()):
            async with db.pipeline():  # Both statements are one transaction.
                await db.execute(tracing.PASS_ON, {"trace": trace})
                cursor = await db.execute(query, parameters)
        else:
            cursor = await db.execute(query, parameters)
        return await cursor.fetchall()


async def _pool(request: Request) -> Pool:
    pool: Pool = request.app.state.pool
    return pool


async def _relay_hint(request: Request) -> RelayHint:
    hint: RelayHint = request.app.state.relay_hint
    return hint


Database = Annotated[Pool, Depends(_pool)]
Hint = Annotated[RelayHint, Depends(_relay_hint)]
