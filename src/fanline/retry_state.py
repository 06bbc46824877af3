"""A message's headers: its retry state and, once it is a dead letter, the error that ended it.

Both travel as JSON in a header, and both have a bounded size, whatever the error said.
"""

import os
import re
import sysconfig
import traceback
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from fanline.logs import log
from fanline.masking import Hide
from fanline.text import clip, one_line

RETRY_STATE_HEADER = "fanline-journey"
DEATH_HEADER = "fanline-death"
REPLAY_HEADER = "fanline-replay"
MAX_VERSIONS = 8
_HISTORY_LENGTH = 10
_LIBRARY_PATHS = tuple({sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib")})
_PACKAGE = os.path.dirname(__file__) + os.sep  # noqa: PTH120
# The post service's handlers are users' code like any other.
_APP_PATHS = (f"{_PACKAGE}consumers{os.sep}", f"{_PACKAGE}producers{os.sep}")

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**53)]
_Attempt = Annotated[int, msgspec.Meta(ge=1, le=2**30)]
_Timestamp = Annotated[float, msgspec.Meta(ge=0, le=10**11)]
"""Seconds since the epoch, on PostgreSQL's clock."""
Reason = Literal[
    "exhausted", "permanent", "malformed", "invalid_data", "unavailable", "crash", "unsendable",
    "id_reused",
]  # fmt: skip


class Failure(msgspec.Struct, frozen=True):
    attempt: _Attempt
    at: datetime
    error: Annotated[str, msgspec.Meta(max_length=200)]


class RetryState(msgspec.Struct, frozen=True, omit_defaults=True):
    attempt: _Attempt = 1
    parks: _Count = 0
    """How often in a row it was parked. The wait grows with it."""
    unavailable_ms: _Count = 0
    """How long it has waited for a dependency while the breaker was closed."""
    runs_singly: bool = msgspec.field(default=False, name="timed_out")
    """It or its batch took long to fail, so it gets a call of its own."""
    blocked: bool = False
    """Its own call met a lock, so no other call of its handler runs at the same time."""
    batch_began: _Timestamp | None = None
    """When its failed batch began. A success since then shows that there is no outage."""
    failed_at: _Timestamp | None = None
    """When its handler last failed on it."""
    due: _Timestamp | None = None
    """The earliest that it can be back in its lane."""
    suspect: bool = False
    """It was redelivered and then parked, so it may still be what killed a process."""
    failed_in: Annotated[tuple[str, ...], msgspec.Meta(max_length=MAX_VERSIONS)] = ()
    """The versions of its consumer's code that have given up on it, while others had not."""
    history: Annotated[tuple[Failure, ...], msgspec.Meta(max_length=_HISTORY_LENGTH)] = ()

    @property
    def is_untried(self) -> bool:
        return self.failed_at is None and self.attempt == 1

    def history_with(self, error: str) -> tuple[Failure, ...]:
        """The first failure and the latest ones."""
        failure = Failure(self.attempt, datetime.now(UTC), _fit(error, 120))
        history = (*self.history, failure)
        return history if len(history) <= _HISTORY_LENGTH else history[:1] + history[2:]


class Death(msgspec.Struct, frozen=True):
    consumer: str
    reason: Reason
    error_type: str
    error: str
    place: str
    """Where the error was raised, as `file:line in function`: the nearest of the user's code."""
    traceback: str
    at: datetime

    @classmethod
    def of(cls, consumer: str, reason: Reason, error: BaseException, hide: Hide = str) -> "Death":
        error = _unwrapped(error)
        try:
            place, trace = _place_and_traceback(error, hide)
        except BaseException:  # Formatting runs the error's own code.
            place, trace = "", ""
        return cls(
            consumer=consumer,
            reason=reason,
            error_type=_fit(type(error).__name__, 100),
            error=_fit(hide(_message(error)), 1000),
            place=_fit(place, 200, keep_end=True),
            traceback=_fit(trace, 3000, keep_end=True),
            at=datetime.now(UTC),
        )


