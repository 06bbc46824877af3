"""All HTTP routes of the post service, and what they keep while the server runs."""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager

from fastapi import APIRouter, FastAPI

from fanline.consumers.analytics import routes as analytics
from fanline.consumers.timeline import routes as timeline
from fanline.producers import posts, users
from fanline.producers.devices import routes as devices
from fanline.producers.submitting import Submitter


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    app.state.submitter = Submitter(app.state.settings, app.state.pool)
    async with aclosing(app.state.submitter):
        yield


router = APIRouter(lifespan=_lifespan)
for module in (posts, users, devices, timeline, analytics):
    router.include_router(module.router)
