"""The routes that hold a consumer back or let it go: breakers, drills and pauses."""

from typing import Annotated

from fastapi import APIRouter, Query, Response
from pydantic import Field

from fanline.maintenance import control
from fanline.maintenance.monitoring import ConsumerState, find_consumer, list_consumers
from fanline.web.admin import drills
from fanline.web.admin.calls import Call, Parameters, answer
from fanline.web.routing import Problem

router = APIRouter()


class Drill(Parameters):
    task_type: str
    seconds: float = Field(10, gt=0, le=300)


@router.get("/circuit-breakers")
async def list_breakers(call: Call) -> Response:
    return answer({"circuit_breakers": [_breaker(each) for each in await list_consumers(call.db)]})


@router.post("/circuit-breakers/{task_type}/reset")
async def reset_breaker(call: Call, task_type: str) -> Response:
    """Closes it. An outage that lasts opens it again."""
    was_open = await control.reset_breaker(call.db, task_type)
    return answer(_breaker(await find_consumer(call.db, task_type)) | {"was_open": was_open})


@router.post("/simulate-failure")
async def simulate_failure(call: Call, drill: Annotated[Drill, Query()]) -> Response:
    """Opens the breaker for some seconds. Needs FANLINE_ALLOW_DRILLS."""
    if not call.request.app.state.drills_allowed:
        raise Problem(403, "Drills are off. Set FANLINE_ALLOW_DRILLS=true for `fanline serve`.")
    ends_at = await drills.begin(call.db, drill.task_type, drill.seconds)
    return answer(_breaker(await find_consumer(call.db, drill.task_type)) | {"ends_at": ends_at})


@router.post("/consumers/{name}/pause")
async def pause_consumer(call: Call, name: str) -> Response:
    """`stopped` tells whether all its workers had stopped by the time of the answer."""
    stopped = await control.pause(call.settings, call.db, name, by=call.actor)
    return answer({"name": name, "stopped": stopped})


@router.post("/consumers/{name}/resume")
async def resume_consumer(call: Call, name: str) -> Response:
    return answer({"name": name, "was_paused": await control.resume(call.db, name)})


def _breaker(consumer: ConsumerState) -> dict[str, object]:
    return {
        "task_type": consumer.name,
        "state": consumer.breaker,
        "opened_at": consumer.breaker_opened_at,
        "error": consumer.breaker_error,
        "drill": consumer.breaker_error == drills.DRILL,
    }
