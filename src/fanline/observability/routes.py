"""`/metrics` on the port of `serve`. Under `up` it has the metrics of every process."""

from fastapi import APIRouter, Request, Response
from fastapi.telemetry import TelemetryConfig

from fanline.observability.exposition import CONTENT_TYPE, scrape
from fanline.observability.settings import MetricsSettings

_UNTRACED = ("/healthz", "/readyz", "/metrics", "/console")
TELEMETRY: TelemetryConfig = {
    "operation_spans": False,
    "auto_configure": False,
    "exclude": lambda scope: scope["path"].startswith(_UNTRACED),
}
"""FastAPI makes a request's span by itself, once there is an exporter."""

router = APIRouter(include_in_schema=False)


@router.get("/metrics")
async def metrics(request: Request) -> Response:
    children = MetricsSettings.load().metrics_directory
    body = await scrape(request.app.state.settings, installation=True, children=children)
    return Response(body, media_type=CONTENT_TYPE)
