"""Which letters a call is about, how it goes through them, and which of them it skips."""

from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from typing import Any, Literal, Self

from fanline.durations import to_milliseconds
from fanline.errors import FanlineError, UsageError
from fanline.event import FROM, MAX_BIGINT, is_name
from fanline.postgres.database import Connection
from fanline.sources import is_or_is_from
from fanline.store.dead_letters import IS_OPEN, STATE, WAS_COUNTED, fetch
from fanline.text import one_line

State = Literal["open", "replayed", "discarded", "done", "resolved", "any"]
_MAX_NAMED = 100_000
_MAX_FILTER_BYTES = 2000
_SCANNED_ROWS = 1000
_BATCH_BYTES = 4 * 1024 * 1024
_EXAMPLE_IDS = 10
_SKIP_REASONS = 50

# A place in the code, which `group_id` stands for, and then what kind of error it raised.
CAUSE = "letter.reason, letter.pattern, CASE letter.reason WHEN 'invalid_data' THEN event_type END"
GROUP = f"letter.group_id || left(md5(concat_ws(' ', {CAUSE})), 6)"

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
    "event_type": is_or_is_from("letter.event_type", "%(event_type)s::text"),
    "source": f"""EXISTS (
        SELECT FROM unnest(ARRAY['', 'queue ', 'exchange ']) AS kind,
                    concat('{FROM}', kind, %(source)s::text) AS ending
        WHERE right(letter.event_type, length(ending)) = ending)""",
    "reason": "letter.reason = %(reason)s",
    "error": """strpos(lower(letter.error_type COLLATE "default" || ': ' || letter.error),
                       lower(%(error)s)) > 0""",
    "group": f"letter.group_id = left(%(group)s, 10) AND %(group)s IN (group_id, {GROUP})",
    "since": "letter.dead_at >= %(since)s",
    "until": "letter.dead_at < %(until)s",
    "resolved_before": "letter.state <> 'open' AND letter.resolved_at <= %(resolved_before)s",
}
# An id is found with any source. An app's own id may look like that, but then its type does not.
_WITH_THAT_ID = f"""
    SELECT id FROM fanline.dead_letters WHERE {is_or_is_from("event_id", "named")}
      AND (event_id = named OR strpos(event_type, '{FROM}') > 0)
"""
_NAMED = f"""letter.id = ANY(%(ids)s::bigint[] || ARRAY(
    SELECT unnest(ARRAY({_WITH_THAT_ID})) FROM unnest(%(event_ids)s::text[]) named))"""
_UNKNOWN = f"""
    SELECT named::text FROM unnest(%(ids)s::bigint[]) named
    WHERE NOT EXISTS (SELECT FROM fanline.dead_letters WHERE id = named)
    UNION ALL
    SELECT named FROM unnest(%(event_ids)s::text[]) named WHERE ARRAY({_WITH_THAT_ID}) = '{{}}'
    LIMIT 10
"""


class UnknownLetter(FanlineError):
    def __init__(self, names: object) -> None:
        super().__init__(f"There is no dead letter {names}. See `fanline dlq list --state any`.")


