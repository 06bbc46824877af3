"""`/healthz`, `/readyz` and `/metrics` for the processes that are not `serve`.

They are answered on a thread: a busy event loop does not delay a probe, nor a scrape the work.
"""

import asyncio
import socket
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import uvicorn
from starlette.responses import JSONResponse, Response
from starlette.routing import Route, Router, request_response
from uvicorn.protocols.http.h11_impl import H11Protocol

from fanline.amqp.connection import connected
from fanline.errors import FanlineError, UsageError
from fanline.logs import log
from fanline.loopback import is_loopback
from fanline.maintenance.monitoring.watching import Watcher
from fanline.observability.process import MetricsSettings
from fanline.observability.routes import scrape
from fanline.processes.environment import migrated_database
from fanline.settings import Settings
from fanline.web.guard import Guard
from fanline.web.problems import problem_response
from fanline.web.routing import Problem

MAX_CONNECTIONS = 32
_CONNECTION_SECONDS = 15
_FRESH_SECONDS = 0.5
_READY_SECONDS = 4
_OK = JSONResponse({"status": "ok"})
_UNKNOWN = problem_response(Problem(404, "This port has /healthz, /readyz and /metrics."))


async def _ready(settings: Settings) -> Response:
    server = "PostgreSQL"
    try:
        async with asyncio.timeout(_READY_SECONDS), migrated_database(settings):
            server = "RabbitMQ"
            async with connected(settings):
                return _OK
    except (FanlineError, TimeoutError):  # Anybody may ask, so the answer names no address.
        detail = f"{server} is not ready for this process. Run `fanline doctor`."
        return problem_response(Problem(503, detail))


def _shared(respond: Callable[[], Awaitable[Response]]) -> Callable[..., Awaitable[Response]]:
    """Callers that come together share one answer, so a flood of them costs the servers little."""
    turn, latest, fresh_until = asyncio.Lock(), Response(), 0.0

    async def endpoint(_request: object) -> Response:
        nonlocal latest, fresh_until
        async with turn:
            if time.monotonic() > fresh_until:
                latest, fresh_until = await respond(), time.monotonic() + _FRESH_SECONDS
            return latest

    return endpoint


class _BoundedProtocol(H11Protocol):
    def connection_made(self, transport: Any) -> None:
        """uvicorn would keep silent connections for ever, until the process had no files left."""
        super().connection_made(transport)
        has_room = len(self.connections) <= MAX_CONNECTIONS
        self.loop.call_later(_CONNECTION_SECONDS if has_room else 0, transport.abort)


@contextmanager
def listening(
    settings: Settings, own: MetricsSettings, children: Path | None, installation: bool
) -> Iterator[int]:
    """Yields the port."""
    host, port = own.metrics_host, own.metrics_port
    if not settings.admin_token and not is_loopback(host):
        raise UsageError(
            f"FANLINE_METRICS_HOST is {host!r}, where others could read the metrics. Set "
            "FANLINE_ADMIN_TOKEN, or unset the host."
        )
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:  # A TypeError for a name that cannot be encoded.
        raise FanlineError(
            f"Cannot listen on {host}:{port}: {error}. Check FANLINE_METRICS_HOST, and give each "
            "process its own FANLINE_METRICS_PORT."
        ) from error
    metrics = _shared(partial(scrape, Watcher(settings) if installation else None, children))
    routes = [
        Route("/healthz", _OK),
        Route("/readyz", _shared(partial(_ready, settings))),
        Route("/metrics", Guard(request_response(metrics), "", settings.admin_token)),
        Route("/{other:path}", _UNKNOWN),
    ]
    config = uvicorn.Config(
        Router(routes),
        http=_BoundedProtocol,
        headers=[("connection", "close")],
        log_config=None,
        log_level="warning",
        proxy_headers=False,
        timeout_graceful_shutdown=1,
    )
    server, port = uvicorn.Server(config), listener.getsockname()[1]
    thread = threading.Thread(target=server.run, args=[[listener]], name="endpoints", daemon=True)
    thread.start()
    log.info("Serving health and metrics", host=host, port=port)
    try:
        yield port
    finally:
        server.should_exit = True
        thread.join()
