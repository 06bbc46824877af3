"""What a foreign message says of itself: its id, its task, where it died and why. No I/O.

Any publisher can set any header, so a value of the wrong type counts as missing.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

import msgspec

from fanline.event import is_name

MAX_QUEUE_BYTES = 255
_LONGEST_TEXT = 100_000

# Those of Celery, NServiceBus, Rebus, MassTransit, Spring and CloudEvents, and the home-made ones.
_IDS = ("NServiceBus.MessageId", "rbs2-msg-id", "ce-id", "cloudEvents_id", "cloudEvents:id")
_TASKS = (
    "task", "NServiceBus.EnclosedMessageTypes", "rbs2-msg-type", "MT-Fault-MessageType",
    "__TypeId__", "ce-type", "cloudEvents_type", "cloudEvents:type",
)  # fmt: skip
_QUEUES = ("NServiceBus.FailedQ", "rbs2-source-queue")
_ERROR_TYPES = (
    "NServiceBus.ExceptionInfo.ExceptionType", "MT-Fault-ExceptionType", "x-exception-type",
    "x-error-type",
)  # fmt: skip
_ERRORS = (
    "NServiceBus.ExceptionInfo.Message", "MT-Fault-Message", "x-exception-message",
    "x-error-message", "x-exception", "x-error", "exception", "error",
)  # fmt: skip
_TRACEBACKS = (
    "NServiceBus.ExceptionInfo.StackTrace", "MT-Fault-StackTrace", "x-exception-stacktrace",
    "rbs2-error-details", "x-traceback", "traceback",
)  # fmt: skip

_PYTHON_FRAME = re.compile(r'^  File "([^"\n]+)", line (\d+), in (.+)$', re.MULTILINE)
_PYTHON_ERROR = re.compile(r"^([A-Za-z_][\w.<>]*)(?:: (.*))?$", re.MULTILINE)
_LIBRARY = re.compile(r"[/\\](?:site-packages|dist-packages|lib[/\\]python[\d.]+)[/\\]")
# As Java and .NET write them.
_OTHER_ERROR = re.compile(r"(?<![\w.$])([\w.$]{1,200}(?:Exception|Error))(?:: (.*)|\r?$)", re.M)
_OTHER_FRAME = re.compile(r"^[ \t]+at (.+)$", re.MULTILINE)


class _Options(msgspec.Struct):
    traceback: str = ""


class _Dramatiq(msgspec.Struct):
    actor_name: str
    message_id: str
    args: msgspec.Raw
    kwargs: msgspec.Raw
    options: _Options


_decode_dramatiq = msgspec.json.Decoder(_Dramatiq).decode


@dataclass
class Clues:
    """Each text is empty if the message does not say."""

    message_id: str
    task: str
    queue: str
    reason: str
    died_at: object
    error_type: str
    error: str
    place: str
    traceback: str
    substance: bytes
    """What stays the same of its body when a worker retries it."""


def latest_x_death(headers: Mapping[Any, Any]) -> Mapping[Any, Any]:
    match headers.get("x-death"):
        case [dict() as latest, *_]:
            return latest
    return {}


def clues_in(properties: Any, body: bytes) -> Clues:
    headers = properties.headers or {}
    death, own = latest_x_death(headers), vars(properties)
    message_id = _first(own, "message_id") or _first(headers, *_IDS)
    if "task" in headers:
        message_id = _first(headers, "id") or message_id
    task = _first(headers, *_TASKS).partition(",")[0] or _first(own, "type")
    trace, substance = _first(headers, *_TRACEBACKS), body
    if call := _as_dramatiq(body):
        message_id, task = call.message_id, call.actor_name
        trace = call.options.traceback[-_LONGEST_TEXT:] or trace
        substance = msgspec.json.encode([task, call.args, call.kwargs])
    error_type, error, place = _read_traceback(trace)
    # A framework that moved the message itself knows better than an x-death from its delay queue.
    moved_from = _moved_from(headers)
    queue = moved_from or _first(death, "queue")
    error = _first(headers, *_ERRORS) or error
    reason = _first({} if moved_from else death, "reason")
    return Clues(
        message_id=message_id,
        task=task,
        queue=queue if is_name(queue, MAX_QUEUE_BYTES) else "",
        reason=reason or ("failed" if moved_from or error or trace else "unknown"),
        died_at=None if moved_from else death.get("time"),
        error_type=_first(headers, *_ERROR_TYPES) or error_type,
        error=error,
        place=place,
        traceback=trace,
        substance=_without_spaces(substance),
    )


def _first(fields: Mapping[Any, Any], *names: str) -> str:
    for name in names:
        if (value := fields.get(name)) and isinstance(value, str | bytes):
            value = value[:_LONGEST_TEXT]
            return value if isinstance(value, str) else value.decode(errors="backslashreplace")
    return ""


def _moved_from(headers: Mapping[Any, Any]) -> str:
    if address := _first(headers, "MT-Fault-InputAddress"):
        return unquote(address.partition("?")[0].rpartition("/")[2])
    # Spring names no queue. Only on the default exchange is the routing key one.
    if headers.get("x-original-exchange") in ("", b""):
        return _first(headers, "x-original-routingKey")
    return _first(headers, *_QUEUES)


def _as_dramatiq(body: bytes) -> _Dramatiq | None:
    try:
        return _decode_dramatiq(body) if b'"actor_name"' in body else None
    except (ValueError, RecursionError):
        return None


def _without_spaces(body: bytes) -> bytes:
    """A worker that retries a task writes its JSON anew, and not as an edit left it."""
    try:
        return msgspec.json.format(body, indent=-1)
    except (ValueError, RecursionError):
        return body


def _read_traceback(trace: str) -> tuple[str, str, str]:
    """The error's type and text, and the nearest place in the user's code."""
    if frames := list(_PYTHON_FRAME.finditer(trace)):
        own = [frame for frame in frames if not _LIBRARY.search(frame[1])]
        place = "{}:{} in {}".format(*(own or frames)[-1].groups())
        found = _PYTHON_ERROR.search(trace, frames[-1].end())
    else:
        cause = max(trace.rfind("\nCaused by: "), 0)
        found, frame = _OTHER_ERROR.search(trace, cause), _OTHER_FRAME.search(trace, cause)
        place = frame[1].strip() if frame else ""
    return (found[1], (found[2] or "").strip(), place) if found else ("", "", place)
