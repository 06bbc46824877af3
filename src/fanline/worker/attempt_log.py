"""Writes each failure to PostgreSQL, with when its event is due back."""

from collections import deque
from typing import Literal

import msgspec

from fanline.postgres.database import Connection

_MOST_UNWRITTEN = 20_000

# A lost row costs a needless resend at most, so it is not worth a flush to disk.
_RECORD = """
    WITH failed AS MATERIALIZED (
        SELECT * FROM json_to_recordset(%(rows)s::json) AS (
            event_id text, vip boolean, replay_id bigint, attempt integer, outcome text,
            error text, at float, next_try float, journey text)
    ), recorded AS (
        INSERT INTO fanline.attempts AS known
            (consumer, event_id, replay_id, attempt, outcome, first_at, last_at, next_try_at, error)
        SELECT DISTINCT ON (event_id, replay_id, attempt, outcome)
               %(consumer)s, event_id, replay_id, attempt, outcome, to_timestamp(at),
               to_timestamp(at), to_timestamp(next_try), error
        FROM failed ORDER BY event_id, replay_id, attempt, outcome, at DESC
        ON CONFLICT (consumer, event_id, replay_id, attempt, outcome) DO UPDATE
        SET times = known.times + 1, last_at = excluded.last_at,
            next_try_at = excluded.next_try_at, error = excluded.error
    ), awaited AS (
        INSERT INTO fanline.expected AS known (consumer, event_id, vip, due_at, journey)
        SELECT DISTINCT ON (event_id)
               %(consumer)s, event_id, vip, to_timestamp(coalesce(next_try, at)), journey
        FROM failed ORDER BY event_id, at DESC
        ON CONFLICT (consumer, event_id) DO UPDATE
        SET vip = excluded.vip, due_at = excluded.due_at, journey = excluded.journey
    )
    SELECT set_config('synchronous_commit', 'off', true)
"""


class Attempt(msgspec.Struct, gc=False):
    event_id: str
    vip: bool
    replay_id: int
    attempt: int
    outcome: Literal["retried", "parked", "dead"]
    error: str
    at: float
    next_try: float | None
    journey: str


class AttemptLog:
    """What fails while PostgreSQL is away is written when it is back."""

    def __init__(self, consumer: str) -> None:
        self._consumer = consumer
        self._unwritten: deque[Attempt] = deque(maxlen=_MOST_UNWRITTEN)

    @property
    def has_unwritten(self) -> bool:
        return bool(self._unwritten)

    def add(self, attempt: Attempt) -> None:
        self._unwritten.append(attempt)

    async def write(self, db: Connection) -> None:
        attempts = list(self._unwritten)
        self._unwritten.clear()
        rows = msgspec.json.encode(attempts).decode()
        try:
            await db.execute(_RECORD, {"consumer": self._consumer, "rows": rows})
        except BaseException:
            self._unwritten.extendleft(reversed(attempts))
            raise
