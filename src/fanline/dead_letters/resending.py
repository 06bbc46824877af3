"""The database's side of a replay: what to send next, sending it, and what became of it."""

from collections import deque
from collections.abc import Collection
from typing import NamedTuple

from fanline.dead_letters.actions import Action, Skipping, turn
from fanline.dead_letters.selection import (
    GIVE_NEW_ID,
    INBOX_ROW,
    IS_OPEN,
    NEEDS_NEW_ID,
    WAS_COUNTED,
    Selection,
)
from fanline.dead_letters.storing import BAD_VALUE
from fanline.postgres.database import Connection, hint_relay
from fanline.retry_state import REPLAY_HEADER
from fanline.text import one_line

_PAGE = 2000
_BATCH_BYTES = 16 * 1024 * 1024

_SUBSCRIBERS = """
    fanline.subscriptions wanted JOIN fanline.consumers ON name = wanted.consumer
    WHERE retired_at IS NULL
"""
_SUBSCRIPTIONS = f"SELECT name, event_type FROM {_SUBSCRIBERS}"
_CANDIDATES = f"""
    SELECT id, consumer, event_type, data_bytes, flaw, {NEEDS_NEW_ID}
    FROM fanline.dead_letters letter
    WHERE {{condition}} AND (replays > 0) = %(again)s AND id > %(after)s
    ORDER BY id LIMIT {_PAGE}
"""
# The change of state and the outbox row are one statement, so nothing is sent twice or dropped.
# A discarded event of another type gives up its inbox row, which would bar this one too.
_SEND = f"""
    WITH replayed AS (
        UPDATE fanline.dead_letters letter
        SET state = 'replayed', resolved_at = clock_timestamp(), replays = replays + 1,
            replay_id = %(action)s, action_ids = action_ids || %(action)s::bigint
        WHERE id = ANY(%(batch)b::bigint[]) AND {IS_OPEN} AND {WAS_COUNTED}
        RETURNING *
    ), freed AS (
        DELETE FROM fanline.inbox USING replayed
        WHERE (inbox.consumer, inbox.event_id) = (replayed.consumer, replayed.event_id)
          AND discarded AND inbox.event_type <> replayed.event_type
        RETURNING inbox.*
    ), withdrawn AS (
        INSERT INTO fanline.withdrawn (consumer, event_id, event_type)
        SELECT consumer, event_id, event_type FROM freed ON CONFLICT DO NOTHING
    ), queued AS (
        INSERT INTO fanline.outbox
            (event_id, event_type, occurred_at, target, vip, payload, headers)
        SELECT event_id, event_type, coalesce(occurred_at, first_dead_at), consumer, vip,
               convert_from(substring(body FROM data_from FOR data_bytes), 'UTF8')::json,
               jsonb_strip_nulls(jsonb_build_object(
                   '{REPLAY_HEADER}', replay_id::text,
                   'traceparent', CASE WHEN octet_length(headers ->> 'traceparent') <= 200
                                       THEN headers -> 'traceparent' END,
                   'tracestate', CASE WHEN octet_length(headers ->> 'tracestate') <= 512
                                      THEN headers -> 'tracestate' END))
        FROM replayed ORDER BY id
    )
    SELECT id FROM replayed
"""
# A letter that names no consumer went to all that subscribe, and each of them may fail.
_FATES = f"""
    SELECT id, fate FROM unnest(%(batch)b::bigint[]) AS id LEFT JOIN LATERAL (
        SELECT CASE
            WHEN (SELECT NOT discarded FROM {INBOX_ROW}) THEN 'done'
            WHEN state <> 'replayed' OR replay_id <> %(action)s THEN 'died'
            WHEN consumer IS NOT NULL THEN 'waiting'
            WHEN (SELECT count(*) > 0 FROM fanline.dead_letters WHERE event_id = letter.event_id
                  AND event_type = letter.event_type
                  AND state = 'open' AND opened_at > letter.resolved_at) THEN 'died'
            WHEN (SELECT count(*) = 0 FROM {_SUBSCRIBERS} AND event_type = letter.event_type
                  AND broadcast AND (SELECT true FROM fanline.inbox
                       WHERE consumer = name AND event_id = letter.event_id) IS NULL) THEN 'done'
            ELSE 'waiting'
        END AS fate
        FROM fanline.dead_letters letter WHERE letter.id = id.id OFFSET 0
    ) found ON true
    WHERE fate IS DISTINCT FROM 'waiting'
"""
_IDLE_CONSUMER = f"""
    SELECT name, paused_at IS NOT NULL OR (shed_until > now()) IS TRUE,
           breaker_open_until IS NOT NULL,
           EXISTS (SELECT FROM fanline.workers
                   WHERE consumer = name AND seen_at > now() - interval '5 seconds')
    FROM fanline.consumers WHERE name IN (
        SELECT name FROM fanline.dead_letters letter, {_SUBSCRIBERS}
          AND letter.id = ANY(%b::bigint[]) AND wanted.event_type = letter.event_type
          AND coalesce(letter.consumer, name) = name)
    ORDER BY name
"""
_RELAY_IS_IDLE = """
    SELECT WHERE NOT EXISTS (
        SELECT FROM fanline.event_log WHERE published_at > now() - interval '2 seconds')
    AND EXISTS (SELECT FROM fanline.outbox WHERE available_at < now() - interval '2 seconds')
"""


