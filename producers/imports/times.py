"""Reads a date or a time in the spellings that exports use, and never guesses between two."""

import calendar
import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from enum import StrEnum
from zoneinfo import ZoneInfo

from fanline.errors import UsageError
from fanline.producers.imports.problems import BadValue, quoted
from fanline.producers.imports.values import is_null


class DateOrder(StrEnum):
    DMY = "dmy"
    MDY = "mdy"
    YMD = "ymd"


class AmbiguousDate(Exception):
    """Stops the import, since the rest of the column has the same doubt."""


_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MAX_CHARACTERS = 100
_MONTHS = {
    spelling: number
    for number, name in enumerate(calendar.month_name)
    for spelling in (name.lower(), name.lower()[:3], name.lower()[:4])
    if name
}
_ISO = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d|\d{8}T\d\d", re.ASCII)
_NUMBER = re.compile(r"(\d+)(?:[.,](\d+))?", re.ASCII)
_OFFSET = r"(?P<sign>[+-])(?P<hours>\d\d?):?(?P<minutes>[0-5]\d)?"
_CLOCK = re.compile(
    r"(?:(?<=\d)t|\b)(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<part>\d+))?)?"
    rf"\s*(?:(?P<half>[ap])\.?m\b\.?)?\s*(?P<utc>z|utc|gmt)?\s*(?:{_OFFSET}(?: [a-z]{{3,4}}$)?)?"
)
_NOISE = re.compile(
    r"\b(mon|tues?|wed(nes)?|thu(rs?)?|fri|sat(ur)?|sun)(day)?\b|\b(at|of)\b"
    r"|(?<=\d)(st|nd|rd|th)\b|\([a-z ]+\)$"
)
_DATE_PART = re.compile(r"[^\s,./\-年月日]+")
# Microseconds in a unit of Unix time, by its digits: seconds, milliseconds, microseconds.
_UNIX_UNITS = {9: 10**6, 10: 10**6, 12: 1000, 13: 1000, 15: 1, 16: 1}


def find_zone(name: str) -> tzinfo:
    if name.upper() in ("UTC", "Z"):
        return UTC
    try:
        offset = re.fullmatch(_OFFSET, name)
        return _fixed_zone(offset) if offset else ZoneInfo(name)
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
        if is_null(cell):
            return None
        cell = cell.strip()
        try:
            return self._read(cell).astimezone(UTC)
        except (ValueError, OverflowError):
            order = f" in the order {self.order}" if self.order else ""
            raise BadValue(
                f"{quoted(cell)} is not a date{order}; write it like 2024-01-31T09:30:00Z"
            ) from None

    def _read(self, cell: str) -> datetime:
        if len(cell) > _MAX_CHARACTERS:
            raise ValueError(cell)
        if number := _NUMBER.fullmatch(cell):
            return self._from_number(cell, number[1], number[2] or "")
        if _ISO.match(cell):
            with suppress(ValueError):
                return self._placed(datetime.fromisoformat(cell), cell)
        text = cell.lower()
        if clock := _CLOCK.search(text):
            day = self._day(f"{text[: clock.start()]} {text[clock.end() :]}", cell)
            return self._placed(datetime.combine(day, _time_of(clock)), cell)
        return datetime.combine(self._day(text, cell), time(), self.zone)

    def _from_number(self, cell: str, whole: str, fraction: str) -> datetime:
        if unit := _UNIX_UNITS.get(len(whole)):
            part = _microseconds(fraction) * unit // 10**6
            return _EPOCH + timedelta(microseconds=int(whole) * unit + part)
        if len(whole) == 8 and whole.startswith(("19", "20")) and not fraction:
            return datetime.combine(date.fromisoformat(whole), time(), self.zone)
        if len(whole) == 5:
            raise BadValue(
                f"{quoted(cell)} looks like a spreadsheet's day number, which counts from 1900 "
                "or 1904; format the column as dates and save it again"
            )
        raise ValueError(cell)

    def _day(self, text: str, cell: str) -> date:
        parts = _DATE_PART.findall(_NOISE.sub(" ", text))
        if len(parts) != 3:
            raise ValueError(cell)
        readings = {order: day for order in DateOrder if (day := _reading(parts, order))}
        if self.order in readings:
            return readings[self.order]
        days = set(readings.values())
        spells_its_order = len(parts[0]) == 4 or any(part in _MONTHS for part in parts)
        if not days or (self.order and not spells_its_order):
            raise ValueError(cell)
        if len(days) > 1:
            choices = (f"--date-order {o} for {d.day} {d:%B %Y}" for o, d in readings.items())
            raise AmbiguousDate(f"{quoted(cell)} is ambiguous. Pass {', or '.join(choices)}.")
        return days.pop()

    def _placed(self, moment: datetime, cell: str) -> datetime:
        if moment.tzinfo:
            return moment
        local = moment.replace(tzinfo=self.zone)
        if local.utcoffset() != local.replace(fold=1).utcoffset():
            raise BadValue(
                f"{quoted(cell)} falls in a change of the clocks in {self.zone}; add its offset"
            )
        return local


def _reading(parts: list[str], order: DateOrder) -> date | None:
    year, month, day = (parts[order.index(letter)] for letter in "ymd")
    if len(year) not in (2, 4) or len(day) > 2 or not (year + day).isdigit():
        return None
    try:
        century = 0 if len(year) == 4 else 2000 if int(year) < 70 else 1900
        return date(century + int(year), _MONTHS.get(month) or int(month), int(day))
    except ValueError:
        return None


def _time_of(clock: re.Match[str]) -> time:
    hour = int(clock["hour"])
    if clock["half"]:
        if hour > 12:
            raise ValueError(clock[0])
        hour = hour % 12 + (12 if clock["half"] == "p" else 0)
    zone = _fixed_zone(clock) if clock["sign"] else UTC if clock["utc"] else None
    second, part = int(clock["second"] or 0), _microseconds(clock["part"] or "")
    return time(hour, int(clock["minute"]), second, part, zone)


def _fixed_zone(offset: re.Match[str]) -> timezone:
    ahead = timedelta(hours=int(offset["hours"]), minutes=int(offset["minutes"] or 0))
    return timezone(ahead if offset["sign"] == "+" else -ahead)


def _microseconds(fraction: str) -> int:
    return int(fraction[:6].ljust(6, "0"))
