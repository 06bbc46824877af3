"""Decides who may call, and how much they may send. Plain ASGI, since every request pays for it."""

import hmac
from typing import Literal

from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fanline.loopback import is_loopback, names_loopback
from fanline.web.problems import problem_response
from fanline.web.routing import Problem

MAX_REQUEST_BYTES = 256 * 1024
MAX_ADMIN_REQUEST_BYTES = 2 * 1024 * 1024
"""It has to hold an edited payload."""

Headers = dict[bytes, bytes]
Zone = Literal["open", "api", "admin"]

_ZONES: dict[str, Zone] = {
    **dict.fromkeys(("healthz", "readyz", "docs", "openapi.json", "console"), "open"),
    **dict.fromkeys(("retry", "metrics"), "admin"),
}
_TOO_LARGE = "The request's body is above the limit of {:,} bytes."
_CHALLENGE = {"WWW-Authenticate": "Bearer"}
_PROXY_HEADERS = (b"forwarded", b"x-forwarded-for", b"x-real-ip")
_PRIVATE = [
    (b"cache-control", b"no-store"),
    (b"content-security-policy", b"default-src 'none'; frame-ancestors 'none'"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"x-content-type-options", b"nosniff"),
]


def zone_of(path: str) -> Zone:
    """Which token a path needs. Its first segment decides, so a new route is never left open."""
    return _ZONES.get(path[1:].partition("/")[0], "api")


class Guard:
    def __init__(self, app: ASGIApp, api_token: str, admin_token: str) -> None:
        self._app = app
        self._tokens = {"api": api_token.encode(), "admin": admin_token.encode()}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers, limit = dict(scope["headers"]), MAX_REQUEST_BYTES
        zone = zone_of(scope["path"].removeprefix(scope.get("root_path", "")))
        if zone == "admin":
            send, limit = _private(send), MAX_ADMIN_REQUEST_BYTES
        try:
            if token := self._tokens.get(zone):
                _require_bearer(headers, token, zone)
            elif zone != "open":
                _require_local(scope, headers, zone)
            length = headers.get(b"content-length", b"")
            if length.isdigit() and (len(length) > 20 or int(length) > limit):
                raise Problem(413, _TOO_LARGE.format(limit))
        except Problem as problem:
            return await problem_response(problem)(scope, receive, send)
        return await self._app(scope, _limited(receive, limit), send)


def _require_bearer(headers: Headers, token: bytes, zone: Zone) -> None:
    scheme, _, given = headers.get(b"authorization", b"").partition(b" ")
    if scheme.lower() != b"bearer" or not hmac.compare_digest(given.strip(), token):
        remedy = f"Send `Authorization: Bearer` with FANLINE_{zone.upper()}_TOKEN."
        raise Problem(401, f"The token is missing or wrong. {remedy}", _CHALLENGE)


def _require_local(scope: Scope, headers: Headers, zone: Zone) -> None:
    """What stands in for a token that is not set."""
    if not names_loopback(headers.get(b"host", b"localhost").decode("latin-1")):
        raise Problem(
            403,
            f"Without FANLINE_{zone.upper()}_TOKEN this server answers only to the name localhost "
            "or a loopback address. Use one of those, or set the token.",
        )
    if zone == "admin":
        peer, _ = scope.get("client") or ("", 0)
        if not is_loopback(peer) or any(name in headers for name in _PROXY_HEADERS):
            raise Problem(
                403,
                "Without FANLINE_ADMIN_TOKEN the admin API answers only on this machine, and not "
                "through a proxy. Set the token.",
            )
        if _is_from_another_site(headers):
            raise Problem(403, "A web page of another site may not call here. Open /console.")
    elif scope["method"] not in ("GET", "HEAD") and _is_from_another_site(headers):
        raise Problem(403, "A web page of another site may not write here. Call from your backend.")


def _is_from_another_site(headers: Headers) -> bool:
    """Listening on loopback keeps other machines out, but not the pages in a local browser."""
    own_origin = b"http://" + headers.get(b"host", b"localhost")
    origin, site = headers.get(b"origin"), headers.get(b"sec-fetch-site")
    return origin not in (None, own_origin) or site not in (None, b"same-origin", b"none")


def _private(send: Send) -> Send:
    """Keeps an answer out of caches, frames and other sites' pages."""

    async def send_privately(message: Message) -> None:
        if message["type"] == "http.response.start":
            message["headers"] = [*message.get("headers", ()), *_PRIVATE]
        await send(message)

    return send_privately


def _limited(receive: Receive, limit: int) -> Receive:
    """Counts the bytes as they come, for a body that states no length."""
    received = 0

    async def receive_within_limit() -> Message:
        nonlocal received
        message = await receive()
        received += len(message.get("body", b""))
        if received > limit:  # FastAPI turns any other error here into a 400.
            raise HTTPException(413, _TOO_LARGE.format(limit))
        return message

    return receive_within_limit
