"""Takes a value out of the texts that may quote it: errors, results and operators' notes."""

import json
import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from fanline.maintenance.events.search import needle
from fanline.postgres.database import Connection
from fanline.postgres.queries import fetch, read_committed
from fanline.store import erasing
from fanline.store.erasing import ERASED

SHORTEST_VALUE = 4
"""A shorter one, such as 7, stands in many texts that have nothing to do with it."""


class Column(NamedTuple):
    label: str
    table: str
    name: str
    is_json: bool = False
    rows: str = "true"


_ENDED = "status NOT IN ('waiting', 'held', 'queued', 'running', 'retrying')"
COLUMNS = (
    Column("attempts", "attempts", "error"),
    Column("dead letters' errors", "dead_letters", "error"),
    Column("dead letters' errors", "dead_letters", "traceback"),
    Column("dead letters' errors", "dead_letters", "history", is_json=True),
    Column("operators' history", "dead_letter_actions", "selection"),
    Column("operators' history", "dead_letter_actions", "note"),
    Column("job runs", "job_runs", "error"),
    Column("job runs", "job_runs", "checkpoint", is_json=True, rows=_ENDED),
    Column("task results", "task_results", "return_value", is_json=True),
    Column("task results", "task_results", "errors", is_json=True),
    Column("alerts", "alerts", "summary"),
    Column("alerts", "alerts", "error"),
)
_BREAKERS = """
    SELECT consumer, state::text FROM fanline.breakers
    UNION ALL SELECT name, to_json(breaker_error)::text FROM fanline.consumers
    WHERE breaker_error IS NOT NULL
"""
_JSON_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"|-?[0-9][0-9.eE+-]*')


class Mentions:
    def __init__(self, values: Iterable[str]) -> None:
        self.values = [
            value
            for value in values
            if len(value) >= SHORTEST_VALUE and value not in ("true", "false", "null")
        ]
        # An error may quote it as JSON or as a repr, after an escape such as `\n`.
        spellings = {
            spelling
            for value in self.values
            for spelling in (value, json.dumps(value)[1:-1], repr(value.encode())[2:-1])
        }
        either = "|".join(map(re.escape, sorted(spellings, key=len, reverse=True)))
        start = r"(?:(?<![A-Za-z0-9])|(?<=\\[nrt]))"
        self._pattern = re.compile(f"{start}(?:{either})(?![A-Za-z0-9])", re.IGNORECASE)

    async def remove(self, db: Connection, *, dry_run: bool) -> dict[str, int]:
        """Returns how many texts have it, by what they are."""
        counts = Counter[str]()
        if not self.values:
            return counts
        likes = [f"%{needle(value)}%" for value in self.values]
        for column in COLUMNS:
            query = f"""
                SELECT ctid::text, {column.name}::text FROM fanline.{column.table}
                WHERE {column.rows} AND {column.name}::text COLLATE "C" ILIKE ANY(%s)
            """
            async with read_committed(db):
                lock = "" if dry_run else "FOR UPDATE"
                for place, text in await fetch(db, query + lock, [likes], prepare=False):
                    if (new := self._without(text, column.is_json)) != text:
                        counts[column.label] += 1
                        if not dry_run:
                            await erasing.rewrite(db, column.table, column.name, place, new)
        states = await fetch(db, _BREAKERS)
        if names := {name for name, text in states if self._without(text, True) != text}:
            counts["breakers"] = len(names)
            if not dry_run:
                await erasing.forget_errors(db, names)
        return dict(counts)

    def _without(self, text: str, is_json: bool) -> str:
        return _JSON_TOKEN.sub(self._token, text) if is_json else self._pattern.sub(ERASED, text)

    def _token(self, token: re.Match[str]) -> str:
        if not token[0].startswith('"'):
            return f'"{ERASED}"' if token[0] in self.values else token[0]
        text, changes = self._pattern.subn(ERASED, json.loads(token[0]))
        return json.dumps(text) if changes else token[0]
