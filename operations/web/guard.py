"""Decides who may call, and how much they may send. Plain ASGI, since every request pays for it."""

import hmac
import ipaddress
from functools import lru_cache

from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fanline.web import Problem
from operations.web.problems import problem_response

MAX_REQUEST_BYTES = 256 * 1024
_TOO_LARGE = f"The request's body is above the limit of {MAX_REQUEST_BYTES:,} bytes."
OPEN_PATHS = frozenset({"/healthz", "/readyz", "/docs", "/openapi.json"})
"""What answers without the token."""

Headers = dict[bytes, bytes]


class Guard:
    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app = app
        self._token = token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        headers = dict(scope["headers"])
        try:
            if scope["path"] not in OPEN_PATHS:
                self._require_caller(scope["method"], headers)
            _require_small_body(headers)
        except Problem as problem:
            await problem_response(problem)(scope, receive, send)
        else:
            await self._app(scope, _limited(receive), send)

    def _require_caller(self, method: str, headers: Headers) -> None:
        if self._token:
            require_bearer(headers, self._token, "FANLINE_API_TOKEN")
        else:
            _require_local_caller(method, headers)


def require_bearer(headers: Headers, token: bytes, setting: str) -> None:
    scheme, _, given = headers.get(b"authorization", b"").partition(b" ")
    if scheme.lower() != b"bearer" or not hmac.compare_digest(given.strip(), token):
        raise Problem(
            401,
            f"The token is missing or wrong. Send `Authorization: Bearer` with {setting}.",
            {"WWW-Authenticate": "Bearer"},
        )


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _require_local_caller(method: str, headers: Headers) -> None:
    """Listening on loopback keeps other machines out, but not the pages in a local browser."""
    host = headers.get(b"host", b"localhost")
    # A page can point its own domain at 127.0.0.1, but then that domain is in `Host`.
    if not _names_loopback(host):
        raise Problem(
            403,
            "Without FANLINE_API_TOKEN this server answers only to the name localhost or a "
            "loopback address. Use one of those, or set the token.",
        )
    if method not in ("GET", "HEAD") and (
        headers.get(b"origin") not in (None, b"http://" + host)
        or headers.get(b"sec-fetch-site") not in (None, b"same-origin", b"none")
    ):
        raise Problem(403, "A web page of another site may not write here. Call from your backend.")


@lru_cache(maxsize=16)
def _names_loopback(host: bytes) -> bool:
    name, colon, port = host.decode("latin-1").rpartition(":")
    return is_loopback((name if colon and port.isdigit() else name + colon + port).strip("[]"))


def _require_small_body(headers: Headers) -> None:
    length = headers.get(b"content-length", b"")
    if length.isdigit() and (len(length) > 20 or int(length) > MAX_REQUEST_BYTES):
        raise Problem(413, _TOO_LARGE)


def _limited(receive: Receive) -> Receive:
    """Counts the bytes as they come, for a body that states no length."""
    received = 0

    async def receive_within_limit() -> Message:
        nonlocal received
        message = await receive()
        received += len(message.get("body", b""))
        if received > MAX_REQUEST_BYTES:
            raise HTTPException(413, _TOO_LARGE)  # FastAPI turns any other error here into a 400.
        return message

    return receive_within_limit
