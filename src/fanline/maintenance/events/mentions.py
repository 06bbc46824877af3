"""Takes a value out of the texts that may quote it: errors, results and operators' notes."""

import json
import re
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection
from typing import Literal, NamedTuple

from fanline.maintenance.events.search import Search, needle
from fanline.postgres.database import Connection
from fanline.postgres.queries import fetch, read_committed
from fanline.retry_state import RETRY_STATE_HEADER
from fanline.store import erasing
from fanline.store.erasing import ERASED

SHORTEST_VALUE = 4
"""A shorter one, such as 7, stands in many texts that have nothing to do with it."""


class Column(NamedTuple):
    label: str
    table: str
    name: str
    identity: str = "id"
    """What names a row, whatever else changes in it."""
    event: str = "NULL"
    """The event with whose erasure the text goes anyway."""
    form: Literal["text", "json", "history", "headers"] = "text"
    rows: str = "true"
    is_data: bool = False
    """A program's own, which it may read again."""


class Mention(NamedTuple):
    label: str
    column: str
    row: str


_ENDED = "status NOT IN ('waiting', 'held', 'queued', 'running', 'retrying')"
_RETRIED = f"headers ? '{RETRY_STATE_HEADER}'"
_LETTERS, _RETRIES, _RUN = "dead letters' errors", "retry histories", "job, tick"
_ATTEMPT, _ITS = "consumer, event_id, replay_id, attempt, outcome", "event_id"
COLUMNS = (
    Column("attempts", "attempts", "error", _ATTEMPT, _ITS),
    Column(_RETRIES, "expected", "journey", "consumer, event_id", _ITS, "history"),
    Column(_RETRIES, "held", "headers", "consumer, event_id", _ITS, "headers"),
    # A row keeps its id as it moves from the outbox to the log.
    Column(_RETRIES, "outbox", "headers", "id", _ITS, "headers", _RETRIED),
    Column(_RETRIES, "event_log", "headers", "id", _ITS, "headers", _RETRIED),
    Column(_RETRIES, "orphans", "headers", "queue, id", _ITS, "headers", _RETRIED),
    Column(_LETTERS, "dead_letters", "error", event=_ITS),
    Column(_LETTERS, "dead_letters", "traceback", event=_ITS),
    Column(_LETTERS, "dead_letters", "history", event=_ITS, form="history"),
    Column("operators' history", "dead_letter_actions", "selection"),
    Column("operators' history", "dead_letter_actions", "note"),
    Column("job runs", "job_runs", "error", _RUN, _ITS),
    Column("job runs", "job_runs", "checkpoint", _RUN, _ITS, "json", _ENDED, is_data=True),
    Column("task results", "task_results", "return_value", "id", "id", "json", is_data=True),
    Column("task results", "task_results", "errors", "id", "id", "json"),
    Column("alerts", "alerts", "summary", "name, subject"),
    Column("alerts", "alerts", "error", "name, subject"),
)
_BREAKERS = """
    SELECT consumer, state::text FROM fanline.breakers
    UNION ALL SELECT name, json_build_object('error', breaker_error)::text FROM fanline.consumers
    WHERE breaker_error IS NOT NULL
"""
_STRING = r'"(?:[^"\\]++|\\.)*+"'
_JSON_TOKEN = re.compile(rf"{_STRING}(?P<is_name>\s*:)?|-?[0-9][0-9.eE+-]*")


