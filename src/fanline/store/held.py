"""The writer of `held`: messages that a worker acknowledged unhandled, to keep its lane moving."""

from collections.abc import Iterable, Sequence
from typing import Any

from fanline.postgres.database import Connection
from fanline.postgres.queries import BY_INDEX, fetch
from fanline.retry_state import RETRY_STATE_HEADER
from fanline.store import expected

DROP_CONSUMER = "DELETE FROM fanline.held WHERE consumer = %(name)s"
DROP_TYPE = f"{DROP_CONSUMER} AND event_type = %(type)s"

_ADD = """
    INSERT INTO fanline.held (consumer, event_id, event_type, vip, headers, body)
    SELECT %s, * FROM unnest(
        %b::text[], %b::text[], %b::boolean[], %b::text[]::json[], %b::bytea[])
    ON CONFLICT DO NOTHING
"""
# The timeout frees the rows of a frozen worker.
_BEGIN_RELEASE = f"{BY_INDEX}; SET LOCAL idle_in_transaction_session_timeout = '45s'"
_RELEASE = f"""
    WITH oldest AS (
        SELECT place, sum(size) OVER (ORDER BY vip DESC, id) - size AS bytes_before
        FROM unnest(%(types)s::text[]) AS of_type, (VALUES (true), (false)) AS lane (is_vip),
        LATERAL (
            SELECT ctid AS place, id, vip, octet_length(body) AS size FROM fanline.held
            WHERE consumer = %(name)s AND event_type = of_type AND vip = is_vip
            ORDER BY id LIMIT %(limit)s FOR UPDATE SKIP LOCKED
        ) locked
        ORDER BY vip DESC, id LIMIT %(limit)s
    ), released AS (
        DELETE FROM fanline.held
        WHERE ctid = ANY(ARRAY(SELECT place FROM oldest WHERE bytes_before < %(bytes)s))
        RETURNING *
    ), due AS (
        SELECT DISTINCT ON (event_id) event_id, vip, now(), headers ->> '{RETRY_STATE_HEADER}'
        FROM released ORDER BY event_id
    ), awaited AS ({expected.SET_DUE})
    SELECT vip, headers, body FROM released ORDER BY id
"""


async def add(
    db: Connection, consumer: str, rows: Sequence[tuple[str, str, bool, str, bytes]]
) -> None:
    """A row is the event's id, its type, whether it is vip, its headers as JSON, and its body."""
    await db.execute(_ADD, [consumer, *map(list, zip(*rows, strict=True))])


async def release(
    db: Connection, consumer: str, types: Iterable[str], limit: int, size: int
) -> list[tuple[bool, dict[str, Any], bytes]]:
    """Removes and returns the oldest. Call it in a transaction, and publish them before its end."""
    await db.execute(_BEGIN_RELEASE, prepare=False)
    where = {"name": consumer, "types": list(types), "limit": limit, "bytes": size}
    return await fetch(db, _RELEASE, where, binary=True)
