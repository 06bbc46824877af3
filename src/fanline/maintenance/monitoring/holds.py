"""What the held events wait for: which keys are held and by what, and which limits bind."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from fanline.postgres.database import Connection
from fanline.postgres.queries import fetch
from fanline.store.dead_letters import IS_OPEN

HELD_FOR = {
    None: "room in a worker",
    "rate": "its handler's rate",
    "max_running": "its handler's max_running",
    "retry_after": "the wait that the other side asked for",
}
"""By the `reason` of a gate that is not a key's."""

_TOTALS = """
    SELECT consumer, sum(events)::bigint,
           coalesce(sum(events) FILTER (WHERE reason IS NOT NULL), 0)::bigint,
           count(DISTINCT value) FILTER (WHERE blocker IS NOT NULL)
    FROM fanline.gates WHERE events > 0 GROUP BY consumer
"""
# A key has a gate for each handler that has events behind it.
_KEYS = f"""
    SELECT held.*, extract(epoch FROM now() - since)::float, letter.id, retry.due_at, CASE
        WHEN letter.id IS NOT NULL THEN 'dead' WHEN retry.due_at IS NOT NULL THEN 'retrying'
        WHEN EXISTS (SELECT FROM fanline.event_log log WHERE event_id = blocker
                     AND fanline.awaits_rewind(held.consumer, log)) THEN 'rewinding'
        WHEN EXISTS (SELECT FROM fanline.held line JOIN fanline.gates ON gates.id = gate
                     WHERE line.consumer = held.consumer AND event_id = blocker AND NOT for_key
                     AND taken_by IS NULL AND reason IS NOT NULL) THEN 'limited'
        ELSE 'waiting' END
    FROM (
        SELECT consumer, value, sum(events)::bigint, min(since) AS since,
               (array_agg(blocker ORDER BY since) FILTER (WHERE blocker IS NOT NULL))[1] AS blocker
        FROM fanline.gates
        WHERE for_key AND events > 0 AND consumer = %(name)s AND value = coalesce(%(key)s, value)
        GROUP BY consumer, value HAVING count(blocker) > 0 ORDER BY since, value LIMIT %(limit)s
    ) held
    LEFT JOIN LATERAL (
        SELECT id FROM fanline.dead_letters letter
        WHERE event_id = blocker AND coalesce(consumer = held.consumer, true) AND {IS_OPEN} LIMIT 1
    ) letter ON true
    LEFT JOIN LATERAL (
        SELECT due_at FROM fanline.expected WHERE consumer = held.consumer AND event_id = blocker
        AND due_at > now() UNION ALL
        SELECT available_at FROM fanline.outbox WHERE key = value AND event_id = blocker
        AND target = held.consumer AND available_at > now() LIMIT 1
    ) retry ON true
    ORDER BY since, value
"""
_LINES = """
    SELECT value, events, reason, since, CASE WHEN paused_until > now() THEN paused_until END,
           (SELECT count(*) FROM fanline.held WHERE gate = gates.id AND taken_by IS NOT NULL)
    FROM fanline.gates WHERE consumer = %s AND handler = %s AND NOT for_key
      AND (events > 0 OR paused_until > now() OR id IN (
          SELECT gate FROM fanline.held WHERE taken_by IS NOT NULL))
    ORDER BY events DESC, value LIMIT %s
"""


@dataclass(frozen=True)
class Totals:
    held: int
    """Events that wait in PostgreSQL: for their key, for a limit, or for room in a worker."""
    blocked: int
    """Those of them for which more workers would do nothing."""
    keys_held: int


@dataclass(frozen=True)
class HeldKey:
    consumer: str
    key: str
    events: int
    """How many wait behind the blocker."""
    since: datetime
    blocker: str
    """The id of the key's first unfinished event."""
    seconds: float
    letter: int | None
    next_try_at: datetime | None
    blocker_state: Literal["dead", "retrying", "rewinding", "limited", "waiting"]

    @property
    def why(self) -> str:
        match self.blocker_state:
            case "dead":
                return f"is dead (letter {self.letter}): replay or discard it"
            case "retrying" if self.next_try_at:
                return f"has failed, and is retried at {self.next_try_at:%Y-%m-%d %H:%M:%S %Z}"
            case "limited":
                return "waits for a limit: see `fanline limits list`"
            case "rewinding":
                return "waits for a rewind: if that was interrupted, run it again"
        return "is queued or running"


@dataclass(frozen=True)
class Line:
    """The events of one value of `per`."""

    per: str
    waiting: int
    held_by: Literal["rate", "max_running", "retry_after"] | None
    since: datetime
    paused_until: datetime | None
    running: int


async def totals(db: Connection) -> dict[str, Totals]:
    return {name: Totals(*counts) for name, *counts in await fetch(db, _TOTALS, prepare=False)}


async def held_keys(
    db: Connection, consumer: str, *, key: str | None = None, limit: int = 10
) -> list[HeldKey]:
    """Those that have been held longest come first."""
    where = {"name": consumer, "key": key, "limit": limit}
    return [HeldKey(*row) for row in await fetch(db, _KEYS, where, prepare=False)]


async def lines(db: Connection, consumer: str, handler: str, limit: int) -> list[Line]:
    """The longest first."""
    return [
        Line(*row) for row in await fetch(db, _LINES, [consumer, handler, limit], prepare=False)
    ]
