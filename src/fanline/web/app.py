"""Puts the FastAPI app together."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from importlib.metadata import version

from fastapi import FastAPI

from fanline.consumers.analytics import routes as analytics
from fanline.consumers.timeline import routes as timeline
from fanline.lifecycle import in_background
from fanline.observability import routes as metrics
from fanline.postgres import database
from fanline.producers import posts, users
from fanline.producers.devices import routes as devices
from fanline.producers.submitting import Submitter
from fanline.settings import Settings
from fanline.web import health, swagger
from fanline.web.admin import routes as admin
from fanline.web.console import routes as console
from fanline.web.guard import Guard
from fanline.web.openapi import DescribedApp
from fanline.web.problems import HANDLERS

POOL_SIZE = 10
ROUTERS = (
    posts.router,
    users.router,
    devices.router,
    timeline.router,
    analytics.router,
    health.router,
    metrics.router,
    admin.router,
    console.router,
    swagger.router,
)


def create_app(settings: Settings, stop: asyncio.Event | None = None) -> FastAPI:
    """Its lifespan opens the pool, so a test has to run that too. `stop` ends long admin calls."""

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with database.pool(settings, size=POOL_SIZE) as pool:
            app.state.pool = pool
            app.state.relay_hint = database.RelayHint(pool)
            app.state.submitter = Submitter(settings, pool)
            async with in_background(app.state.relay_hint.run()), aclosing(app.state.submitter):
                yield

    app = DescribedApp(
        title="fanline",
        summary="Posts, follows, timelines, devices and analytics, for your own backend to call.",
        version=version("fanline"),
        lifespan=lifespan,
        exception_handlers=HANDLERS,
        generate_unique_id_function=lambda route: route.name,
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        telemetry=metrics.TELEMETRY,
    )
    app.state.settings = settings
    app.state.stopping = stop or asyncio.Event()
    for router in ROUTERS:
        app.include_router(router)
    app.add_middleware(Guard, api_token=settings.api_token, admin_token=settings.admin_token)
    return app
