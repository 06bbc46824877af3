"""Reads a date or a time. It takes none of dateutil's guesses: at order, zone or missing parts."""

import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import lru_cache, partial
from typing import Literal
from zoneinfo import ZoneInfo

from dateutil import parser

from fanline.errors import UsageError
from fanline.producers.imports.values import BadValue, is_null, quoted

DateOrder = Literal["dmy", "mdy", "ymd"]

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_DEFAULTS = (datetime.fromisoformat("0001-01-01"), datetime.fromisoformat("0002-03-02"))
# Microseconds in a unit of Unix time, by its digits: seconds, milliseconds, microseconds.
_UNIX_UNITS = {9: 10**6, 10: 10**6, 12: 1000, 13: 1000, 15: 1, 16: 1}
_NUMBER = re.compile(r"([0-9]+)(?:[.,]([0-9]+))?")
_SHORT_NUMBER_FIRST = re.compile(r"(?<![\d:./-])(\d\d?)[^\w:]+\d\d?[^\w:]+\d+(?![\d:])")
# dateutil would read GMT+1 as an hour behind, and knows neither a zone's long name nor these signs.
_NOISE = re.compile(r"(GMT|UTC) ?(?=[+-])|\(.*\)$|[年月日]", re.IGNORECASE)


class AmbiguousDate(Exception):
    """Stops the import, since the rest of the column has the same doubt."""


def find_zone(name: str) -> tzinfo:
    try:
        if name[:1] in "+-Zz" and not name[1:2].isalpha():
            return _parse(f"2000-02-02 00:00 {name}", "mdy").tzinfo or UTC
        return UTC if name.upper() == "UTC" else ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise UsageError(
            f"--timezone {name} is unknown. Use a name such as Europe/Berlin, or +05:30."
        ) from None


@dataclass(frozen=True)
class TimeReader:
    order: DateOrder | None = None
    zone: tzinfo = UTC
    """For times that name none."""

    def __call__(self, cell: str) -> datetime | None:
        if is_null(cell := cell.strip()):
            return None
        try:
            moment = _read(cell, self.order)
            moment = moment if moment.tzinfo else moment.replace(tzinfo=self.zone)
            if moment.utcoffset() == moment.replace(fold=1).utcoffset():
                return moment.astimezone(UTC)
        except (ValueError, ArithmeticError):
            order = f" in the order {self.order}" if self.order else ""
            raise BadValue(
                f"{quoted(cell)} is not a date{order}; write it like 2024-01-31T09:30:00Z"
            ) from None
        raise BadValue(
            f"{quoted(cell)} falls in a change of the clocks in {self.zone}; add its offset"
        )


def _read(cell: str, order: DateOrder | None) -> datetime:
    if number := _NUMBER.fullmatch(cell):
        if unit := _UNIX_UNITS.get(len(number[1])):
            fraction = round(float(f"0.{number[2] or 0}") * unit)
            return _EPOCH + timedelta(microseconds=int(number[1]) * unit + fraction)
        if len(number[1]) == 5:
            raise BadValue(
                f"{quoted(cell)} looks like a spreadsheet's day number, which counts from 1900 "
                "or 1904; format the column as dates and save it again"
            )
    with suppress(ValueError):
        if not number or re.fullmatch(r"(19|20)\d{6}", cell):
            return datetime.fromisoformat(cell)  # The usual spelling, and many times quicker.
    if number or len(cell) > 100:
        raise ValueError(cell)
    return _only_reading(cell, order)


@lru_cache(4096)
def _only_reading(cell: str, given: DateOrder | None) -> datetime:
    text = _NOISE.sub(" ", cell)
    short = _SHORT_NUMBER_FIRST.search(text)
    if not short and re.search(r"\b\d{4}(?!\d)", text):
        return _parse(text, "mdy")  # The year comes first, or the month has a name.
    readings: dict[datetime, str] = {}
    for order in (given,) if given else ("dmy", "mdy", "ymd"):
        with suppress(ValueError):
            moment = _parse(text, order)
            # Where the order does not fit, dateutil takes another.
            first = {"d": moment.day, "m": moment.month, "y": moment.year % 100}[order[0]]
            if not short or first == int(short[1]):
                readings.setdefault(moment, order)
    if len(readings) > 1:
        choices = (f"--date-order {order} for {d.day} {d:%B %Y}" for d, order in readings.items())
        raise AmbiguousDate(f"{quoted(cell)} is ambiguous. Pass {', or '.join(choices)}.")
    (moment,) = readings  # A ValueError if there is none.
    return moment


def _parse(text: str, order: str) -> datetime:
    day, year = order == "dmy", order == "ymd"
    parse = partial(parser.parse, text, dayfirst=day, yearfirst=year, tzinfos=_offset_only)
    moment = parse(default=_DEFAULTS[0])
    # A part that the text lacks comes from the default, and so changes with it.
    if 1 in moment.timetuple()[:3] and moment != parse(default=_DEFAULTS[1]):
        raise ValueError(text)
    return moment


def _offset_only(name: str | None, seconds: int | None) -> tzinfo | None:
    """A name such as CST stands for several zones."""
    if name and seconds is None:
        raise ValueError(name)
    return None if seconds is None else timezone(timedelta(seconds=seconds))
