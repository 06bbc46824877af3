"""Writes events to the outbox, inside the caller's transaction."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from uuid import UUID

import msgspec
from uuid_utils import uuid7

from fanline import tracing
from fanline.durations import Duration, to_milliseconds
from fanline.errors import FanlineError, UsageError
from fanline.event import MAX_ID_BYTES, check_consumer_name, check_event_type, is_name
from fanline.headers import checked
from fanline.payload import encode_payload, is_model
from fanline.postgres import drivers
from fanline.store import outbox

MAX_BATCH_BYTES = 256 * 1024 * 1024
_UNDEFINED_TABLE = "42P01"


def emit(
    conn: object,
    event_type: str,
    data: object,
    *,
    event_id: str | UUID | None = None,
    target: str | None = None,
    vip: bool = False,
    delay: Duration = 0,
    headers: Mapping[str, str] | None = None,
) -> str:
    """Adds an event to the open transaction of `conn`, and returns its id.

    conn: of psycopg, psycopg2, SQLAlchemy or Django.
    event_id: emitting one id twice has the effect of once. By default a new UUIDv7.
    target: the only consumer to receive it. By default all that handle its type.
    vip: take the lane that overtakes a backlog.
    delay: hold it back this long.
    headers: texts that travel with it, and that its handlers get as `event.headers`.
    """
    ids = None if event_id is None else [event_id]
    [id_] = emit_many(
        conn,
        event_type,
        [data],
        event_ids=ids,
        target=target,
        vip=vip,
        delay=delay,
        headers=headers,
    )
    return id_


async def emit_async(
    conn: object,
    event_type: str,
    data: object,
    *,
    event_id: str | UUID | None = None,
    target: str | None = None,
    vip: bool = False,
    delay: Duration = 0,
    headers: Mapping[str, str] | None = None,
) -> str:
    """`emit` for psycopg's AsyncConnection, asyncpg, and asynchronous SQLAlchemy."""
    ids = None if event_id is None else [event_id]
    emitted = await emit_many_async(
        conn,
        event_type,
        [data],
        event_ids=ids,
        target=target,
        vip=vip,
        delay=delay,
        headers=headers,
    )
    return emitted[0]


def emit_many(
    conn: object,
    event_type: str,
    data: Iterable[object],
    *,
    event_ids: Iterable[str | UUID] | None = None,
    target: str | None = None,
    vip: bool = False,
    delay: Duration = 0,
    headers: Mapping[str, str] | None = None,
) -> list[str]:
    """`emit` for each item of `data`, in one statement."""
    ids, parameters = _prepare(event_type, data, event_ids, target, vip, delay, headers)
    with _explaining_a_missing_schema():
        drivers.execute(conn, outbox.INSERT, parameters)
    return ids


async def emit_many_async(
    conn: object,
    event_type: str,
    data: Iterable[object],
    *,
    event_ids: Iterable[str | UUID] | None = None,
    target: str | None = None,
    vip: bool = False,
    delay: Duration = 0,
    headers: Mapping[str, str] | None = None,
) -> list[str]:
    """`emit_many` for an asynchronous connection."""
    ids, parameters = _prepare(event_type, data, event_ids, target, vip, delay, headers)
    with _explaining_a_missing_schema():
        await drivers.execute_async(conn, outbox.INSERT, parameters)
    return ids


def _prepare(
    event_type: str,
    data: Iterable[object],
    event_ids: Iterable[str | UUID] | None,
    target: str | None,
    vip: bool,
    delay: Duration,
    headers: Mapping[str, str] | None,
) -> tuple[list[str], drivers.Parameters]:
    """Checks all before any SQL runs, so that a refusal leaves the transaction usable."""
    check_event_type(event_type)
    if target is not None:
        check_consumer_name(target)
    if isinstance(data, str | bytes | Mapping) or is_model(data) or isinstance(event_ids, str):
        raise UsageError("`emit_many` takes a list of data, and a list of ids. For one use `emit`.")
    payloads, size = [], 0
    for payload in map(encode_payload, data):
        if (size := size + len(payload)) > MAX_BATCH_BYTES:
            raise UsageError(
                f"The events' data is above {MAX_BATCH_BYTES:,} bytes as JSON. Emit it in parts."
            )
        payloads.append(payload.decode())
    if event_ids is None:
        ids = [str(uuid7()) for _ in payloads]
    else:
        ids = [str(given) if isinstance(given, UUID) else given for given in event_ids]
        if not all(is_name(event_id, MAX_ID_BYTES) for event_id in ids):
            raise UsageError(f"An event id must be text of 1 to {MAX_ID_BYTES} bytes, without NUL.")
        if len(ids) != len(payloads):
            raise UsageError(f"{len(payloads)} events came with {len(ids)} ids. Give one each.")
    options = {"target": target, "vip": bool(vip), "delay": to_milliseconds(delay)}
    sent = ({} if headers is None else checked(headers)) | tracing.current_headers()
    options["headers"] = msgspec.json.encode(sent).decode() if sent else None
    return ids, {"type": event_type, "ids": ids, "payloads": payloads, **options}


@contextmanager
def _explaining_a_missing_schema() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        from fanline.postgres.driver_errors import as_psycopg

        if (cause := as_psycopg(error)) and cause.sqlstate == _UNDEFINED_TABLE:
            raise FanlineError(
                "This database has no outbox. Point FANLINE_DATABASE_URL at it, and run "
                "`fanline migrate`."
            ) from error
        raise
