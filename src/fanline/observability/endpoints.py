"""`/healthz`, `/readyz` and `/metrics` for the processes that are not `serve`.

They are answered on threads: a busy event loop does not delay a probe, nor a scrape the work.
"""

import asyncio
import errno
import hmac
import json
import socket
import socketserver
import threading
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any, Generic, TypeVar

import structlog

from fanline.errors import FanlineError, UsageError
from fanline.loopback import is_loopback, names_loopback
from fanline.observability.exposition import CONTENT_TYPE
from fanline.observability.readiness import why_not_ready
from fanline.settings import Settings

log = structlog.get_logger()

Answer = TypeVar("Answer")
Scrape = Callable[[], Coroutine[Any, Any, bytes]]

MAX_CONNECTIONS = 32
_IDLE_SECONDS = 5
_FRESH_SECONDS = 0.5


class _Shared(Generic[Answer]):
    """Callers that come together share one answer, so a flood of them costs the servers little."""

    def __init__(self, find: Callable[[], Coroutine[Any, Any, Answer]]) -> None:
        self._find = find
        self._lock = threading.Lock()
        self._latest: tuple[float, Answer] | None = None

    def get(self) -> Answer:
        with self._lock:
            if self._latest is None or time.monotonic() - self._latest[0] > _FRESH_SECONDS:
                answer = asyncio.run(self._find())
                self._latest = (time.monotonic(), answer)
            return self._latest[1]


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = MAX_CONNECTIONS

    def __init__(self, host: str, port: int, settings: Settings, scrape: Scrape) -> None:
        self.token = settings.admin_token.encode()
        self.readiness = _Shared(lambda: why_not_ready(settings))
        self.metrics = _Shared(scrape)
        self._room = threading.Semaphore(MAX_CONNECTIONS)
        name = "127.0.0.1" if host == "localhost" else host
        self.address_family, *_, address = socket.getaddrinfo(name, port, type=self.socket_type)[0]
        super().__init__(address, _Request)  # type: ignore[arg-type]

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._room.acquire(blocking=False)

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            with suppress(ConnectionError):
                super().finish_request(request, client_address)
        finally:
            self._room.release()

    def handle_error(self, request: Any, client_address: Any) -> None:
        log.exception("A probe or a scrape failed")


class _Request(BaseHTTPRequestHandler):
    server: _Server
    timeout = _IDLE_SECONDS

    def do_GET(self) -> None:
        match self.path.partition("?")[0]:
            case "/readyz" if reason := self.server.readiness.get():
                self._refuse(503, reason)
            case "/healthz" | "/readyz":
                self._answer(200, "application/json", b'{"status":"ok"}')
            case "/metrics" if self._may_scrape():
                self._answer(200, CONTENT_TYPE, self.server.metrics.get())
            case "/metrics" if self.server.token:
                self._refuse(401, "Send `Authorization: Bearer` with FANLINE_ADMIN_TOKEN.")
            case "/metrics":
                self._refuse(403, "Ask at a loopback address, or set FANLINE_ADMIN_TOKEN.")
            case _:
                self._refuse(404, "This port has /healthz, /readyz and /metrics.")

    def do_HEAD(self) -> None:
        self.do_GET()

    def log_message(self, format: str, *args: Any) -> None:
        """Probes would fill the log."""

    def _may_scrape(self) -> bool:
        if self.server.token:
            scheme, _, given = self.headers.get("Authorization", "").partition(" ")
            return scheme.lower() == "bearer" and hmac.compare_digest(
                given.strip().encode("latin-1"), self.server.token
            )
        return names_loopback(self.headers.get("Host", "localhost"))

    def _refuse(self, status: int, detail: str) -> None:
        problem = {"title": HTTPStatus(status).phrase, "status": status, "detail": detail}
        self._answer(status, "application/problem+json", json.dumps(problem).encode())

    def _answer(self, status: int, content_type: str, body: bytes) -> None:
        self.send_response_only(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        if status == HTTPStatus.UNAUTHORIZED:
            self.send_header("WWW-Authenticate", "Bearer")
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


@contextmanager
def listening(settings: Settings, host: str, port: int, scrape: Scrape) -> Iterator[int]:
    """Yields the port."""
    if not settings.admin_token and not is_loopback(host):
        raise UsageError(
            f"FANLINE_METRICS_HOST is {host!r}, where others could read the metrics. Set "
            "FANLINE_ADMIN_TOKEN, or unset the host."
        )
    try:
        server = _Server(host, port, settings, scrape)
    except (OSError, UnicodeError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise FanlineError(
                f"Port {port} on {host} is taken. Give each process its own FANLINE_METRICS_PORT."
            ) from error
        raise FanlineError(
            f"Cannot listen on {host}:{port}: {error}. Check FANLINE_METRICS_HOST and "
            "FANLINE_METRICS_PORT."
        ) from error
    with server:
        threading.Thread(target=server.serve_forever, args=[0.2], daemon=True).start()
        port = server.server_address[1]
        log.info("Serving health and metrics", host=host, port=port)
        try:
            yield port
        finally:
            server.shutdown()
