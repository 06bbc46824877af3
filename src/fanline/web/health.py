"""The probes of a load balancer or an orchestrator."""

from fastapi import APIRouter, Request
from pydantic import BaseModel

from fanline.migrations.runner import require_current
from fanline.postgres import database
from fanline.web.routing import Database

_READY_SECONDS = 2

router = APIRouter(tags=["Health"])


class Health(BaseModel):
    status: str = "ok"


@router.get("/healthz")
async def alive() -> Health:
    """Answers for as long as the process runs."""
    return Health()


@router.get("/readyz")
async def ready(request: Request, pool: Database) -> Health:
    """503 unless PostgreSQL answers and is migrated. Writes need neither the broker nor Redis."""
    settings = request.app.state.settings
    async with database.deadline(settings, _READY_SECONDS), pool.connection() as db:
        await require_current(db)
    return Health()
