"""What each admin call has: a connection, a name for the record, and a status for its errors."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Annotated

import msgspec
from fastapi import Depends, Request, Response
from pydantic import BaseModel, ConfigDict

from fanline.errors import FanlineError, ServerAway, UsageError
from fanline.maintenance.monitoring import UnknownConsumer
from fanline.postgres import database
from fanline.settings import Settings
from fanline.web.routing import Problem

MAX_AT_ONCE = 8
_SLOT_SECONDS = 10
_SOON = {"Retry-After": "1"}


class Parameters(BaseModel):
    """An unknown one is refused, since a mistyped filter would select more than was meant."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


@dataclass(frozen=True)
class AdminCall:
    request: Request
    settings: Settings
    db: database.Connection
    actor: str


async def _admit(request: Request) -> AsyncIterator[AdminCall]:
    """The connection is not the pool's, so that a long call takes none from the post service."""
    settings, slots = request.app.state.settings, request.app.state.admin_slots
    try:
        await asyncio.wait_for(slots.acquire(), _SLOT_SECONDS)
    except TimeoutError:
        raise Problem(503, f"{MAX_AT_ONCE} admin calls are running. Try again.", _SOON) from None
    actor = f"api@{request.client.host}" if request.client else "api"
    try:
        async with database.connection(settings) as db:
            yield AdminCall(request, settings, db, actor)
    except ServerAway as error:
        raise Problem(503, str(error), _SOON) from error
    except UnknownConsumer as error:
        raise Problem(404, str(error)) from error
    except FanlineError as error:
        raise Problem(422 if isinstance(error, UsageError) else 409, str(error)) from error
    finally:
        slots.release()


Call = Annotated[AdminCall, Depends(_admit)]


def answer(result: object) -> Response:
    """Encoded as `--json` encodes it, so the API and the CLI have the same fields."""
    return Response(msgspec.json.encode(result), media_type="application/json")
