"""Work that lasts as long as its request: it reports progress, and ends when the caller leaves.

Nothing is kept between requests, so any `fanline serve` can take any call.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine
from contextlib import aclosing, suppress
from typing import Any

import msgspec
from fastapi import Response
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from fanline.errors import FanlineError
from fanline.postgres import database
from fanline.web.admin.calls import AdminCall, answer

LINES = "application/x-ndjson"
_TICK_SECONDS = 0.1


class Watch:
    """Stands between the work and its request."""

    def __init__(self) -> None:
        self.cancel = asyncio.Event()
        self.progress: object = {"done": 0}

    def report(self, progress: object) -> None:
        self.progress = progress

    def count(self, done: int) -> None:
        """For work that knows no `cancel`. It calls this between its transactions."""
        self.report({"done": done})
        if self.cancel.is_set():
            raise FanlineError(f"Interrupted after {done:,} letters. Call again for the rest.")


Work = Callable[[Watch], Coroutine[Any, Any, object]]


async def carry_out(call: AdminCall, work: Work) -> Response:
    """Answers with the result, or with a line of progress per tick if the caller accepts that."""
    if LINES in call.request.headers.get("accept", ""):
        return _Stream(_lines(call, work), media_type=LINES)
    async for report in _reports(call, work):
        last = report
    return answer(last["result"])


def download(call: AdminCall, pieces: AsyncGenerator[bytes], name: str, kind: str) -> Response:
    async def while_wanted() -> AsyncIterator[bytes]:
        async with aclosing(pieces):
            async for piece in pieces:
                if await call.request.is_disconnected():
                    return
                yield piece

    headers = {"Content-Disposition": f'attachment; filename="{name}"'}
    return _Stream(while_wanted(), headers=headers, media_type=kind)


class _Stream(StreamingResponse):
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Starlette would answer a disconnect by cancelling, in the middle of a statement.
        self.headers["X-Accel-Buffering"] = "no"
        await self.stream_response(send)


async def _lines(call: AdminCall, work: Work) -> AsyncIterator[bytes]:
    try:
        with database.explained(call.settings):
            async for report in _reports(call, work):
                yield msgspec.json.encode(report) + b"\n"
    except FanlineError as error:  # The status has been sent already.
        yield msgspec.json.encode({"error": str(error)}) + b"\n"


async def _reports(call: AdminCall, work: Work) -> AsyncIterator[dict[str, object]]:
    watch, request = Watch(), call.request
    running = asyncio.create_task(work(watch))
    try:
        while not (await asyncio.wait([running], timeout=_TICK_SECONDS))[0]:
            if request.app.state.stopping.is_set() or await request.is_disconnected():
                watch.cancel.set()
            yield {"progress": watch.progress}
        yield {"result": running.result()}
    finally:
        if running.cancel():
            with suppress(asyncio.CancelledError):
                await running