class Mentions:
    """Of the value that identifies a search's events. A search that has none has no mentions."""

    def __init__(self, search: Search) -> None:
        value = search.identifying_value or ""
        is_telling = len(value) >= SHORTEST_VALUE and value not in ("true", "false", "null")
        self._value = value if is_telling else ""
        # Beside a type or a time, events with the value stay, and so does what was made of them.
        self._columns = [c for c in COLUMNS if not (c.is_data and search.is_bounded)]
        # An error may quote it as JSON or as a repr, after an escape such as `\n`.
        spellings = {value, json.dumps(value)[1:-1], repr(value.encode())[2:-1]}
        either = "|".join(map(re.escape, sorted(spellings, key=len, reverse=True)))
        start = r"(?:(?<![A-Za-z0-9])|(?<=\\[nrt]))"
        self._pattern = re.compile(f"{start}(?:{either})(?![A-Za-z0-9])", re.IGNORECASE)
        self._counted = set[Mention]()

    async def count(self, db: Connection, erased: Collection[str]) -> dict[str, int]:
        """How many texts have it, by what they are, apart from those of the `erased` events."""
        if self._value:
            for column in self._columns:
                async for mention, event_id, _, _ in self._found(db, column):
                    if event_id not in erased:
                        self._counted.add(mention)
            self._counted |= await self._in_breakers(db)
        return dict(sorted(Counter(each.label for each in self._counted).items()))

    async def remove(self, db: Connection) -> int:
        """From the texts that were counted. Returns how many others have it by now."""
        if not self._value:
            return 0
        others = 0
        for column in self._columns:
            async with read_committed(db):
                async for mention, _, place, new in self._found(db, column, "FOR UPDATE"):
                    if mention in self._counted:
                        await erasing.rewrite(db, column.table, column.name, place, new)
                    else:
                        others += 1
        breakers = await self._in_breakers(db)
        await erasing.forget_errors(db, {each.row for each in breakers & self._counted})
        return others + len(breakers - self._counted)

    async def _found(
        self, db: Connection, column: Column, lock: str = ""
    ) -> AsyncIterator[tuple[Mention, str | None, str, str]]:
        """Each with its event, its row's place, and the text without the value."""
        query = f"""
            SELECT ROW({column.identity})::text, {column.event}, ctid::text, {column.name}::text
            FROM fanline.{column.table}
            WHERE {column.rows} AND {column.name}::text COLLATE "C" ILIKE %s {lock}
        """
        like = f"%{needle(self._value)}%"
        for row, event_id, place, text in await fetch(db, query, [like], prepare=False):
            if (new := self._without(text, column.form)) != text:
                yield Mention(column.label, column.name, row), event_id, place, new

    async def _in_breakers(self, db: Connection) -> set[Mention]:
        states = await fetch(db, _BREAKERS)
        return {Mention("breakers", "", n) for n, s in states if self._without(s, "history") != s}

    def _without(self, text: str, form: str) -> str:
        match form:
            case "json":
                return _JSON_TOKEN.sub(self._token, text)
            case "history":
                return _under("error", self._error, text)
            case "headers":
                return _under(RETRY_STATE_HEADER, lambda it: self._without(it, "history"), text)
        return self._pattern.sub(ERASED, text)

    def _error(self, text: str) -> str:
        """It must not grow, since an error in a history and an event's headers have limits."""
        new = self._pattern.sub(ERASED, text)
        return new if len(new) <= len(text) else ERASED

    def _token(self, token: re.Match[str]) -> str:
        if token["is_name"]:
            return token[0]
        if not token[0].startswith('"'):
            return f'"{ERASED}"' if token[0] == self._value else token[0]
        return _changed(token[0], lambda text: self._pattern.sub(ERASED, text))


def _under(name: str, change: Callable[[str], str], document: str) -> str:
    """Changes each string that a JSON document has under that name."""
    member = rf'("{name}"\s*:\s*)({_STRING})'
    return re.sub(member, lambda found: found[1] + _changed(found[2], change), document)


def _changed(literal: str, change: Callable[[str], str]) -> str:
    try:
        text = json.loads(literal)
    except ValueError:  # Any publisher can set any header.
        return change(literal)
    if (new := change(text)) == text:
        return literal
    # Only half an emoji is escaped, so that the text does not grow.
    return json.dumps(new, ensure_ascii=False).encode(errors="backslashreplace").decode()
