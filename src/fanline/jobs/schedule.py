"""When a job is due: a cron expression in a time zone. Every tick is a whole second in UTC."""

from bisect import bisect_left
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

from fanline.errors import UsageError

MAX_EXPRESSION_LENGTH = 1000
SECOND = timedelta(seconds=1)
_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


@dataclass(frozen=True)
class Schedule:
    expression: str
    tz: str
    _zone: tzinfo
    # cronsim follows Debian's daylight-saving rules for five fields only, so seconds stand apart.
    _minutes: str
    _seconds: tuple[int, ...]

    @classmethod
    def parse(cls, expression: str, tz: str = "UTC") -> "Schedule":
        zone = _zone(tz)
        try:
            if not isinstance(expression, str) or len(expression) > MAX_EXPRESSION_LENGTH:
                raise CronSimError(f"Not text of at most {MAX_EXPRESSION_LENGTH} characters")
            fields = _NICKNAMES.get(expression.strip(), expression).split()
            ticks = CronSim(" ".join(fields), datetime.now(UTC))
            if next(ticks, None) is None:
                raise CronSimError("No such day ever comes")
        except (CronSimError, ValueError, TypeError, AssertionError) as error:
            cause = error if isinstance(error, CronSimError) else "Bad field"
            raise UsageError(
                f"{expression!r:.80} is no cron expression: {str(cause).lower()}. Write minute, "
                'hour, day, month and weekday, as in "0 2 * * *", with seconds first if you like.'
            ) from None
        return cls(expression, tz, zone, " ".join(fields[-5:]), tuple(sorted(ticks.seconds)))

    def after(self, moment: datetime) -> datetime:
        """The first tick that is later than `moment`."""
        start = moment.astimezone(UTC).replace(second=0, microsecond=0) - SECOND
        return next(
            tick
            for minute in CronSim(self._minutes, start.astimezone(self._zone))
            for second in self._seconds
            if (tick := minute.astimezone(UTC) + second * SECOND) > moment
        )

    def latest(self, first: datetime, until: datetime) -> datetime:
        """The last tick from the tick `first` up to `until`, without visiting those between."""
        offsets = range((until - first) // SECOND + 1)
        found = bisect_left(offsets, True, key=lambda n: self.after(first + n * SECOND) > until)
        return first + found * SECOND

    def has(self, tick: datetime) -> bool:
        return self.after(tick - SECOND) == tick


def _zone(tz: str) -> tzinfo:
    try:
        return UTC if tz == "UTC" else ZoneInfo(tz)
    except (KeyError, ValueError, TypeError, OSError):
        raise UsageError(
            f'tz={tz!r:.80} is no time zone. Use an IANA name, such as "Europe/Berlin".'
        ) from None
