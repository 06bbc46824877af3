"""Turns every error into an RFC 9457 problem document."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

import psycopg
from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.routing import Match

from fanline.errors import FanlineError, ServerAway
from fanline.logs import log
from fanline.postgres import database
from fanline.text import one_line
from fanline.web.routing import Problem

MEDIA_TYPE = "application/problem+json"
_REFUSAL = "RF"  # The SQLSTATE class of `fanline.refuse`; an HTTP status follows it.
# A deadlock or a serialisation failure; a lock's or a statement's time limit.
_CONTENTION = ("40", "55P03", "57014")
_SOON = {"Retry-After": "1"}
_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE")
_MAX_FAULTS = 10

_TEXT = {"type": "string"}
_FAULT = {"type": "object", "properties": {"field": _TEXT, "detail": _TEXT}}
SCHEMA = {
    "type": "object",
    "description": "An RFC 9457 problem document.",
    "required": ["type", "title", "status", "detail"],
    "properties": {
        "type": _TEXT,
        "title": _TEXT,
        "status": {"type": "integer"},
        "detail": {**_TEXT, "description": "The cause and the remedy."},
        "errors": {"type": "array", "items": _FAULT},
    },
}
_CONTENT = {MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}
RESPONSES: dict[int | str, dict[str, Any]] = {
    "4XX": {"description": "The request is refused.", "content": _CONTENT},
    503: {"description": "PostgreSQL is away or busy. Try again.", "content": _CONTENT},
}


def problem_response(problem: Problem, **extensions: object) -> Response:
    document = {
        "type": "about:blank",
        "title": HTTPStatus(problem.status).phrase,
        "status": problem.status,
        "detail": problem.detail,
        **extensions,
    }
    return JSONResponse(document, problem.status, problem.headers, MEDIA_TYPE)


async def _explain(request: Request, error: Exception) -> Response:
    match error:
        case Problem():
            problem = error
        case HTTPException():
            problem = _http_error(request, error)
        case RequestValidationError():
            return _invalid(error)
        case psycopg.Error(sqlstate=str(state)) if state.startswith(_REFUSAL):
            problem = Problem(int(state.removeprefix(_REFUSAL)), str(error.diag.message_primary))
        case psycopg.Error(sqlstate=str(state)) if state.startswith(_CONTENTION):
            detail = "Another transaction was in the way. Send the request again."
            problem = Problem(503, detail, _SOON)
        case _ if isinstance(error, ServerAway) or database.is_away(error):
            problem = await _away(request, error)
        case FanlineError():
            problem = Problem(503, str(error))
        case _:
            raise error
    return problem_response(problem)


def _http_error(request: Request, error: HTTPException) -> Problem:
    detail, headers = str(error.detail), dict(error.headers or {})
    if error.status_code == 404 and "route" not in request.scope:
        detail = "There is no such route. /docs lists them."
    elif error.status_code == 405:  # Starlette names only the methods of the first route.
        headers["Allow"] = ", ".join(method for method in _METHODS if _allows(request, method))
        detail = f"This route takes {headers['Allow']}."
    elif error.status_code == 400 and error.__cause__:
        detail = "The body cannot be read. Send JSON in UTF-8, without deep nesting."
    return Problem(error.status_code, detail, headers)


def _allows(request: Request, method: str) -> bool:
    scope = {**request.scope, "method": method}
    return any(route.matches(scope)[0] is Match.FULL for route in request.app.routes)


def _invalid(error: RequestValidationError) -> Response:
    if isinstance(error.body, bytes):
        detail = "Send the body as JSON, with `Content-Type: application/json`."
        return problem_response(Problem(415, detail))
    first = error.errors()[0]
    if first["type"] == "json_invalid":
        where = f"{first['ctx']['error']}, at character {first['loc'][-1]}"
        return problem_response(Problem(400, f"The body is not valid JSON: {where}."))
    faults = [_fault(fault) for fault in error.errors()[:_MAX_FAULTS]]
    detail = "; ".join(f"{fault['field']}: {fault['detail']}" for fault in faults) + "."
    return problem_response(Problem(422, detail), errors=faults)


def _fault(fault: Mapping[str, Any]) -> dict[str, str]:
    """Leaves out the value, which may be large or a secret."""
    place, *names = fault["loc"]
    return {
        "field": one_line(".".join(map(str, names)) or f"the request's {place}", 100),
        "detail": one_line(fault["msg"].removeprefix("Value error, ")).rstrip("."),
    }


async def _away(request: Request, error: Exception) -> Problem:
    """Addresses go to the log alone, since /readyz answers without the token."""
    log.warning("PostgreSQL is away", error=one_line(error))
    detail = "PostgreSQL does not answer. Try again, and keep the request's Idempotency-Key."
    return Problem(503, detail, _SOON)


async def _bug(request: Request, error: Exception) -> Response:
    """Starlette raises the error again afterwards, and uvicorn logs it."""
    return problem_response(Problem(500, "The request failed. The server's log has the cause."))


_EXPECTED = (Problem, HTTPException, RequestValidationError, psycopg.Error, FanlineError)
HANDLERS: dict[Any, Any] = {**dict.fromkeys(_EXPECTED, _explain), Exception: _bug}
