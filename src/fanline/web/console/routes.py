"""Serves the console's files. They hold no data, so they need no token."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse
from fastapi.staticfiles import StaticFiles

# With trusted types the browser parses no string as HTML, so a payload cannot become markup.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "Cache-Control": "no-cache",
    "Content-Security-Policy": _POLICY,
    "Cross-Origin-Opener-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}
_FILES = StaticFiles(packages=[("fanline.web.console", "static")])

router = APIRouter(include_in_schema=False)


@router.get("/console/")
@router.get("/console/index.html")
async def to_console_page() -> Response:
    """The page's links are relative, so that a proxy may serve it under a prefix."""
    return RedirectResponse("../console")


@router.api_route("/console", methods=["GET", "HEAD"])
@router.get("/console/{name}")
async def console_file(request: Request) -> Response:
    name = request.path_params.get("name", "index.html")
    response = await _FILES.get_response(name, request.scope)
    response.headers.update(_HEADERS)
    return response
