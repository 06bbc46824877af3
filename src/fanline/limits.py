"""A handler's limits: `rate=`, `max_running=` and `per=`."""

import hashlib
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from fanline.errors import UsageError
from fanline.event import MAX_KEY_BYTES, Event, is_name

Per = Callable[[Event[Any]], object]

MAX_RUNNING = 1_000_000
_FASTEST = 100_000
_UNITS = {
    1: "s sec second seconds",
    60: "m min minute minutes",
    3600: "h hr hour hours",
    86_400: "d day days",
}
_UNIT_SECONDS = {name: seconds for seconds, names in _UNITS.items() for name in names.split()}
_WRITTEN = re.compile(r"\s*(\d{1,12}(?:\.\d{1,9})?)\s*(?:/|per)\s*+(\d{1,6})?\s*([a-z]+)\s*", re.A)
# Starts are spread a little wider than the rate asks, so that a late one makes no window too full.
_MARGIN = 1.02


@dataclass(frozen=True)
class Rate:
    text: str
    spacing: float
    """The seconds between two starts."""

    @classmethod
    def parse(cls, text: str) -> Self:
        written = _WRITTEN.fullmatch(text.lower()) if isinstance(text, str) else None
        if not written or written[3] not in _UNIT_SECONDS:
            raise UsageError(f"{text!r:.80} is no rate. Write it like 20/s, 100/m, 5/10s or 500/h.")
        events, seconds = float(written[1]), int(written[2] or 1) * _UNIT_SECONDS[written[3]]
        if not (events and 1 / _FASTEST <= seconds / events <= _UNIT_SECONDS["d"]):
            raise UsageError(f"The rate {text!r} is out of range. Use 1/d to {_FASTEST}/s.")
        return cls(text.strip(), _MARGIN * seconds / events)


@dataclass(frozen=True)
class Limit:
    rate: Rate | None
    max_running: int | None
    per: Per | None

    @classmethod
    def of(cls, rate: str | None, max_running: int | None, per: Per | None) -> Self | None:
        if max_running is not None and not (
            type(max_running) is int and 1 <= max_running <= MAX_RUNNING
        ):
            raise UsageError(
                f"max_running={max_running!r} is out of range. Use 1 to {MAX_RUNNING}."
            )
        if per is not None and not _is_plain_function_of_one(per):
            raise UsageError(
                'per= takes a plain function, as in `lambda event: event.headers["tenant"]`.'
            )
        if rate is None and max_running is None and per is None:
            return None
        return cls(None if rate is None else Rate.parse(rate), max_running, per)

    def value_for(self, event: Event[Any]) -> str:
        """What `per` gives, as text that PostgreSQL can index. Raises what `per` raises."""
        value = self.per and self.per(event)
        if inspect.isawaitable(value):
            raise TypeError("per= must return a value, and not something to await.")
        return gate_value("" if value is None else str(value))


def _is_plain_function_of_one(function: Per) -> bool:
    try:
        inspect.signature(function).bind("event")
    except TypeError:
        return False
    except ValueError:  # A built-in, such as an `attrgetter`, may have no signature.
        return True
    return not inspect.iscoroutinefunction(function)


def gate_value(text: str) -> str:
    if not text or is_name(text, MAX_KEY_BYTES):
        return text
    return "sha256:" + hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()