class _Candidate(NamedTuple):
    id: int
    consumer: str | None
    event_type: str | None
    data_bytes: int
    flaw: str | None
    needs_new_id: bool


class Resender:
    """Goes once through a selection, oldest first.

    Letters that have died after a replay before come last, so that a few hopeless ones do not
    halt every attempt at the others.
    """

    def __init__(
        self, db: Connection, selection: Selection, action: Action, result: Skipping
    ) -> None:
        self._db = db
        self._result = result
        self._action = action
        self._values = action.parameters(selection)
        self._query = _CANDIDATES.format(condition=selection.condition)
        self._rounds = deque([False, True])
        self._after = 0
        self._ready: deque[_Candidate] = deque()

    async def has_more(self) -> bool:
        while not self._ready and self._rounds:
            await self._read_page()
        return bool(self._ready)

    def take(self, limit: int) -> list[int]:
        batch: list[int] = []
        size = 0
        while self._ready and len(batch) < limit and size < _BATCH_BYTES:
            candidate = self._ready.popleft()
            batch.append(candidate.id)
            size += candidate.data_bytes
        return batch

    async def send(self, batch: list[int]) -> list[int]:
        """Returns those that it sent. Somebody else may have resolved the others."""
        db, values = self._db, self._values | {"batch": batch}
        try:
            async with turn(db):
                cursor = await db.execute(_SEND, values, prepare=False)
                sent = [letter_id for (letter_id,) in await cursor.fetchall()]
                await self._action.record(db, len(sent))
        except BAD_VALUE as error:
            if half := len(batch) // 2:
                return await self.send(batch[:half]) + await self.send(batch[half:])
            cause = one_line(error.diag.message_primary)
            self._result.skip(batch[0], f"The outbox refused it: {cause}. Edit it first.")
            return []
        await hint_relay(db)
        return sent

    async def fates(self, sent: Collection[int]) -> dict[int, str | None]:
        """Of those that no longer wait: 'done', 'died', or None for one that was purged."""
        values = {"batch": list(sent), "action": self._action.id}
        async with self._db.transaction():
            await self._db.execute("SET LOCAL jit = off; SET LOCAL enable_seqscan = off")
            cursor = await self._db.execute(_FATES, values, prepare=False, binary=True)
            return dict(await cursor.fetchall())

    async def obstacle(self, sent: Collection[int]) -> str | None:
        """What keeps these events from being handled at all."""
        cursor = await self._db.execute(_IDLE_CONSUMER, [list(sent)], prepare=False)
        for name, paused, breaker_open, has_worker in await cursor.fetchall():
            if not has_worker:
                return f"No worker of {name} is running (`fanline consume {name}`)."
            if paused:
                return f"The consumer {name} is paused (`fanline consumers list`)."
            if breaker_open:
                return f"The breaker of {name} is open (`fanline status`)."
        if (await self._db.execute(_RELAY_IS_IDLE, prepare=False)).rowcount:
            return "No relay is publishing (`fanline relay`)."
        return None

    async def _read_page(self) -> None:
        place = {"again": self._rounds[0], "after": self._after}
        cursor = await self._db.execute(self._query, self._values | place, prepare=False)
        candidates = list(map(_Candidate._make, await cursor.fetchall()))
        if len(candidates) == _PAGE:
            self._after = candidates[-1].id
        else:
            self._rounds.popleft()
            self._after = 0
        subscribed = set(await (await self._db.execute(_SUBSCRIPTIONS)).fetchall())
        subscribed |= {(None, event_type) for _, event_type in subscribed}
        for candidate in candidates:
            if candidate.flaw or candidate.data_bytes is None:
                why = "The body is no usable envelope. Mend it with `fanline dlq edit`."
                self._result.skip(candidate.id, why)
            elif candidate.needs_new_id:
                self._result.skip(candidate.id, GIVE_NEW_ID)
            elif (candidate.consumer, candidate.event_type) not in subscribed:
                # A worker would acknowledge it unhandled.
                who = f"consumer {candidate.consumer}" if candidate.consumer else "consumer"
                self._result.skip(
                    candidate.id,
                    f"No {who} subscribes to {candidate.event_type}. Add it to FANLINE_APP and "
                    "run `fanline topology declare`.",
                )
            else:
                self._ready.append(candidate)
