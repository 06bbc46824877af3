"""fanline's own log lines. They go to the logger `fanline`, and so wherever the app sends its own.

Each is bounded, printable and without secrets before a handler sees it.
"""

import logging
import time
import traceback
from functools import partialmethod
from itertools import islice

from structlog.contextvars import get_contextvars

from fanline.masking import Hide, Masks
from fanline.text import clip

LOGGER = logging.getLogger("fanline")
FIELDS = " %s"
"""Ends each message, for a handler that shows no extras."""

_BURST = 5
_WINDOW_SECONDS = 30.0
_MAX_KINDS = 1000
_MAX_DEPTH = 3
_MAX_ITEMS = 100
_OF_A_RECORD = {*vars(logging.makeLogRecord({})), "message", "asctime"}


class FloodGate:
    """Lets a few lines of each kind through per window; the next one says how many it held."""

    def __init__(self) -> None:
        self._windows: dict[object, tuple[float, int]] = {}

    def admit(self, kind: object) -> dict[str, int] | None:
        """The fields to add to the line, or None if it is held back."""
        now = time.monotonic()
        (ends, lines), added = self._windows.get(kind, (now, 0)), {}
        if now >= ends:
            if lines > _BURST:
                added["suppressed"] = lines - _BURST
            if len(self._windows) >= _MAX_KINDS:
                self._windows.clear()
            ends, lines = now + _WINDOW_SECONDS, 0
        self._windows[kind] = ends, lines + 1
        return added if lines < _BURST else None


class _Log:
    def __init__(self) -> None:
        self.masks = Masks()
        """A worker replaces them with its installation's."""
        self._gate = FloodGate()

    def _write(
        self,
        level: int,
        message: str,
        /,
        *,
        raised: BaseException | None = None,
        hide: Hide | None = None,
        **fields: object,
    ) -> None:
        """`raised` adds its traceback, as `hide` leaves it."""
        # Every error is passed on, since an error tracker must hear of each death.
        added = self._gate.admit((message, type(raised))) if level == logging.WARNING else {}
        if added is None or not LOGGER.isEnabledFor(level):
            return
        line = self.cleaned(get_contextvars() | fields | added)
        shown = " ".join(f"{name}={value!r}" for name, value in line.items())
        extra = {name + "_" * (name in _OF_A_RECORD): value for name, value in line.items()}
        record = LOGGER.makeRecord("fanline", level, "", 0, message + FIELDS, (shown,), None)
        vars(record).update(extra)
        if raised is not None:
            try:
                whole = traceback.format_exception(raised)
                parts = list(map(hide or self.masks.in_text, whole))
                shown = "".join(clip(part, 2000) for part in parts).rstrip()
                record.exc_text = clip(shown, 8000, keep_end=True)
                if parts != whole:
                    raised = stand_in_for(raised, (hide or self.masks.in_text)(str(raised)))
                record.exc_info = type(raised), raised, raised.__traceback__
            except BaseException:  # Formatting runs the error's own code.
                record.exc_info = None
        LOGGER.handle(record)

    debug = partialmethod(_write, logging.DEBUG)
    info = partialmethod(_write, logging.INFO)
    warning = partialmethod(_write, logging.WARNING)
    error = partialmethod(_write, logging.ERROR)

    def cleaned(self, fields: dict[str, object], depth: int = 0) -> dict[str, object]:
        named = {clip(str(name), 200): value for name, value in islice(fields.items(), _MAX_ITEMS)}
        return {name: self._safe(v, depth) for name, v in self.masks.in_fields(named).items()}

    def _safe(self, value: object, depth: int) -> object:
        if value is None or isinstance(value, int | float):
            return value
        if depth < _MAX_DEPTH and isinstance(value, dict):
            return self.cleaned(value, depth + 1)
        if depth < _MAX_DEPTH and isinstance(value, list | tuple):
            return [self._safe(item, depth + 1) for item in value[:_MAX_ITEMS]]
        text = repr(value) if isinstance(value, Exception) else str(value)
        return clip(self.masks.in_text(text[-16_000:]), 8000, keep_end=True)


def stand_in_for(error: BaseException, message: str) -> BaseException:
    """It has the error's name and frames. A log handler may read those instead of the text."""
    kind = type(type(error).__name__, (Exception,), {"__module__": type(error).__module__})
    stand_in: Exception = kind(message)
    return stand_in.with_traceback(error.__traceback__)


log = _Log()
