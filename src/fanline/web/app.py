"""Puts the FastAPI app together."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from importlib.metadata import version

from fastapi import FastAPI

from fanline.apps import App, available
from fanline.lifecycle import in_background
from fanline.observability import routes as metrics
from fanline.postgres import database
from fanline.settings import Settings
from fanline.web import health, swagger
from fanline.web.admin import routes as admin
from fanline.web.console import routes as console
from fanline.web.guard import Guard
from fanline.web.openapi import DescribedApp
from fanline.web.problems import HANDLERS

POOL_SIZE = 10


def create_app(
    settings: Settings, stop: asyncio.Event | None = None, apps: Sequence[App] = available()
) -> FastAPI:
    """Its lifespan opens the pool, so a test has to run that too. `stop` ends long admin calls."""

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with database.pool(settings, size=POOL_SIZE) as pool:
            app.state.pool = pool
            app.state.relay_hint = database.RelayHint(pool)
            async with in_background(app.state.relay_hint.run()):
                yield

    app = DescribedApp(
        title="fanline",
        summary="For your own backend and your operators to call.",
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
    for each in apps:
        app.include_router(each.routes())
    for module in (health, metrics, admin, console, swagger):
        app.include_router(module.router)
    app.add_middleware(Guard, api_token=settings.api_token, admin_token=settings.admin_token)
    return app
