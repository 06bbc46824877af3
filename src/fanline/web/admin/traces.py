"""The route that tells one event's story."""

from fastapi import APIRouter, Response

from fanline.maintenance.accounting import UnknownEvent, trace
from fanline.web.admin.calls import Call, answer
from fanline.web.admin.picking import archive_first
from fanline.web.routing import Problem

router = APIRouter()


@router.get("/trace")
async def trace_event(call: Call, event_id: str) -> Response:
    """What `fanline trace --json` prints. The id is no part of the path, since it is any text."""
    await archive_first(call)
    try:
        return answer(await trace(call.db, event_id))
    except UnknownEvent as error:
        raise Problem(404, str(error)) from error
