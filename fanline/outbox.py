"""Writes events to the outbox, inside the caller's transaction."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any
from uuid import UUID

from uuid_utils import uuid7

from fanline.consumer import check_consumer_name, check_event_type
from fanline.durations import Duration, to_milliseconds
from fanline.errors import UsageError
from fanline.event import MAX_ID_BYTES, is_name
from fanline.payload import encode_payload

if TYPE_CHECKING:
    from psycopg import AsyncConnection, Connection

_INSERT = """
    INSERT INTO fanline.outbox (event_id, event_type, payload, target, vip, available_at)
    SELECT event.id, %s, event.payload::json, %s, %s,
           clock_timestamp() + %s * interval '1 millisecond'
    FROM unnest(%b::text[], %b::text[]) AS event (id, payload)
"""


def emit(
    conn: "Connection[Any]",
    event_type: str,
    data: object,
    *,
    event_id: str | UUID | None = None,
    target: str | None = None,
    vip: bool = False,
    delay: Duration = 0,
) -> str:
    """Adds an event to the open transaction of `conn`, and returns its id.

    event_id: emitting one id twice has the effect of once. By default a new UUIDv7.
    target: the only consumer to receive it. By default all that handle its type.
    vip: take the lane that overtakes a backlog.
    delay: hold it back this long.
    """
    ids = None if event_id is None else [event_id]
    return emit_many(conn, event_type, [data], event_ids=ids, target=target, vip=vip, delay=delay)[
        0
    ]


async def emit_async(
    conn: "AsyncConnection[Any]",
    event_type: str,
    data: object,
    *,
    event_id: str | UUID | None = None,
    target: str | None = None,
    vip: bool = False,
    delay: Duration = 0,
) -> str:
    """`emit` for an asynchronous connection."""
    ids = None if event_id is None else [event_id]
    emitted = await emit_many_async(
        conn, event_type, [data], event_ids=ids, target=target, vip=vip, delay=delay
    )
    return emitted[0]


def emit_many(
    conn: "Connection[Any]",
    event_type: str,
    data: Iterable[object],
    *,
    event_ids: Iterable[str | UUID] | None = None,
    target: str | None = None,
    vip: bool = False,
    delay: Duration = 0,
) -> list[str]:
    """`emit` for each item of `data`, in one statement."""
    ids, parameters = _prepare(event_type, data, event_ids, target, vip, delay)
    _require_transaction(conn, asynchronous=False)
    conn.execute(_INSERT, parameters)
    return ids


async def emit_many_async(
    conn: "AsyncConnection[Any]",
    event_type: str,
    data: Iterable[object],
    *,
    event_ids: Iterable[str | UUID] | None = None,
    target: str | None = None,
    vip: bool = False,
    delay: Duration = 0,
) -> list[str]:
    """`emit_many` for an asynchronous connection."""
    ids, parameters = _prepare(event_type, data, event_ids, target, vip, delay)
    _require_transaction(conn, asynchronous=True)
    await conn.execute(_INSERT, parameters)
    return ids


def _prepare(
    event_type: str,
    data: Iterable[object],
    event_ids: Iterable[str | UUID] | None,
    target: str | None,
    vip: bool,
    delay: Duration,
) -> tuple[list[str], tuple[object, ...]]:
    """Checks all before any SQL runs, so that a refusal leaves the transaction usable."""
    check_event_type(event_type)
    if target is not None:
        check_consumer_name(target)
    payloads = [encode_payload(item).decode() for item in data]
    if event_ids is None:
        ids = [str(uuid7()) for _ in payloads]
    else:
        ids = [str(given) if isinstance(given, UUID) else given for given in event_ids]
        if not all(is_name(event_id, MAX_ID_BYTES) for event_id in ids):
            raise UsageError(f"An event id must be text of 1 to {MAX_ID_BYTES} bytes, without NUL.")
        if len(ids) != len(payloads):
            raise UsageError(f"{len(payloads)} events came with {len(ids)} ids. Give one each.")
    return ids, (event_type, target, vip, to_milliseconds(delay), ids, payloads)


def _require_transaction(conn: Any, *, asynchronous: bool) -> None:
    import psycopg

    if not isinstance(conn, psycopg.AsyncConnection if asynchronous else psycopg.Connection):
        raise UsageError(
            f"Cannot emit on a {type(conn).__name__}. Use `emit` with a psycopg Connection, or "
            "`await emit_async` with an AsyncConnection."
        )
    if conn.autocommit and conn.info.transaction_status == psycopg.pq.TransactionStatus.IDLE:
        raise UsageError(
            "No transaction is open, so the event would not commit together with your rows. "
            "Emit inside `with conn.transaction():`."
        )
