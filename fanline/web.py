"""What the HTTP routes of the post service and of the consumers share.

A package with routes has `routes.py` with `router = APIRouter()`. `fanline serve` mounts it, turns
errors into problem documents, and puts `pool` and `relay_hint` into `app.state`.
"""

import re
from typing import Annotated

from fastapi import Depends, Request
from pydantic import BeforeValidator, PlainSerializer, WithJsonSchema

from fanline.database import Pool, RelayHint

MAX_ID = 2**63 - 1


class Problem(Exception):
    """Ends a request with an RFC 9457 problem document. `detail` names the cause and the remedy."""

    def __init__(self, status: int, detail: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(detail)
        self.status = status
        self.detail = detail
        self.headers = headers


def _parse_id(given: object) -> int:
    if isinstance(given, str) and re.fullmatch(r"[0-9]{1,19}", given):
        given = int(given)
    if type(given) is not int or not 0 <= given <= MAX_ID:
        raise ValueError(f"an id is a whole number from 0 to {MAX_ID}, as a string or a number")
    return given


_AS_STRING = {"type": "string", "pattern": "^[0-9]{1,19}$", "examples": ["42"]}
_AS_NUMBER = {"type": "integer", "minimum": 0, "format": "int64"}
Id = Annotated[
    int,
    BeforeValidator(_parse_id),
    # JavaScript rounds a number above 2**53.
    PlainSerializer(str, return_type=str, when_used="json"),
    WithJsonSchema({"anyOf": [_AS_STRING, _AS_NUMBER]}, mode="validation"),
    WithJsonSchema(_AS_STRING, mode="serialization"),
]


async def _pool(request: Request) -> Pool:
    pool: Pool = request.app.state.pool
    return pool


async def _relay_hint(request: Request) -> RelayHint:
    hint: RelayHint = request.app.state.relay_hint
    return hint


Database = Annotated[Pool, Depends(_pool)]
Hint = Annotated[RelayHint, Depends(_relay_hint)]
