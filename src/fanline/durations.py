"""Durations as people write them: `250ms`, `2s`, `5m`, `3h`, `14d`, seconds or a timedelta."""

import re
from datetime import timedelta

Duration = str | float | timedelta

_UNIT_MS = {"d": 86_400_000, "h": 3_600_000, "m": 60_000, "s": 1000, "ms": 1}
_WRITTEN = re.compile(r"\s*(\d{1,15}(?:\.\d{1,9})?)\s*(ms|s|m|h|d)\s*")
# RabbitMQ's largest TTL.
LONGEST_MS = 315_360_000_000


def to_milliseconds(duration: Duration) -> int:
    if isinstance(duration, timedelta):
        milliseconds = duration.total_seconds() * 1000
    elif not isinstance(duration, str):
        milliseconds = duration * 1000
    elif written := _WRITTEN.fullmatch(duration):
        milliseconds = float(written[1]) * _UNIT_MS[written[2]]
    else:
        raise ValueError(f"{duration[:40]!r} is no duration. Write it like 250ms, 2s, 5m or 3h.")
    if not 0 <= milliseconds <= LONGEST_MS:
        raise ValueError(f"{duration!r} is out of range. Give a duration from 0 to 10 years.")
    return round(milliseconds)


def to_seconds(duration: Duration) -> float:
    return to_milliseconds(duration) / 1000


def spell(milliseconds: int) -> str:
    """The exact, shortest spelling. Queue names contain it, so it must never change."""
    unit = next(unit for unit in ("m", "s", "ms") if milliseconds % _UNIT_MS[unit] == 0)
    return f"{milliseconds // _UNIT_MS[unit]}{unit}"


def span(seconds: float) -> str:
    """Rounded, for a person to read."""
    for unit, length in (("d", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
