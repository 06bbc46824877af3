"""Gathers the admin routes under /retry, which the guard keeps behind FANLINE_ADMIN_TOKEN."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import APIRouter, Depends, FastAPI

from fanline.lifecycle import in_background
from fanline.maintenance.monitoring.watching import Watcher
from fanline.web.admin import calls, controls, events, letters, overview


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    app.state.admin_slots = asyncio.Semaphore(calls.MAX_AT_ONCE)
    app.state.watcher = Watcher(app.state.settings)
    app.state.drills_allowed = allowed = controls.DrillSettings.load().allow_drills
    async with in_background(*([controls.end_drills(app.state.settings)] if allowed else [])):
        yield
    await app.state.watcher.close()


router = APIRouter(prefix="/retry", tags=["Admin"], lifespan=_lifespan)
for part in (overview, controls, letters, events):
    router.include_router(part.router, dependencies=[Depends(calls.refuse_what_is_not_read)])
