"""The routes that steer consumers and jobs: breakers, drills, pauses and runs."""

from functools import partial
from typing import Annotated

from fastapi import APIRouter, Query, Response
from pydantic import Field

from fanline.errors import FanlineError, UsageError
from fanline.jobs import manual
from fanline.jobs.explaining import advice_for, explained, explained_runs
from fanline.jobs.scheduler import learn_of_deaths
from fanline.lifecycle import repeat_with
from fanline.maintenance import control
from fanline.maintenance.control.consumers import pause_message
from fanline.maintenance.monitoring import ConsumerState, find_consumer, list_consumers
from fanline.postgres import database
from fanline.settings import EnvironmentSettings, Settings
from fanline.store import consumers
from fanline.store.jobs import Definition
from fanline.web.admin import shapes
from fanline.web.admin.calls import Call, Parameters, answer
from fanline.web.routing import Problem

_DRILL_ERROR = "A drill: nothing has failed, and it ends by itself."
Limit = Annotated[int, Query(ge=1, le=1000)]

router = APIRouter()


class DrillSettings(EnvironmentSettings):
    allow_drills: bool = False


class Drill(Parameters):
    task_type: str
    seconds: float = Field(10, gt=0, le=300)


class RunRequest(Parameters):
    tick: str | None = None


@router.get("/circuit-breakers", response_model=shapes.Breakers)
async def list_breakers(call: Call) -> Response:
    return answer(shapes.Breakers([_breaker(each) for each in await list_consumers(call.db)]))


@router.post("/circuit-breakers/{task_type}/reset", response_model=shapes.ResetBreaker)
async def reset_breaker(call: Call, task_type: str) -> Response:
    """Closes it. An outage that lasts opens it again."""
    was_open = await control.reset_breaker(call.db, task_type)
    breaker = _breaker(await find_consumer(call.db, task_type))
    return answer(shapes.ResetBreaker(**vars(breaker), was_open=was_open))


@router.post("/simulate-failure", response_model=shapes.DrilledBreaker)
async def simulate_failure(call: Call, drill: Annotated[Drill, Query()]) -> Response:
    """Opens the breaker for some seconds, as an outage would. Needs FANLINE_ALLOW_DRILLS."""
    if not call.request.app.state.drills_allowed:
        raise Problem(403, "Drills are off. Set FANLINE_ALLOW_DRILLS=true for `fanline serve`.")
    name = (await find_consumer(call.db, drill.task_type)).name
    if not (ends_at := await consumers.begin_drill(call.db, name, drill.seconds, _DRILL_ERROR)):
        raise FanlineError(f"The breaker of {name} is open already. Wait, or reset it.")
    breaker = _breaker(await find_consumer(call.db, name))
    return answer(shapes.DrilledBreaker(**vars(breaker), ends_at=ends_at))


async def end_drills(settings: Settings) -> None:
    """Ends each drill when it is due. A worker would too, but the consumer may have none."""
    end_due = partial(consumers.end_due_drills, error=_DRILL_ERROR)
    await repeat_with(partial(database.connection, settings), end_due, 0.5)


@router.post("/consumers/{name}/pause", response_model=shapes.Paused)
async def pause_consumer(call: Call, name: str) -> Response:
    """`stopped` tells whether all its workers had stopped by the time of the answer."""
    stopped = await control.pause(call.settings, call.db, name, by=call.actor)
    return answer(shapes.Paused(name, stopped, pause_message(name, stopped=stopped)))


@router.post("/consumers/{name}/resume", response_model=shapes.Resumed)
async def resume_consumer(call: Call, name: str) -> Response:
    return answer(shapes.Resumed(name, await control.resume(call.db, name)))


@router.get("/jobs", response_model=shapes.Jobs)
async def list_jobs(call: Call, limit: Limit = 5) -> Response:
    """Those that a scheduler has stored, each with its next tick and its latest `limit` runs."""
    await learn_of_deaths(call.settings, call.db)
    return answer(shapes.Jobs(await manual.summaries(call.db, {}, recent=limit)))


@router.get("/jobs/{name}/runs", response_model=shapes.Runs)
async def list_job_runs(call: Call, name: str, limit: Limit = 20) -> Response:
    job = await _find_job(call, name)
    await learn_of_deaths(call.settings, call.db)
    runs = await explained_runs(call.db, job.name, limit=limit)
    return answer(shapes.Runs(runs, await advice_for(call.db, job)))


@router.post("/jobs/{name}/runs", response_model=shapes.RequestedRun)
async def run_job(call: Call, name: str, asked: Annotated[RunRequest, Query()]) -> Response:
    """Asks for a run now. With `tick` it is the run of that time, which happens only once.

    Without, `advice` tells of a failed or held run that this one leaves as it is.
    """
    wanted = None if asked.tick is None else manual.parse_tick(asked.tick)
    job = await _find_job(call, name)
    begun = await manual.request_run(call.settings, call.db, job, wanted, actor=call.actor)
    [run], advice = await explained(call.db, [begun]), await advice_for(call.db, job)
    return answer(shapes.RequestedRun(**vars(run), advice=None if wanted else advice))


def _breaker(of: ConsumerState) -> shapes.Breaker:
    is_drill = of.breaker_error == _DRILL_ERROR
    return shapes.Breaker(of.name, of.breaker, of.breaker_opened_at, of.breaker_error, is_drill)


async def _find_job(call: Call, name: str) -> Definition:
    try:
        return await manual.find_job(call.db, {}, name)
    except UsageError as error:
        raise Problem(404, str(error)) from error
