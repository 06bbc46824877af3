"""The routes that show the pipeline: its totals, its status now, its last hour, one event."""

import asyncio
import math
import time
from collections import Counter, deque
from itertools import pairwise

from fastapi import APIRouter, Response

from fanline.dead_letters.browse import open_by_consumer
from fanline.maintenance.accounting import trace
from fanline.maintenance.monitoring import Status, list_consumers, read_status, shedding
from fanline.postgres import database
from fanline.settings import Settings
from fanline.store.samples import Sample, history, rates_between
from fanline.web.admin.calls import Call, answer

MAX_POINTS = 360
_MIN_STEP_SECONDS = 3  # Workers report once a second, so a shorter step would jitter.
_GAP_SECONDS = 30
_FRESH_SECONDS = 0.5
_RATE_SECONDS = 6
_DEADLINE_SECONDS = 30

router = APIRouter()


class Snapshots:
    """Shares one reading among all who watch, and reckons rates from the readings before it."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._lock = asyncio.Lock()
        self._recent: deque[tuple[float, Status]] = deque()

    async def read(self, db: database.Connection) -> Status:
        recent = self._recent
        async with database.deadline(self._settings, _DEADLINE_SECONDS), self._lock:
            now = time.monotonic()
            while recent and now - recent[0][0] > _RATE_SECONDS:
                recent.popleft()
            if not recent or now - recent[-1][0] > _FRESH_SECONDS:
                old_enough = recent and now - recent[0][0] > 1
                earlier = recent[0][1].as_sample() if old_enough else None
                status = await read_status(self._settings, db, earlier)
                recent.append((time.monotonic(), status))
            return recent[-1][1]


@router.get("/stats")
async def stats(call: Call) -> Response:
    """Summed over all workers, from the beginning. The rates are in percent."""
    await call.archive_first()
    consumers = await list_consumers(call.db, retired=True)
    outcomes = sum((Counter(each.outcomes) for each in consumers), Counter[str]())
    done, dead, retried = outcomes["done"], outcomes["dead"], outcomes["retried"]
    total = done + dead + retried
    closed = [each.breaker == "closed" for each in consumers if each.state != "retired"]
    letters = Counter({name or "": n for name, n in (await open_by_consumer(call.db)).items()})
    executions = {"total_executed": total, "successful": done, "failed": dead, "retried": retried}
    shares = {"success_rate": done, "failure_rate": dead, "retry_rate": retried}
    rates = {name: round(100 * part / (total or 1), 2) for name, part in shares.items()}
    circuits = {"open_circuits": closed.count(False), "closed_circuits": closed.count(True)}
    return answer(
        {
            "execution_stats": executions | rates,
            "circuit_breaker_stats": {"total_circuit_breakers": len(closed)} | circuits,
            "dead_letter_stats": {"total_dead_letters": letters.total(), "by_task_type": letters},
        }
    )


@router.get("/trace")
async def trace_event(call: Call, event_id: str) -> Response:
    """What `fanline trace --json` prints. The id is no part of the path, since it is any text."""
    await call.archive_first()
    return answer(await trace(call.db, event_id))


@router.get("/status")
async def pipeline_status(call: Call) -> Response:
    """What `fanline status --json` prints."""
    state = call.request.app.state
    status = await state.snapshots.read(call.db)
    effect, drills = shedding.EFFECTS[status.shedding_level], state.drills_allowed
    return answer(vars(status) | {"shedding_effect": effect, "drills_allowed": drills})


@router.get("/history")
async def last_hour(call: Call) -> Response:
    """Each consumer's rates and depths, from the monitor's samples."""
    return answer({"points": plot_points(await history(call.db))})


def plot_points(samples: list[Sample]) -> list[dict[str, object]]:
    """Rates are averaged over each step. Depths are its highest, so that no spike is lost."""
    if not samples:
        return []
    covered = (samples[-1].at - samples[0].at).total_seconds()
    step = max(math.ceil(covered / (MAX_POINTS - 1)), _MIN_STEP_SECONDS)
    points, run = [], samples[:1]
    for sample in samples[1:]:
        run.append(sample)
        if (sample.at - run[0].at).total_seconds() >= step:
            points.append(_point(run))
            run = [sample]
    return points


def _point(run: list[Sample]) -> dict[str, object]:
    consumers = {}
    for name in run[-1].consumers:
        if rates := rates_between(run[0], run[-1], name):
            seen = [sample.consumers[name] for sample in run[1:] if name in sample.consumers]
            consumers[name] = {
                "done": round(rates.done, 2),
                "failed": round(rates.failed, 2),
                "backlog": max(figures.backlog for figures in seen),
                "retrying": max(figures.retrying for figures in seen),
            }
    return {
        "at": run[-1].at,
        "after_gap": any((b.at - a.at).total_seconds() > _GAP_SECONDS for a, b in pairwise(run)),
        "outbox": max(sample.outbox for sample in run[1:]),
        "shedding_level": max(sample.level for sample in run[1:]),
        "consumers": consumers,
    }
