"""What the post service's routes share: the types of their fields, and the way to the database."""

from contextlib import suppress
from datetime import UTC, datetime
from typing import Annotated, Any, Self

from psycopg.abc import Params
from pydantic import AfterValidator, BaseModel, BeforeValidator, PlainSerializer, WithJsonSchema

from fanline import tracing
from fanline.postgres.database import Pool
from fanline.producers.ids import ID_PATTERN, MAX_ID, parse_id

_AS_STRING = {"type": "string", "pattern": ID_PATTERN, "examples": ["42"]}
_AS_NUMBER = {"type": "integer", "minimum": 0, "format": "int64"}
_EARLIEST, _LATEST = datetime(1970, 1, 1, tzinfo=UTC), datetime(9999, 1, 1, tzinfo=UTC)


def _parse_id(given: object) -> int:
    if (parsed := parse_id(given)) is None:
        raise ValueError(f"an id is a whole number from 0 to {MAX_ID}, as a string or a number")
    return parsed


def _parse_time(given: object) -> datetime:
    with suppress(ValueError):
        time = datetime.fromisoformat(given.upper()) if isinstance(given, str) else given
        if isinstance(time, datetime) and time.tzinfo and _EARLIEST <= time <= _LATEST:
            return time.astimezone(UTC)
    raise ValueError(
        "a time is written like 2026-03-01T12:00:00Z, with its zone, in the years 1970 to 9998"
    )


Id = Annotated[
    int,
    BeforeValidator(_parse_id),
    PlainSerializer(str, return_type=str, when_used="json"),  # JavaScript rounds above 2**53.
    WithJsonSchema({"anyOf": [_AS_STRING, _AS_NUMBER]}, mode="validation"),
    WithJsonSchema(_AS_STRING, mode="serialization"),
]
Time = Annotated[datetime, BeforeValidator(_parse_time)]
"""A time that a client sends."""
UtcTime = Annotated[datetime, AfterValidator(lambda time: time.astimezone(UTC))]
"""A time in an answer, whatever the time zone of the database."""


class Answer(BaseModel):
    @classmethod
    def of(cls, *row: object) -> Self:
        """From values in the order of the fields."""
        return cls.model_validate(dict(zip(cls.model_fields, row, strict=True)))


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