@dataclass(frozen=True, kw_only=True)
class Selection:
    """The letters that match every field that is given. `ids` and `event_ids` add up."""

    ids: tuple[int, ...] = ()
    event_ids: tuple[str, ...] = ()
    consumer: str | None = None
    event_type: str | None = None
    source: str | None = None
    """Such as `shop`, `exchange warehouse` or `queue celery`. A plain name is of any kind."""
    reason: str | None = None
    error: str | None = None
    """Part of `ErrorType: message`, in any case."""
    group: str | None = None
    since: datetime | None = None
    until: datetime | None = None
    resolved_before: datetime | None = None
    state: State = "open"
    as_of: datetime | None = None
    """Leaves out the letters that came, reopened or were resolved later. See `pinned`."""

    def __post_init__(self) -> None:
        if self.state not in _STATES:
            raise UsageError(f"{self.state!r:.40} is no state. Use one of {', '.join(_STATES)}.")
        if len(self.ids) + len(self.event_ids) > _MAX_NAMED:
            raise UsageError(f"Name at most {_MAX_NAMED:,} letters, or use a filter.")
        if not all(0 <= letter_id <= MAX_BIGINT for letter_id in self.ids):
            raise UsageError("A letter's id is out of range. Take it from `fanline dlq list`.")
        for text in (*self.event_ids, *self._filters.values()):
            # An empty one is most likely an unset shell variable, and must not mean "all".
            if isinstance(text, str) and not is_name(text, _MAX_FILTER_BYTES):
                raise UsageError(
                    f"{text!r:.40} is no filter. Give 1 to {_MAX_FILTER_BYTES} bytes of UTF-8 text."
                )

    @classmethod
    def parse(cls, state: State | None, options: Mapping[str, Any], **fields: Any) -> Self:
        """From a user's options. Without a state: open letters, or named ones in any state."""
        fields |= {name: options[name] for name in _FILTERS if options.get(name) is not None}
        # A time such as 2h counts back from `as_of`, or it would take in more as time passes.
        for name in {"since", "until"} & fields.keys():
            fields[name] = moment(fields[name], fields.get("as_of"))
        is_named = fields["ids"] or fields["event_ids"]
        return cls(state=state or ("any" if is_named else "open"), **fields)

    @classmethod
    def of(cls, letter_id: int) -> Self:
        return cls(ids=(letter_id,), state="any")

    @property
    def is_named(self) -> bool:
        return bool(self.ids or self.event_ids)

    @property
    def is_narrowed(self) -> bool:
        return self.is_named or bool(self._filters)

    @property
    def sql(self) -> str:
        """What follows FROM in a query for these letters. Its values are in `parameters`."""
        parts = [_STATES[self.state], *(_FILTERS[name] for name in self._filters)]
        parts += [WAS_COUNTED] * bool(self.as_of) + [_NAMED] * self.is_named
        return f"fanline.dead_letters letter WHERE {' AND '.join(parts)}"

    @property
    def bulk_sql(self) -> str:
        """The same for a query that reads all the letters at once, and so may join the inbox."""
        return self.sql.replace(" OFFSET 0", "")

    @property
    def parameters(self) -> dict[str, Any]:
        return vars(self) | {"ids": list(self.ids), "event_ids": list(self.event_ids)}

    @property
    def _filters(self) -> dict[str, Any]:
        return {name: value for name in _FILTERS if (value := getattr(self, name)) is not None}

    def __str__(self) -> str:
        """For the history. What somebody searched the errors for may be personal data."""
        filters = [f"{k}={'…' if k == 'error' else v}" for k, v in self._filters.items()]
        return one_line(" ".join([*filters, *map(str, self.ids), *self.event_ids]) or "all", 500)


async def pinned(db: Connection, selection: Selection) -> Selection:
    """A selection that no letter can join any more. Pin it, count it, ask, and then change it.

    Call it outside a transaction.
    """
    if selection.as_of:
        return selection
    [(now,)] = await fetch(db, "SELECT fanline.letters_settled_at()")
    return replace(selection, as_of=now.astimezone(UTC))


async def require_known(db: Connection, selection: Selection) -> None:
    """Raises if it names a letter that does not exist, in whatever state."""
    if selection.is_named and (unknown := await fetch(db, _UNKNOWN, selection.parameters)):
        raise UnknownLetter(one_line(", ".join(name for (name,) in unknown)))


async def scan(
    db: Connection, selection: Selection, columns: str = "id", where: str = "true"
) -> AsyncIterator[list[Any]]:
    """The letters' rows in pages, oldest first. The first of `columns` must be `id`."""
    query = f"""SELECT {columns} FROM {selection.sql} AND {where} AND id > %(after)s
                ORDER BY id LIMIT {_SCANNED_ROWS}"""
    after = 0
    while rows := await fetch(db, query, selection.parameters | {"after": after}):
        yield rows
        if len(rows) < _SCANNED_ROWS:
            return
        after = rows[-1][0]


def by_size(sizes: Iterable[tuple[int, int]]) -> Iterator[list[int]]:
    """Takes ids with their bytes, and makes batches of a few megabytes or of one large letter."""
    batch: list[int] = []
    total = 0
    for letter_id, size in sizes:
        if batch and total + size > _BATCH_BYTES:
            yield batch
            batch, total = [], 0
        batch.append(letter_id)
        total += size
    if batch:
        yield batch


@dataclass
class Skip:
    why: str
    count: int = 0
    ids: list[int] = field(default_factory=list)
    """The first few."""


@dataclass
class Skipping:
    """The part of a result that says which letters were left as they are."""

    skipped: int = 0
    skips: list[Skip] = field(default_factory=list)

    def skip(self, letter_id: int, why: str) -> None:
        known = {skip.why: skip for skip in self.skips}
        if why not in known and len(known) >= _SKIP_REASONS:
            why = "Other reasons."
        if why not in known:
            self.skips.append(known.setdefault(why, Skip(why)))
        self.skipped += 1
        known[why].count += 1
        if len(known[why].ids) < _EXAMPLE_IDS:
            known[why].ids.append(letter_id)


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
