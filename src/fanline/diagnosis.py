"""Reads from an error's shape how patient to be with it. It imports none of the clients.

A new shape of error goes here. The waits are in `retry`, and `outcome` decides from both.
"""

import errno
import re
import socket
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import UTC
from email.utils import parsedate_to_datetime
from enum import IntEnum
from typing import Any

from fanline.durations import LONGEST_MS
from fanline.errors import Crashed, IdReused, NotNow, Permanent, RetryAfter, ServerAway, Unavailable
from fanline.event import InvalidData, Malformed
from fanline.postgres import database
from fanline.postgres.driver_errors import as_psycopg
from fanline.retry_state import Reason


class Kind(IntEnum):
    """Of several errors in a group or a chain, the highest decides."""

    ORDINARY = 0
    UNCLEAR = 1
    """The event may be at fault, or the other side."""
    AWAY = 2
    """The other side is away."""
    LATER = 3
    """The handler asks for a wait that concerns this event alone."""
    NOT_NOW = 4
    """The worker could not run the event."""
    HOPELESS = 5


@dataclass(frozen=True)
class Diagnosis:
    kind: Kind
    wait_ms: int = 0
    """How long the other side asked to be left alone."""
    reason: Reason = "permanent"
    """For a hopeless one."""
    sqlstate: str | None = None
    classes: tuple[type, ...] = ()
    """What a handler's retry rules are matched with, the nearest first."""

    @property
    def suggests_outage(self) -> bool:
        return self.kind in (Kind.UNCLEAR, Kind.AWAY)


_MOST_CAUSES = 10_000
_LONGEST_RETRY_AFTER_MS = 24 * 3600 * 1000
_HOPELESS: dict[type[Exception], Reason] = {
    Permanent: "permanent",
    Malformed: "malformed",
    InvalidData: "invalid_data",
    Crashed: "crash",
    IdReused: "id_reused",
}
_AWAY_ERRNOS = (errno.ECONNREFUSED, errno.EHOSTUNREACH, errno.ENETUNREACH, errno.EHOSTDOWN)
_AWAY_STATUSES = (429, 502, 503)
# A server that lacks the method or the protocol will lack it tomorrow too.
_LASTING_STATUSES = (501, 505)
# AWS answers most of these with 400.
_THROTTLED = re.compile(r"Throttl|TooManyRequests|RequestLimitExceeded|ThroughputExceeded|SlowDown")
# A lock or statement timeout, and a server without memory.
_UNCLEAR_SQLSTATES = ("55P03", "57014", "53200")
# The classes that clients raise for a timeout or a connection that broke, and their bases.
_UNCLEAR_CLASS = re.compile(
    r"Timeout|Connection(Error|Failure|Closed)|Disconnected|IncompleteRead|BadStatusLine|gaierror"
    r"|^(Network|ChunkedEncoding|RemoteProtocol|ClientPayload|ResponseStreaming|SSL)Error$"
)


def diagnose(error: BaseException) -> Diagnosis:
    """Raises nothing, whatever the error's attributes do."""
    try:
        worst = max(_diagnoses(error), key=lambda found: (found.kind, found.wait_ms))
        return replace(worst, classes=_classes(error))
    except BaseException:
        return Diagnosis(Kind.ORDINARY, classes=type(error).__mro__)


def retry_after_seconds(header: str, now: float) -> float | None:
    """The wait that a `Retry-After` asks for, as seconds or as a date. None if it is neither."""
    if re.fullmatch(r"\s*[0-9]+(\.[0-9]+)?([eE][0-9]+)?\s*", header):
        return float(header)
    try:
        date = parsedate_to_datetime(header)
    except (ValueError, OverflowError):
        return None
    return max(date.replace(tzinfo=date.tzinfo or UTC).timestamp() - now, 0)


def _diagnoses(error: BaseException) -> Iterator[Diagnosis]:
    seen: set[int] = set()
    waiting = [error]
    while waiting and len(seen) < _MOST_CAUSES:
        if id(cause := waiting.pop()) in seen:
            continue
        seen.add(id(cause))
        if found := _stated(cause) or _from_smtp(cause) or _from_http(cause) or _from_sql(cause):
            yield found
        else:
            yield Diagnosis(_from_connection(cause))
            waiting += _wrapped(cause)


def _wrapped(error: BaseException) -> list[BaseException]:
    """The errors that it wraps. One that was merely being handled at the time is not among them."""
    inner: list[object] = [error.__cause__]
    if isinstance(error, BaseExceptionGroup):
        inner += error.exceptions
    elif type(error).__module__ != "builtins":
        # Clients pass the socket's error as an argument, or raise their own while they handle it.
        inner += error.args
        if "Connect" in type(error).__name__:
            inner.append(error.__context__)
    return [each for each in inner if isinstance(each, BaseException)]