FIRST_DELIVERY = RetryState()
_Header = TypeVar("_Header", RetryState, Death)


def read_retry_state(headers: Mapping[Any, Any] | None) -> RetryState:
    return _read(headers, RETRY_STATE_HEADER, RetryState) or FIRST_DELIVERY


def read_death(headers: Mapping[Any, Any] | None) -> Death | None:
    """None for a message that the broker dead-lettered by itself."""
    return _read(headers, DEATH_HEADER, Death)


def as_header(state: RetryState | Death) -> str:
    return msgspec.json.encode(state).decode()


def _read(headers: Mapping[Any, Any] | None, name: str, kind: type[_Header]) -> _Header | None:
    if not headers or name not in headers:
        return None
    try:
        return msgspec.json.decode(headers[name], type=kind)
    except (msgspec.DecodeError, TypeError, UnicodeError, RecursionError):
        return None  # Any publisher can set any header.


def replay_of(headers: Mapping[Any, Any] | None) -> int:
    """The replay that sent the message, or 0."""
    named = (headers or {}).get(REPLAY_HEADER)
    return int(named) if isinstance(named, str) and re.fullmatch("[0-9]{1,18}", named) else 0


def summary(error: BaseException, hide: Hide | None = None) -> str:
    error, hide = _unwrapped(error), hide or log.masks.in_text
    return one_line(f"{type(error).__name__}: {hide(_message(error))[:1000]}")


def _unwrapped(error: BaseException) -> BaseException:
    """A TaskGroup's only error says more than the group."""
    while type(error) is ExceptionGroup and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return error


def _place_and_traceback(error: BaseException, hide: Hide) -> tuple[str, str]:
    """The nearest place in the user's code, and the traceback."""
    report = traceback.TracebackException.from_exception(error)
    if not (frames := list(report.stack)):
        return "", ""
    last = ([frame for frame in frames if _is_users(frame)] or frames)[-1]
    pending = [report]
    while pending:
        each = pending.pop()
        each.stack[:] = _from_the_users_on(each.stack)
        pending += filter(None, [each.__cause__, each.__context__, *(each.exceptions or ())])
    # Each part is cut alone, or a huge message would push the frames out.
    trace = "".join(clip(hide(part), 500) for part in report.format())
    return f"{last.filename}:{last.lineno} in {last.name}", trace


def _from_the_users_on(frames: list[traceback.FrameSummary]) -> list[traceback.FrameSummary]:
    """Leaves out the worker's way to the handler. What the handler called stays."""
    users = [n for n, frame in enumerate(frames) if _is_users(frame)]
    # An app that is installed as a package looks like a library.
    users = users or [n for n, frame in enumerate(frames) if not _is_the_workers(frame)]
    if not users:
        return frames[-1:]
    between = frames[users[0] : users[-1]]
    return [frame for frame in between if not _is_the_workers(frame)] + frames[users[-1] :]


def _is_users(frame: traceback.FrameSummary) -> bool:
    path = frame.filename
    return path.startswith(_APP_PATHS) or not path.startswith((_PACKAGE, *_LIBRARY_PATHS))


def _is_the_workers(frame: traceback.FrameSummary) -> bool:
    path = frame.filename
    is_standard = path.startswith(_LIBRARY_PATHS) and "-packages" not in path
    return not _is_users(frame) and (is_standard or path.startswith(_PACKAGE))


def _message(error: BaseException) -> str:
    try:
        return str.__str__(str(error))
    except BaseException:
        return "(its __str__ failed)"


def _fit(text: str, limit: int, *, keep_end: bool = False) -> str:
    """Clips so that the limit holds after JSON's escapes too."""
    room = limit
    while len(msgspec.json.encode(fitted := clip(text, room, keep_end=keep_end))) > limit + 2:
        room -= room // 8
    return fitted
