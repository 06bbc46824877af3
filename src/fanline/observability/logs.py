"""Where logs go if the app does not say: to standard error, as text on a terminal, or as JSON."""

import logging
import os
import sys

import structlog
from structlog.typing import EventDict, Processor, WrappedLogger

from fanline.logs import FIELDS, LOGGER, FloodGate, log


def log_as_a_last_resort() -> None:
    """Leaves the root logger alone, so that an app which is yet to load can set it up."""
    if not isinstance(logging.lastResort, _Handler):
        logging.lastResort = _Handler("cli")
        logging.lastResort.setLevel(logging.WARNING)
    # httpx logs every URL, which can hold a token.
    for name in ("httpx", "httpcore", "hpack", "watchfiles"):
        if not logging.getLogger(name).level:
            logging.getLogger(name).setLevel(logging.WARNING)


def configure_logs(level: str, process: str) -> None:
    """Call it once the app has loaded. It keeps whatever that has set up."""
    log_as_a_last_resort()
    LOGGER.setLevel(level.upper())
    LOGGER.disabled = False  # `dictConfig` disables the loggers that it does not name.
    if not logging.root.handlers:
        logging.basicConfig(handlers=[_Handler(process)], level=level.upper())
        logging.captureWarnings(True)
    if not structlog.is_configured():
        structlog.configure(
            processors=[structlog.stdlib.render_to_log_kwargs],
            wrapper_class=structlog.stdlib.BoundLogger,
            logger_factory=structlog.stdlib.LoggerFactory(),
        )
    gate = FloodGate()  # Anybody who reaches a port can make uvicorn complain.
    logging.getLogger("uvicorn.error").addFilter(lambda line: gate.admit(line.lineno) is not None)


class _Handler(logging.StreamHandler):  # type: ignore[type-arg]
    def __init__(self, process: str) -> None:
        super().__init__()
        self._gate = FloodGate()
        renderer: Processor = structlog.processors.JSONRenderer()
        stamp = structlog.processors.TimeStamper("iso")
        if sys.stderr.isatty():
            stamp = structlog.processors.TimeStamper("%H:%M:%S", utc=False)
            renderer = structlog.dev.ConsoleRenderer(
                colors=not os.environ.get("NO_COLOR"),
                exception_formatter=structlog.dev.plain_traceback,
            )
        processors: list[Processor] = [
            structlog.contextvars.merge_contextvars,
            structlog.stdlib.ExtraAdder(),
            _as_fanline_wrote_it,
            lambda _logger, _level, line: {**line, "process": process},
            structlog.processors.add_log_level,
            stamp,
            structlog.processors.format_exc_info,
            structlog.stdlib.ProcessorFormatter.remove_processors_meta,
            lambda _logger, _level, line: log.cleaned(dict(line)),
            renderer,
        ]
        self.setFormatter(structlog.stdlib.ProcessorFormatter(processors=processors))

    def emit(self, record: logging.LogRecord) -> None:
        if record.name == LOGGER.name and record.levelno == logging.ERROR:
            raised = record.exc_info and type(record.exc_info[1]).__name__
            if (added := self._gate.admit((record.msg, raised))) is None:
                return
            vars(record).update(added)
        super().emit(record)


def _as_fanline_wrote_it(_logger: WrappedLogger, _level: str, line: EventDict) -> EventDict:
    line.pop("color_message", None)  # uvicorn's copy of its message.
    if (record := line["_record"]).name == LOGGER.name:
        line["event"] = record.msg.removesuffix(FIELDS)
        if line.pop("exc_info", None):
            line["exception"] = record.exc_text
    return line
