"""Which letters a call is about."""

from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import Any, Literal

from fanline.durations import to_milliseconds
from fanline.errors import FanlineError, UsageError
from fanline.event import is_name
from fanline.postgres.database import Connection
from fanline.producers.ids import MAX_ID
from fanline.text import one_line

State = Literal["open", "replayed", "discarded", "done", "resolved", "any"]
_MAX_NAMED = 100_000
_MAX_FILTER_BYTES = 2000

_INBOX_ID = "fanline.inbox WHERE consumer = letter.consumer AND event_id = letter.event_id"
# The row of the letter's own event. Another type under the same id is another event.
INBOX_ROW = f"""{_INBOX_ID}
    AND coalesce(inbox.event_type = letter.event_type, letter.reason <> 'id_reused')"""
# Its id is another event's, so a worker would refuse it.
NEEDS_NEW_ID = f"""(letter.reason = 'id_reused' AND letter.former_event_id IS NULL OR EXISTS (
    SELECT FROM {_INBOX_ID}
    AND inbox.event_type <> letter.event_type AND NOT discarded OFFSET 0))"""
GIVE_NEW_ID = (
    "An event of another type has its event_id. Give it a new one with `fanline dlq edit`."
)
WAS_COUNTED = "(letter.changed_at IS NULL OR letter.changed_at <= %(as_of)s)"
# Done outranks dead, and a late copy can succeed at any time, so every query asks the inbox.
# OFFSET 0 makes it ask row by row. The planner expects a join to leave no letter, and would join
# both tables whole for every page.
IS_OPEN = f"letter.state = 'open' AND NOT EXISTS (SELECT FROM {INBOX_ROW} OFFSET 0)"
_IS_OPEN_BY_JOIN = f"letter.state = 'open' AND NOT EXISTS (SELECT FROM {INBOX_ROW})"
STATE = f"""coalesce((SELECT CASE WHEN discarded THEN 'discarded' ELSE 'done' END
                      FROM {INBOX_ROW} AND letter.state = 'open'), letter.state)"""

_STATES = {
    "open": IS_OPEN,
    "replayed": "letter.state = 'replayed'",
    "discarded": f"{STATE} = 'discarded'",
    "done": f"{STATE} = 'done'",
    "resolved": f"{STATE} <> 'open'",
    "any": "true",
}
_FILTERS = {
    "consumer": "letter.consumer = %(consumer)s",
    "event_type": "letter.event_type = %(event_type)s",
    "reason": "letter.reason = %(reason)s",
    "error": """strpos(lower(letter.error_type COLLATE "default" || ': ' || letter.error),
                       lower(%(error)s)) > 0""",
    "group": "letter.group_id = %(group)s",
    "since": "letter.dead_at >= %(since)s",
    "until": "letter.dead_at < %(until)s",
}
_NAMED = "(letter.id = ANY(%(ids)s::bigint[]) OR letter.event_id = ANY(%(event_ids)s::text[]))"
_UNKNOWN = """
    SELECT named::text FROM unnest(%(ids)s::bigint[]) named
    WHERE NOT EXISTS (SELECT FROM fanline.dead_letters WHERE id = named)
    UNION ALL
    SELECT named FROM unnest(%(event_ids)s::text[]) named
    WHERE NOT EXISTS (SELECT FROM fanline.dead_letters WHERE event_id = named)
    LIMIT 10
"""


@dataclass(frozen=True, kw_only=True)
class Selection:
    """The letters that match every field that is given. `ids` and `event_ids` add up."""

    ids: tuple[int, ...] = ()
    event_ids: tuple[str, ...] = ()
    consumer: str | None = None
    event_type: str | None = None
    reason: str | None = None
    error: str | None = None
    """Part of `ErrorType: message`, in any case."""
    group: str | None = None
    since: datetime | None = None
    until: datetime | None = None
    state: State = "open"
    as_of: datetime | None = None
    """Leaves out the letters that came, reopened or were resolved later. See `pinned`."""

    def __post_init__(self) -> None:
        if self.state not in _STATES:
            raise UsageError(f"{self.state!r:.40} is no state. Use one of {', '.join(_STATES)}.")
        if len(self.ids) + len(self.event_ids) > _MAX_NAMED:
            raise UsageError(f"Name at most {_MAX_NAMED:,} letters, or use a filter.")
        if not all(0 <= letter_id <= MAX_ID for letter_id in self.ids):
            raise UsageError("A letter's id is out of range. Take it from `fanline dlq list`.")
        for text in (*self.event_ids, *self._filters.values()):
            # An empty one is most likely an unset shell variable, and must not mean "all".
            if isinstance(text, str) and not is_name(text, _MAX_FILTER_BYTES):
                raise UsageError(
                    f"{text!r:.40} is no filter. Give 1 to {_MAX_FILTER_BYTES} bytes of UTF-8 text."
                )

    @property
    def is_named(self) -> bool:
        return bool(self.ids or self.event_ids)

    @property
    def is_narrowed(self) -> bool:
        return self.is_named or bool(self._filters)

    @property
    def condition(self) -> str:
        """SQL on `fanline.dead_letters letter`, whose values are in `parameters`."""
        parts = [_STATES[self.state], *(_FILTERS[name] for name in self._filters)]
        if self.as_of:
            parts.append(WAS_COUNTED)
        return " AND ".join([*parts, _NAMED] if self.is_named else parts)

    @property
    def bulk_condition(self) -> str:
        """The same, for a query that reads all the letters at once."""
        return self.condition.replace(IS_OPEN, _IS_OPEN_BY_JOIN)

    @property
    def parameters(self) -> dict[str, Any]:
        named = {"ids": list(self.ids), "event_ids": list(self.event_ids)}
        return {**self._filters, **named, "as_of": self.as_of}

    @property
    def _filters(self) -> dict[str, Any]:
        return {name: value for name in _FILTERS if (value := getattr(self, name)) is not None}

    def __str__(self) -> str:
        filters = [f"{name}={value}" for name, value in self._filters.items()]
        return one_line(" ".join([*filters, *map(str, self.ids), *self.event_ids]) or "all", 500)


async def settled_at(db: Connection) -> datetime:
    """The present, as an `as_of`. Call it outside a transaction."""
    ((now,),) = await (await db.execute("SELECT fanline.letters_settled_at()")).fetchall()
    return now.astimezone(UTC)  # type: ignore[no-any-return]


async def pinned(db: Connection, selection: Selection) -> Selection:
    """A selection that no letter can join any more. Pin it, count it, ask, and then change it."""
    return selection if selection.as_of else replace(selection, as_of=await settled_at(db))


async def require_known(db: Connection, selection: Selection) -> None:
    """Raises if it names a letter that does not exist, in whatever state."""
    if selection.is_named:
        cursor = await db.execute(_UNKNOWN, selection.parameters, prepare=False)
        if unknown := [name for (name,) in await cursor.fetchall()]:
            raise FanlineError(
                f"There is no dead letter {one_line(', '.join(unknown))}. "
                "See `fanline dlq list --state any`."
            )


def moment(text: str, now: datetime | None = None) -> datetime:
    """From a time ago, such as `2h`, or an ISO 8601 time, which is UTC unless it has an offset."""
    try:
        return (now or datetime.now(UTC)) - timedelta(milliseconds=to_milliseconds(text))
    except ValueError:
        pass
    try:
        given = datetime.fromisoformat(text.strip())
        return given.astimezone(UTC) if given.tzinfo else given.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        raise UsageError(
            f"{text!r:.60} is no time. Write it like 30m, 2h, 7d or 2026-03-01T14:00Z."
        ) from None
