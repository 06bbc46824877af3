"""The two statements of a send: the check before it and the record after it.

Sends that run at the same time share them, so a busy worker makes no round trip per send.
"""

from dataclasses import dataclass
from datetime import datetime

import msgspec

from consumers.push.coalescing import Coalescer
from consumers.push.consent import OBJECTION
from consumers.push.notification import Notification
from fanline.database import Pool

MAX_TEXT_CHARACTERS = 4096

# One JSON document, which decodes several times faster than rows. A delivery that is settled
# or purged is not in it.
_CHECK = f"""
    SELECT coalesce(json_agg(checked), '[]')::text FROM (
        SELECT pair.post_id, pair.device_id, objection,
               CASE WHEN objection IS NULL THEN to_json(notification) END AS notification
        FROM unnest(%(posts)b::bigint[], %(devices)b::bigint[]) AS wanted (post_id, device_id)
        CROSS JOIN LATERAL (
            SELECT * FROM fanline.push_deliveries
            WHERE (post_id, device_id) = (wanted.post_id, wanted.device_id) AND state = 'pending'
            OFFSET 0
        ) pair
        LEFT JOIN LATERAL (SELECT * FROM fanline.posts WHERE id = pair.post_id OFFSET 0) post
            ON true
        LEFT JOIN LATERAL (SELECT * FROM fanline.devices WHERE id = pair.device_id OFFSET 0) device
            ON true
        CROSS JOIN LATERAL (
            SELECT pair.post_id, pair.device_id, pair.user_id, pair.author_id,
                   -- A zone's offset can have seconds in it, which RFC 3339 has no room for.
                   to_char(post.created_at AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.US"Z"')
                       AS created_at,
                   CASE WHEN length(post.body) <= {MAX_TEXT_CHARACTERS} THEN post.body
                        ELSE left(post.body, {MAX_TEXT_CHARACTERS - 1}) || '…' END AS text,
                   device.provider, device.address, device.options, now() AS checked_at,
                   date_part('epoch', now() - pair.planned_at) AS waited,
                   ceil(%(max_age)s - date_part(
                       'epoch', now() - least(post.created_at, pair.planned_at)
                   ))::bigint AS lifetime
        ) notification
        CROSS JOIN LATERAL (
            SELECT coalesce({OBJECTION}, CASE
                WHEN post.id IS NULL OR post.deleted_at IS NOT NULL THEN 'post deleted'
                WHEN device.id IS NULL THEN 'device deleted'
                WHEN device.disabled_at IS NOT NULL THEN 'device gone'
                WHEN notification.lifetime <= 0 THEN 'too old'
                WHEN (SELECT true FROM fanline.follows
                      WHERE followee_id = pair.author_id AND follower_id = pair.user_id) IS NULL
                    THEN 'unfollowed'
            END) AS objection
            OFFSET 0
        ) verdict
    ) checked
"""

# One statement, so a delivery is counted if and only if this is what marks it as sent.
_RECORD = """
    WITH result AS (
        SELECT * FROM unnest(%b::bigint[], %b::bigint[], %b::text[])
                      AS result (post_id, device_id, reason)
    ), purged AS (
        -- Planned beside an erasure, and so perhaps missed by its purge.
        DELETE FROM fanline.push_deliveries d USING result
        WHERE (d.post_id, d.device_id) = (result.post_id, result.device_id)
          AND result.reason = 'erased'
    ), settled AS (
        UPDATE fanline.push_deliveries d
        SET state = CASE WHEN result.reason IS NULL THEN 'sent' ELSE 'skipped' END,
            reason = result.reason, settled_at = now()
        FROM result
        WHERE (d.post_id, d.device_id) = (result.post_id, result.device_id) AND d.state <> 'sent'
          AND result.reason IS DISTINCT FROM 'erased'
        RETURNING d.author_id, d.state
    )
    INSERT INTO fanline.outbox (event_type, payload, target)
    SELECT 'push.sent', json_build_object('author_id', author_id::text, 'count', count(*)),
           'analytics'
    FROM settled
    WHERE state = 'sent'
      AND EXISTS (SELECT FROM fanline.consumers WHERE name = 'analytics' AND retired_at IS NULL)
    GROUP BY author_id
"""
_DISABLE = "SELECT fanline.disable_devices(%b::bigint[], %b::text[], %b::timestamptz[])"


class Checked(msgspec.Struct, frozen=True, gc=False):
    """Has either an objection or a notification."""

    post_id: int
    device_id: int
    objection: str | None
    notification: Notification | None


@dataclass(frozen=True, slots=True)
class Settled:
    post_id: int
    device_id: int
    skipped_because: str | None = None


@dataclass(frozen=True)
class GoneDevice:
    device_id: int
    reason: str
    since: datetime


_decode_checked = msgspec.json.Decoder(list[Checked]).decode


class Ledger:
    """Its statements are unprepared: a plan made on empty tables would scan them for ever."""

    def __init__(self, pool: Pool, max_age: float) -> None:
        self._pool = pool
        self._max_age = max_age
        self.check = Coalescer(self._check)
        self.record = Coalescer(self._record)
        self.disable = Coalescer(self._disable)

    async def aclose(self) -> None:
        for coalescer in (self.check, self.record, self.disable):
            await coalescer.aclose()

    async def _check(self, keys: list[tuple[int, int]]) -> list[Checked | None]:
        wanted = {
            "posts": [post_id for post_id, _ in keys],
            "devices": [device_id for _, device_id in keys],
            "max_age": self._max_age,
        }
        async with self._pool.connection() as db:
            cursor = await db.execute(_CHECK, wanted, prepare=False)
            ((document,),) = await cursor.fetchall()
        found = {(row.post_id, row.device_id): row for row in _decode_checked(document)}
        return [found.get(key) for key in keys]

    async def _record(self, results: list[Settled]) -> list[None]:
        columns = (
            [result.post_id for result in results],
            [result.device_id for result in results],
            [result.skipped_because for result in results],
        )
        async with self._pool.connection() as db:
            await db.execute(_RECORD, columns, prepare=False)
        return [None] * len(results)

    async def _disable(self, devices: list[GoneDevice]) -> list[None]:
        columns = (
            [device.device_id for device in devices],
            [device.reason for device in devices],
            [device.since for device in devices],
        )
        async with self._pool.connection() as db:
            await db.execute(_DISABLE, columns)
        return [None] * len(devices)
