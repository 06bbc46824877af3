"""Adds to the OpenAPI document what FastAPI cannot see: problem documents and the tokens."""

from typing import Any

from fastapi import FastAPI

from fanline.web.guard import zone_of
from fanline.web.problems import MEDIA_TYPE

_BEARER = {"type": "http", "scheme": "bearer"}
_TEXT = {"type": "string"}
_PROBLEM = {
    "type": "object",
    "description": "An RFC 9457 problem document.",
    "required": ["type", "title", "status", "detail"],
    "properties": {
        "type": _TEXT,
        "title": _TEXT,
        "status": {"type": "integer"},
        "detail": {**_TEXT, "description": "The cause and the remedy."},
        "errors": {
            "type": "array",
            "items": {"type": "object", "properties": {"field": _TEXT, "detail": _TEXT}},
        },
    },
}
_CONTENT = {MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}
_ERRORS = {
    "4XX": {"description": "The request is refused.", "content": _CONTENT},
    "503": {"description": "PostgreSQL is away or busy. Try again.", "content": _CONTENT},
}


class DescribedApp(FastAPI):
    def openapi(self) -> dict[str, Any]:
        document = super().openapi()
        components = document["components"]
        components["schemas"]["Problem"] = _PROBLEM
        for unused in ("HTTPValidationError", "ValidationError"):
            components["schemas"].pop(unused, None)
        tokens = {"api": self.state.settings.api_token, "admin": self.state.settings.admin_token}
        schemes = {zone: _BEARER for zone, token in tokens.items() if token}
        components["securitySchemes"] = schemes
        for path, operations in document["paths"].items():
            for operation in operations.values():
                operation["responses"].pop("422", None)
                operation["responses"].update(_ERRORS)
                if (zone := zone_of(path)) in schemes:
                    operation["security"] = [{zone: []}]
        return document
