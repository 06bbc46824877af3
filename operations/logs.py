"""Structured logs on standard error: readable on a terminal, JSON elsewhere, never a flood."""

import logging
import sys
import time
from dataclasses import dataclass

import structlog
from structlog.typing import EventDict, Processor, WrappedLogger

from fanline.text import clip

_BURST = 5
_WINDOW_SECONDS = 30.0
_MAX_KINDS = 1000


@dataclass
class _Window:
    ends: float
    lines: int = 0


class FloodGate(logging.Filter):
    """Lets a few lines of each kind through per window; the next one says how many it held."""

    def __init__(self) -> None:
        super().__init__()
        self._windows: dict[tuple[str, str], _Window] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING:
            return True
        message = record.msg["event"] if isinstance(record.msg, dict) else record.msg
        kind, now = (record.name, str(message)[:200]), time.monotonic()
        window = self._windows.get(kind)
        if window is None or now >= window.ends:
            if window and window.lines > _BURST:
                record.suppressed = window.lines - _BURST
            if len(self._windows) >= _MAX_KINDS:
                self._windows.clear()
            window = self._windows[kind] = _Window(now + _WINDOW_SECONDS)
        window.lines += 1
        return window.lines <= _BURST


def _clean(_logger: WrappedLogger, _level: str, line: EventDict) -> EventDict:
    if suppressed := getattr(line.get("_record"), "suppressed", 0):
        line["suppressed"] = suppressed
    return {
        key: clip(value, 8000, keep_end=True) if isinstance(value, str) else value
        for key, value in line.items()
    }


def configure_logs(level: str, process: str) -> None:
    renderer: Processor = (
        structlog.dev.ConsoleRenderer(exception_formatter=structlog.dev.plain_traceback)
        if sys.stderr.isatty()
        else structlog.processors.JSONRenderer()
    )
    formatter = structlog.stdlib.ProcessorFormatter(
        processors=[
            structlog.contextvars.merge_contextvars,
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper("iso"),
            structlog.processors.format_exc_info,
            _clean,
            structlog.stdlib.ProcessorFormatter.remove_processors_meta,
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
    structlog.contextvars.bind_contextvars(process=process)
    # httpx logs every URL, which can hold a token.
    for name in ("httpx", "httpcore", "hpack"):
        logging.getLogger(name).setLevel(logging.WARNING)
