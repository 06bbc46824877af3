"""The routes that show the pipeline: its totals, its status now, its history, one event."""

from collections import Counter

from fastapi import APIRouter, Request, Response

from fanline.dead_letters.browse import open_by_consumer
from fanline.maintenance.accounting import trace
from fanline.maintenance.accounting.tracing import Trace
from fanline.maintenance.monitoring import list_consumers, runbook, shedding
from fanline.maintenance.monitoring.charts import Charts, Span, read_charts
from fanline.web.admin import shapes
from fanline.web.admin.calls import Call, answer
from fanline.web.routing import Problem

_STATUS_SECONDS = 4.25

router = APIRouter()


@router.get("/stats", response_model=shapes.Stats)
async def stats(call: Call) -> Response:
    """Summed over all workers, from the beginning. The rates are in percent."""
    await call.archive_first()
    consumers = await list_consumers(call.db, retired=True)
    outcomes = sum((Counter(each.outcomes) for each in consumers), Counter[str]())
    done, dead, retried = outcomes["done"], outcomes["dead"], outcomes["retried"]
    total = done + dead + retried
    closed = [each.breaker == "closed" for each in consumers if each.state != "retired"]
    letters = Counter({name or "": n for name, n in (await open_by_consumer(call.db)).items()})
    rates = (round(100 * part / (total or 1), 2) for part in (done, dead, retried))
    return answer(
        shapes.Stats(
            shapes.Executions(total, done, dead, retried, *rates),
            shapes.Circuits(len(closed), closed.count(False), closed.count(True)),
            shapes.OpenLetters(letters.total(), letters),
        )
    )


@router.get("/trace", response_model=Trace)
async def trace_event(call: Call, event_id: str) -> Response:
    """What `fanline trace --json` prints. The id is no part of the path, since it is any text."""
    await call.archive_first()
    return answer(await trace(call.db, event_id))


@router.get("/status", response_model=shapes.StatusWithFigures | shapes.StatusWithoutFigures)
async def pipeline_status(request: Request) -> Response:
    """What `fanline status --json` prints. It answers within 5 s, whatever the servers do."""
    verdict = await request.app.state.watcher.verdict(_STATUS_SECONDS)
    shown = verdict.as_json() | {"drills_allowed": request.app.state.drills_allowed}
    if verdict.status:
        shown["shedding_effect"] = shedding.EFFECTS[verdict.status.shedding_level]
    return answer(shown)


@router.get("/runbook/{kind}", response_model=runbook.Section)
async def runbook_section(kind: str) -> Response:
    """For a concern's `kind`. It needs no server."""
    if not (section := runbook.section(kind)):
        raise Problem(404, "There is no such kind of concern. /retry/status names those that hold.")
    return answer(section)


@router.get("/history", response_model=Charts)
async def charts(call: Call, span: Span = "hour") -> Response:
    """Each consumer's rates, depths, lag and handler time, and what happened to it."""
    return answer(await read_charts(call.db, span))
