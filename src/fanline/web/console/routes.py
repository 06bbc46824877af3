"""Serves the console's files. They hold no data, so they need no token."""

import hashlib
from functools import cache
from importlib.resources import files

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from fanline.web.routing import Problem

_MEDIA_TYPES = {
    "html": "text/html",
    "css": "text/css",
    "js": "text/javascript",
    "svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # The browser refuses to parse any string as HTML, so a payload cannot become markup.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "Cache-Control": "no-cache",
    "Content-Security-Policy": "; ".join(_POLICY),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}

router = APIRouter(include_in_schema=False)


@router.api_route("/console", methods=["GET", "HEAD"])
async def console_page(request: Request) -> Response:
    return await console_file(request, "index.html")


@router.get("/console/")
@router.get("/console/index.html")
async def to_console_page() -> Response:
    """The page's links are relative, so that a proxy may serve it under a prefix."""
    return RedirectResponse("../console")


@router.get("/console/{name}")
async def console_file(request: Request, name: str) -> Response:
    if name not in _files():
        raise Problem(404, "The console has no such file. Open /console.")
    content, media_type, etag = _files()[name]
    headers = {**_HEADERS, "ETag": etag}
    if request.headers.get("if-none-match") == etag:
        return Response(status_code=304, headers=headers)
    return Response(content, headers=headers, media_type=media_type)


@cache
def _files() -> dict[str, tuple[bytes, str, str]]:
    found = {}
    for file in (files("fanline.web.console") / "static").iterdir():
        if media_type := _MEDIA_TYPES.get(file.name.rpartition(".")[2]):
            content = file.read_bytes()
            found[file.name] = content, media_type, f'"{hashlib.sha256(content).hexdigest()[:16]}"'
    return found
