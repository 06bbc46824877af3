"""Serves Swagger UI from an installed package. It shares the admin API's origin, so it may load
nothing from another host, and no other site may frame it.
"""

import base64
import hashlib
from importlib.resources import files

from fastapi import APIRouter, Response
from fastapi.responses import FileResponse, HTMLResponse

from fanline.web.routing import Problem

_FILES = ("swagger-ui-bundle.js", "swagger-ui.css")
_START = 'SwaggerUIBundle({url: "openapi.json", dom_id: "#api", deepLinking: true})'
# The links are relative, so that a proxy may serve it under a prefix.
_PAGE = f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>fanline API</title>
<link rel="icon" href="console/icon.svg">
<link rel="stylesheet" href="docs/swagger-ui.css">
<div id="api"></div>
<script src="docs/swagger-ui-bundle.js"></script>
<script>{_START}</script>
</html>
"""
_START_HASH = base64.b64encode(hashlib.sha256(_START.encode()).digest()).decode()
_POLICY = (
    f"default-src 'self'; script-src 'self' 'sha256-{_START_HASH}'; img-src 'self' data:; "
    "style-src 'self' 'unsafe-inline'; base-uri 'none'; frame-ancestors 'none'"
)

router = APIRouter(include_in_schema=False)


@router.get("/docs")
async def swagger_page() -> Response:
    return HTMLResponse(_PAGE, headers={"Content-Security-Policy": _POLICY})


@router.get("/docs/{name}")
async def swagger_file(name: str) -> Response:
    if name not in _FILES:
        raise Problem(404, "There is no such file. Open /docs.")
    return FileResponse(str(files("fastapi_offline") / "static" / name))
