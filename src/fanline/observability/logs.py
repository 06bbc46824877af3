"""Structured logs on standard error: readable on a terminal, JSON elsewhere, never a flood."""

import logging
import os
import sys
import time
from itertools import islice

import structlog
from structlog.typing import EventDict, Processor, WrappedLogger

from fanline.text import clip

_BURST = 5
_WINDOW_SECONDS = 30.0
_MAX_KINDS = 1000
_MAX_DEPTH = 3
_MAX_ITEMS = 100


class FloodGate(logging.Filter):
    """Lets a few lines of each kind through per window; the next one says how many it held."""

    def __init__(self) -> None:
        super().__init__()
        self._windows: dict[tuple[str, str], tuple[float, int]] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING:
            return True
        # structlog's messages are constant. Others may hold a value, so their place names them.
        message = record.msg.get("event") if isinstance(record.msg, dict) else record.lineno
        kind, now = (record.pathname, str(message)[:200]), time.monotonic()
        ends, lines = self._windows.get(kind, (now, 0))
        if now >= ends:
            if lines > _BURST:
                record.suppressed = lines - _BURST
            if len(self._windows) >= _MAX_KINDS:
                self._windows.clear()
            ends, lines = now + _WINDOW_SECONDS, 0
        self._windows[kind] = ends, lines + 1
        return lines < _BURST


def _clean(_logger: WrappedLogger, _level: str, line: EventDict) -> EventDict:
    # uvicorn's copy of its message, and what structlog notes on a record for its own use.
    for key in ("color_message", "_logger", "_name"):
        line.pop(key, None)
    return {key: _safe(value) for key, value in line.items()}


def _safe(value: object, depth: int = 0) -> object:
    """Bounded, printable and without a URL's password, also inside an error or a collection."""
    if value is None or isinstance(value, int | float):
        return value
    if depth < _MAX_DEPTH and isinstance(value, dict):
        items = islice(value.items(), _MAX_ITEMS)
        return {clip(str(key), 200): _safe(item, depth + 1) for key, item in items}
    if depth < _MAX_DEPTH and isinstance(value, list | tuple):
        return [_safe(item, depth + 1) for item in value[:_MAX_ITEMS]]
    return clip(repr(value) if isinstance(value, Exception) else str(value), 8000, keep_end=True)


def configure_logs(level: str, process: str) -> None:
    renderer: Processor = structlog.processors.JSONRenderer()
    stamp = structlog.processors.TimeStamper("iso")
    if sys.stderr.isatty():
        stamp = structlog.processors.TimeStamper("%H:%M:%S", utc=False)
        renderer = structlog.dev.ConsoleRenderer(
            colors=not os.environ.get("NO_COLOR"), exception_formatter=structlog.dev.plain_traceback
        )
    formatter = structlog.stdlib.ProcessorFormatter(
        processors=[
            structlog.contextvars.merge_contextvars,
            structlog.stdlib.ExtraAdder(),  # With the flood gate's count.
            lambda _logger, _level, line: {**line, "process": process},
            structlog.processors.add_log_level,
            stamp,
            structlog.processors.format_exc_info,
            structlog.stdlib.ProcessorFormatter.remove_processors_meta,
            _clean,
            renderer,
        ]
    )
    handler = logging.StreamHandler()
    handler.addFilter(FloodGate())
    handler.setFormatter(formatter)
    logging.basicConfig(handlers=[handler], level=level.upper(), force=True)
    structlog.configure(
        processors=[structlog.stdlib.ProcessorFormatter.wrap_for_formatter],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.stdlib.LoggerFactory(),
        cache_logger_on_first_use=True,
    )
    logging.captureWarnings(True)
    # httpx logs every URL, which can hold a token.
    for name in ("httpx", "httpcore", "hpack"):
        logging.getLogger(name).setLevel(logging.WARNING)
