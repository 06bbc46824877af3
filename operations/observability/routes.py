"""`/metrics` on the port of `serve`. Under `up` it has the metrics of every process."""

from fastapi import APIRouter, Request, Response

from operations.observability.exposition import CONTENT_TYPE, scrape
from operations.observability.settings import MetricsSettings

router = APIRouter(include_in_schema=False)


@router.get("/metrics")
async def metrics(request: Request) -> Response:
    children = MetricsSettings.load().metrics_directory
    body = await scrape(request.app.state.settings, installation=True, children=children)
    return Response(body, media_type=CONTENT_TYPE)
