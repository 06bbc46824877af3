"""The routes of scheduled jobs. They read the definitions that the scheduler has stored."""

from typing import Annotated

from fastapi import APIRouter, Query, Response

from fanline.errors import UsageError
from fanline.jobs import manual
from fanline.jobs.scheduler import learn_of_deaths
from fanline.store import jobs
from fanline.store.jobs import Definition
from fanline.web.admin.calls import AdminCall, Call, answer
from fanline.web.routing import Problem

Limit = Annotated[int, Query(ge=1, le=1000)]

router = APIRouter(prefix="/jobs")


@router.get("")
async def list_jobs(call: Call, limit: Limit = 5) -> Response:
    """Each with its next tick, and its latest `limit` runs."""
    await learn_of_deaths(call.settings, call.db)
    return answer({"jobs": await manual.summaries(call.db, {}, recent=limit)})


@router.get("/{name}/runs")
async def list_job_runs(call: Call, name: str, limit: Limit = 20) -> Response:
    job = await _find(call, name)
    await learn_of_deaths(call.settings, call.db)
    return answer({"runs": await jobs.runs(call.db, job.name, limit=limit)})


@router.post("/{name}/runs")
async def run_job(call: Call, name: str, tick: str | None = None) -> Response:
    """Asks for a run now. With `tick` it is the run of that time, which happens only once."""
    wanted = None if tick is None else manual.parse_tick(tick)
    job = await _find(call, name)
    return answer(await manual.request_run(call.settings, call.db, job, wanted, actor=call.actor))


async def _find(call: AdminCall, name: str) -> Definition:
    try:
        return await manual.find_job(call.db, {}, name)
    except UsageError as error:
        raise Problem(404, str(error)) from error
