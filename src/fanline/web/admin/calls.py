"""One admin call: its connection, the status of its errors, and how it answers.

Long work lasts as long as its request. Nothing is kept between requests, so any `fanline serve`
can take any call.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Coroutine
from contextlib import aclosing, suppress
from typing import Annotated, Any

import msgspec
from fastapi import Depends, Request, Response
from fastapi.responses import StreamingResponse
from fastapi.routing import APIRoute
from pydantic import BaseModel, ConfigDict
from starlette.types import Receive, Scope, Send

from fanline.dead_letters import catch_up
from fanline.dead_letters.selection import UnknownLetter
from fanline.errors import FanlineError, ServerAway, UsageError
from fanline.maintenance.accounting import UnknownEvent
from fanline.maintenance.monitoring import UnknownConsumer
from fanline.maintenance.monitoring.servers import plainly
from fanline.postgres import database
from fanline.settings import Settings
from fanline.web.routing import Problem

MAX_AT_ONCE = 8
LINES = "application/x-ndjson"
_SLOT_SECONDS = 10
_ARCHIVE_SECONDS = 3
_TICK_SECONDS = 0.1
_SOON = {"Retry-After": "1"}

_Work = Coroutine[Any, Any, object]


class Parameters(BaseModel):
    """An unknown one is refused, since a mistyped filter would select more than was meant."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class AdminCall:
    def __init__(self, request: Request, db: database.Connection) -> None:
        self.request = request
        self.db = db
        self.settings: Settings = request.app.state.settings
        self.actor = f"api@{request.client.host}" if request.client else "api"
        self.cancel = asyncio.Event()
        """Set during `carry_out` when the caller leaves or the server stops."""
        self._progress: object = {"done": 0}

    async def archive_first(self) -> None:
        """Takes in what is still in the broker's queue, for as long as a caller can wait."""
        with suppress(FanlineError, TimeoutError):
            async with asyncio.timeout(_ARCHIVE_SECONDS):
                await catch_up(self.settings, self.db)

    def report(self, progress: object) -> None:
        self._progress = progress

    def report_count(self, done: int) -> None:
        """For work that does not watch `cancel`. It calls this between its transactions."""
        self.report({"done": done})
        if self.cancel.is_set():
            raise FanlineError(f"Interrupted after {done:,} letters. Call again for the rest.")

    async def carry_out(self, work: _Work) -> Response:
        """Answers with the result, or with lines of progress if the caller accepts that."""
        if LINES in self.request.headers.get("accept", ""):
            return _Stream(self._lines(work), media_type=LINES)
        async for report in self._reports(work):
            last = report
        return answer(last["result"])

    def download(self, pieces: AsyncGenerator[bytes], name: str, kind: str) -> Response:
        async def while_wanted() -> AsyncIterator[bytes]:
            async with aclosing(pieces):
                async for piece in pieces:
                    if await self.request.is_disconnected():
                        return
                    yield piece

        headers = {"Content-Disposition": f'attachment; filename="{name}"'}
        return _Stream(while_wanted(), headers=headers, media_type=kind)

    async def _lines(self, work: _Work) -> AsyncIterator[bytes]:
        try:
            with database.explained(self.settings):
                async for report in self._reports(work):
                    yield msgspec.json.encode(report) + b"\n"
        except FanlineError as error:  # The status has been sent already.
            yield msgspec.json.encode({"error": plainly(error)}) + b"\n"

    async def _reports(self, work: _Work) -> AsyncIterator[dict[str, object]]:
        running = asyncio.create_task(work)
        try:
            while not (await asyncio.wait([running], timeout=_TICK_SECONDS))[0]:
                if self.request.app.state.stopping.is_set() or await self.request.is_disconnected():
                    self.cancel.set()
                yield {"progress": self._progress}
            yield {"result": running.result()}
        finally:
            if running.cancel():
                await asyncio.wait([running])


class _Stream(StreamingResponse):
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Starlette would answer a disconnect by cancelling, in the middle of a statement.
        self.headers["X-Accel-Buffering"] = "no"
        await self.stream_response(send)


async def _admit(request: Request) -> AsyncIterator[AdminCall]:
    """The connection is not the pool's, so that a long call takes none from an app's routes."""
    slots = request.app.state.admin_slots
    try:
        await asyncio.wait_for(slots.acquire(), _SLOT_SECONDS)
    except TimeoutError:
        raise Problem(503, f"{MAX_AT_ONCE} admin calls are running. Try again.", _SOON) from None
    try:
        async with database.connection(request.app.state.settings) as db:
            yield AdminCall(request, db)
    except ServerAway as error:
        raise Problem(503, plainly(error), _SOON) from error
    except (UnknownConsumer, UnknownEvent, UnknownLetter) as error:
        raise Problem(404, str(error)) from error
    except FanlineError as error:
        raise Problem(422 if isinstance(error, UsageError) else 409, str(error)) from error
    finally:
        slots.release()


Call = Annotated[AdminCall, Depends(_admit)]


async def refuse_what_is_not_read(request: Request) -> None:
    """A change must not go ahead because its `dry_run` was in the wrong place."""
    if request.method == "GET":
        return
    route: APIRoute = request.scope["route"]
    if request.query_params and not route.dependant.query_params:
        remedy = "Put everything in its JSON body." if route.body_field else "It has no options."
        raise Problem(422, f"This call takes no query string. {remedy}")
    if not (route.body_field or route.openapi_extra) and await request.body() not in (b"", b"{}"):
        raise Problem(422, "This call takes no body. Its options, if any, go in the query string.")


def answer(result: object) -> Response:
    """Encoded as `--json` encodes it, so the API and the CLI have the same fields."""
    return Response(msgspec.json.encode(result), media_type="application/json")