def _stated(error: BaseException) -> Diagnosis | None:
    for kind, reason in _HOPELESS.items():
        if isinstance(error, kind):
            return Diagnosis(Kind.HOPELESS, reason=reason)
    match error:
        case NotNow():
            return Diagnosis(Kind.NOT_NOW)
        case RetryAfter():
            return Diagnosis(Kind.LATER, _within(error.milliseconds, LONGEST_MS) or 1)
        case Unavailable():
            wait_ms = _within(error.retry_after_ms, LONGEST_MS)
            return Diagnosis(Kind.AWAY if error.destination is None else Kind.LATER, wait_ms)
        case ServerAway():
            return Diagnosis(Kind.AWAY)
    return None


def _from_smtp(error: BaseException) -> Diagnosis | None:
    replies = [getattr(error, "smtp_code", None)]
    if type(error).__module__ == "smtplib":
        replies += [code for code, _ in getattr(error, "recipients", {}).values()]
    if not (codes := [code for code in replies if isinstance(code, int)]):
        return None
    kind = Kind.UNCLEAR if min(codes) < 500 else Kind.ORDINARY
    return Diagnosis(Kind.AWAY if 421 in codes else kind)


def _from_http(error: BaseException) -> Diagnosis | None:
    status, headers = _http_reply(error)
    if not isinstance(status, int) or not 400 <= status < 600:
        return None
    if status in _AWAY_STATUSES:
        asked = {name.lower(): value for name, value in (headers or {}).items()}.get("retry-after")
        seconds = retry_after_seconds(str(asked), time.time()) or 0
        return Diagnosis(Kind.AWAY, _within(seconds * 1000, _LONGEST_RETRY_AFTER_MS))
    unclear = status == 408 or (status >= 500 and status not in _LASTING_STATUSES)
    return Diagnosis(Kind.UNCLEAR if unclear else Kind.ORDINARY)


def _http_reply(error: BaseException) -> tuple[object, Any]:
    """The status and the headers, if it has them."""
    response = getattr(error, "response", None)
    if isinstance(response, Mapping) and "ResponseMetadata" in response:  # botocore
        reply = response["ResponseMetadata"]
        throttled = _THROTTLED.search(str(response.get("Error", {}).get("Code")))
        return 429 if throttled else reply.get("HTTPStatusCode"), reply.get("HTTPHeaders")
    for holder in (response, error):
        for name in ("status_code", "status"):
            if isinstance(status := getattr(holder, name, None), int):
                return status, getattr(holder, "headers", None)
    # urllib3 keeps only the text when its own retries are spent.
    if type(error).__name__ == "ResponseError":
        spent = re.fullmatch(r"too many (\d{3}) error responses", str(error))
        return spent and int(spent[1]), None
    return None, None


def _from_sql(error: BaseException) -> Diagnosis | None:
    if (cause := as_psycopg(error)) is None:
        return None
    kind = Kind.UNCLEAR if cause.sqlstate in _UNCLEAR_SQLSTATES else Kind.ORDINARY
    return Diagnosis(Kind.AWAY if database.is_away(cause) else kind, sqlstate=cause.sqlstate)


def _from_connection(error: BaseException) -> Kind:
    if isinstance(error, socket.gaierror) and error.errno == socket.EAI_AGAIN:
        return Kind.AWAY
    if isinstance(error, OSError):
        # asyncio joins the errors of a host's several addresses into one text.
        joined = str(error) if str(error).startswith("Multiple exceptions: ") else ""
        numbers = [error.errno, *map(int, re.findall(r"\[Errno (\d+)\]", joined))]
        if isinstance(error, ConnectionRefusedError) or any(n in _AWAY_ERRNOS for n in numbers):
            return Kind.AWAY
    unclear = any(_UNCLEAR_CLASS.search(base.__name__) for base in type(error).__mro__)
    return Kind.UNCLEAR if unclear else Kind.ORDINARY


def _classes(error: BaseException) -> tuple[type, ...]:
    """A group's own classes, then its first member's, so that a TaskGroup hides no rule."""
    own = type(error).__mro__
    if not isinstance(error, BaseExceptionGroup):
        return own
    return (*own[: own.index(BaseExceptionGroup) + 1], *_classes(error.exceptions[0]))


def _within(milliseconds: float, longest: int) -> int:
    return round(min(max(milliseconds, 0), longest))
