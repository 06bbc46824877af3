"""The routes that sum the pipeline up: its totals, its status now, and its last hour."""

import asyncio
import math
import time
from collections import Counter, deque
from itertools import pairwise

from fastapi import APIRouter, Response

from fanline.dead_letters.browse import open_by_consumer
from fanline.maintenance.monitoring import (
    Sample,
    Status,
    history,
    list_consumers,
    read_status,
    shedding,
)
from fanline.maintenance.monitoring.samples import rates_between
from fanline.postgres import database
from fanline.settings import Settings
from fanline.web.admin.calls import Call, answer
from fanline.web.admin.picking import archive_first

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
        self._turn = asyncio.Lock()
        self._recent: deque[tuple[float, Status]] = deque()

    async def read(self, db: database.Connection) -> Status:
        recent = self._recent
        async with database.deadline(self._settings, _DEADLINE_SECONDS), self._turn:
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
    await archive_first(call)
    consumers = await list_consumers(call.db, retired=True)
    outcomes = sum((Counter(each.outcomes) for each in consumers), Counter[str]())
    done, dead, retried = outcomes["done"], outcomes["dead"], outcomes["retried"]
    total = done + dead + retried
    closed = [each.breaker == "closed" for each in consumers if each.state != "retired"]
    letters = {name or "": count for name, count in (await open_by_consumer(call.db)).items()}
    return answer(
        {
            "execution_stats": {
                "total_executed": total,
                "successful": done,
                "failed": dead,
                "retried": retried,
                "success_rate": _percent(done, total),
                "failure_rate": _percent(dead, total),
                "retry_rate": _percent(retried, total),
            },
            "circuit_breaker_stats": {
                "total_circuit_breakers": len(closed),
                "open_circuits": closed.count(False),
                "closed_circuits": closed.count(True),
            },
            "dead_letter_stats": {
                "total_dead_letters": sum(letters.values()),
                "by_task_type": letters,
            },
        }
    )


@router.get("/status")
async def pipeline_status(call: Call) -> Response:
    """What `fanline status --json` prints."""
    state = call.request.app.state
    status = await state.snapshots.read(call.db)
    effect = shedding.EFFECTS[status.shedding_level]
    return answer(
        vars(status) | {"shedding_effect": effect, "drills_allowed": state.drills_allowed}
    )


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


def _percent(part: int, total: int) -> float:
    return round(100 * part / total, 2) if total else 0.0
