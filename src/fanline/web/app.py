"""Puts the FastAPI app together, with its probes and its OpenAPI document."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, FastAPI, Request

from fanline.apps import App, available
from fanline.migrations.runner import require_current
from fanline.observability import routes as metrics
from fanline.postgres import database
from fanline.settings import Settings
from fanline.web import problems, swagger
from fanline.web.admin import routes as admin
from fanline.web.console import routes as console
from fanline.web.guard import Guard, zone_of

POOL_SIZE = 10
_READY_SECONDS = 2

probes = APIRouter(tags=["Health"])


@probes.get("/healthz")
async def alive() -> dict[str, str]:
    """Answers for as long as the process runs."""
    return {"status": "ok"}


@probes.get("/readyz")
async def ready(request: Request) -> dict[str, str]:
    """503 unless PostgreSQL answers and is migrated. Writes need neither the broker nor Redis."""
    state = request.app.state
    async with database.deadline(state.settings, _READY_SECONDS), state.pool.connection() as db:
        await require_current(db)
    return {"status": "ok"}


class _DescribedApp(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """Adds what FastAPI cannot see: the problem document and the guard's tokens."""
        document, settings = super().openapi(), self.state.settings
        tokens = {"api": settings.api_token, "admin": settings.admin_token}
        schemes = {zone: {"type": "http", "scheme": "bearer"} for zone in tokens if tokens[zone]}
        components = document.setdefault("components", {})
        components.setdefault("schemas", {})["Problem"] = problems.SCHEMA
        components["securitySchemes"] = schemes
        for path, operations in document["paths"].items():
            if (zone := zone_of(path)) in schemes:
                for operation in operations.values():
                    operation["security"] = [{zone: []}]
        return document


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with database.pool(app.state.settings, size=POOL_SIZE) as app.state.pool:
        yield


def create_app(
    settings: Settings, stop: asyncio.Event | None = None, apps: Sequence[App] = available()
) -> FastAPI:
    """Its lifespan opens the pool, so a test has to run that too. `stop` ends long admin calls."""
    app = _DescribedApp(
        title="fanline",
        summary="For your own backend and your operators to call.",
        version=version("fanline"),
        lifespan=_lifespan,
        responses=problems.RESPONSES,
        exception_handlers=problems.HANDLERS,
        generate_unique_id_function=lambda route: route.name,
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        telemetry=metrics.TELEMETRY,
    )
    app.state.settings = settings
    app.state.stopping = stop or asyncio.Event()
    own = (probes, metrics.router, admin.router, console.router, swagger.router)
    for router in (*(each.routes() for each in apps), *own):
        app.include_router(router)
    app.add_middleware(Guard, api_token=settings.api_token, admin_token=settings.admin_token)
    return app
