"""Runs the app under uvicorn."""

import asyncio
import errno
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from fanline.errors import FanlineError, UsageError
from fanline.lifecycle import wait_any
from fanline.logs import log
from fanline.loopback import is_loopback
from fanline.migrations import runner
from fanline.postgres import database
from fanline.settings import Settings
from fanline.web.app import create_app


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, stop: asyncio.Event) -> None:
        super().__init__(config)
        self._stop = stop

    async def main_loop(self) -> None:
        """uvicorn's own wakes ten times a second. Tick 0 renews the Date header."""
        while not (self._stop.is_set() or await self.on_tick(0)):
            await wait_any(self._stop, timeout=1)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # The process has its own handlers; uvicorn's would raise the signal again.


def url_of(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def listen(settings: Settings, host: str, port: int) -> socket.socket:
    tokens = {"FANLINE_API_TOKEN": settings.api_token, "FANLINE_ADMIN_TOKEN": settings.admin_token}
    missing = [name for name, token in tokens.items() if not token]
    if missing and not is_loopback(host):
        raise UsageError(
            f"Listening on {host!r} needs both tokens, or anyone who reaches it could post as any "
            f"user or discard events. Set {' and '.join(missing)}, or leave out --host."
        )
    try:
        family, *_, address = socket.getaddrinfo(
            "127.0.0.1" if host == "localhost" else host, port, type=socket.SOCK_STREAM
        )[0]
        return socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        cause = f"Cannot listen on {host}:{port}: {error}. Pass another --host or --port."
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            cause = f"Port {port} on {host} is taken. Stop its listener, or pass another --port."
        raise FanlineError(cause) from error


async def serve(settings: Settings, stop: asyncio.Event, *, host: str, port: int) -> None:
    """After `stop`, it finishes the requests that it has begun."""
    async with database.connection(settings) as db:
        apps = await runner.installed(db)
    with listen(settings, host, port) as listener:
        # Connections inherit it. Without it, asyncio holds a body back behind its headers.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        config = uvicorn.Config(
            create_app(settings, stop, apps),
            lifespan="on",
            ws="none",
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            # Longer than the 60 s of common load balancers, so that they close first.
            timeout_keep_alive=75,
            timeout_graceful_shutdown=20,
        )
        url = url_of(host, listener.getsockname()[1])
        log.info("Serving", url=url, console=f"{url}/console", docs=f"{url}/docs")
        await _Server(config, stop).serve([listener])
