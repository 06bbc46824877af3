"""Gathers the admin routes under /retry, which the guard keeps behind FANLINE_ADMIN_TOKEN."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import APIRouter, FastAPI

from fanline.lifecycle import in_background
from fanline.web.admin import (
    breakers,
    calls,
    drills,
    jobs,
    letter_changes,
    letter_reads,
    overview,
    traces,
)


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    settings = app.state.settings
    app.state.admin_slots = asyncio.Semaphore(calls.MAX_AT_ONCE)
    app.state.snapshots = overview.Snapshots(settings)
    app.state.drills_allowed = allowed = drills.DrillSettings.load().allow_drills
    async with in_background(*([drills.end_when_due(app.state.pool)] if allowed else [])):
        yield


router = APIRouter(prefix="/retry", tags=["Admin"], lifespan=_lifespan)
for part in (overview, breakers, letter_reads, letter_changes, traces, jobs):
    router.include_router(part.router)
