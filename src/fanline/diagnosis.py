"""Reads from an error's shape how patient to be with it. It imports none of the clients."""

import errno
import re
import socket
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from email.utils import mktime_tz, parsedate_tz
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
        worst = max(_readings(error), key=lambda found: (found.kind, found.wait_ms))
        return replace(worst, classes=_classes(error))
    except BaseException:
        return Diagnosis(Kind.ORDINARY, classes=type(error).__mro__)


def _readings(error: BaseException) -> Iterator[Diagnosis]:
    seen: set[int] = set()
    waiting = [error]
    while waiting and len(seen) < _MOST_CAUSES:
        if id(cause := waiting.pop()) in seen:
            continue
        seen.add(id(cause))
        if stated := _stated(cause) or _from_reply(cause) or _from_database(cause):
            yield stated
        else:
            yield Diagnosis(_from_connection(cause))
            waiting += _wrapped(cause)


def _wrapped(error: BaseException) -> list[BaseException]:
    """What it stands for. An error that was merely being handled at the time is not among them."""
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


def _from_reply(error: BaseException) -> Diagnosis | None:
    if codes := _smtp_codes(error):
        if 421 in codes:
            return Diagnosis(Kind.AWAY)
        return Diagnosis(Kind.UNCLEAR if min(codes) < 500 else Kind.ORDINARY)
    status, headers = _http_reply(error)
    if not isinstance(status, int) or not 400 <= status < 600:
        return None
    if status in _AWAY_STATUSES:
        return Diagnosis(Kind.AWAY, _retry_after_ms(headers))
    if status == 408 or (status >= 500 and status not in _LASTING_STATUSES):
        return Diagnosis(Kind.UNCLEAR)
    return Diagnosis(Kind.ORDINARY)


def _smtp_codes(error: BaseException) -> list[int]:
    codes = [getattr(error, "smtp_code", None)]
    if type(error).__module__ == "smtplib":
        codes += [code for code, _ in getattr(error, "recipients", {}).values()]
    return [code for code in codes if isinstance(code, int)]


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


def _retry_after_ms(headers: Any) -> int:
    asked = {name.lower(): value for name, value in (headers or {}).items()}.get("retry-after", "")
    try:
        date = parsedate_tz(asked)
        seconds = mktime_tz(date) - time.time() if date else float(asked)
        return _within(seconds * 1000, _LONGEST_RETRY_AFTER_MS)
    except (ValueError, OverflowError):
        return 0


def _from_database(error: BaseException) -> Diagnosis | None:
    if (cause := as_psycopg(error)) is None:
        return None
    kind = Kind.UNCLEAR if cause.sqlstate in _UNCLEAR_SQLSTATES else Kind.ORDINARY
    return Diagnosis(Kind.AWAY if database.is_away(cause) else kind, sqlstate=cause.sqlstate)


def _from_connection(error: BaseException) -> Kind:
    if isinstance(error, socket.gaierror) and error.errno == socket.EAI_AGAIN:
        return Kind.AWAY
    if isinstance(error, OSError):
        # asyncio joins the errors of a host's several addresses into one text.
        numbers = [error.errno, *map(int, re.findall(r"\[Errno (\d+)\]", _joined_errors(error)))]
        if isinstance(error, ConnectionRefusedError) or any(n in _AWAY_ERRNOS for n in numbers):
            return Kind.AWAY
    if any(_UNCLEAR_CLASS.search(base.__name__) for base in type(error).__mro__):
        return Kind.UNCLEAR
    return Kind.ORDINARY


def _joined_errors(error: OSError) -> str:
    return text if (text := str(error)).startswith("Multiple exceptions: ") else ""


def _classes(error: BaseException) -> tuple[type, ...]:
    """A group's own classes, then its first member's, so that a TaskGroup hides no rule."""
    own = type(error).__mro__
    if not isinstance(error, BaseExceptionGroup):
        return own
    return (*own[: own.index(BaseExceptionGroup) + 1], *_classes(error.exceptions[0]))


def _within(milliseconds: float, longest: int) -> int:
    return round(min(max(milliseconds, 0), longest))
