"""Writes events to the outbox, inside the caller's transaction."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypedDict, Unpack, cast
from uuid import UUID

import msgspec
from uuid_utils import uuid7

from fanline import causes, tracing
from fanline.durations import Duration, to_milliseconds
from fanline.errors import FanlineError, UsageError
from fanline.event import (
    MAX_ID_BYTES,
    MAX_KEY_BYTES,
    check_consumer_name,
    check_event_type,
    is_name,
)
from fanline.headers import checked
from fanline.payload import encode_payload, is_model
from fanline.postgres import drivers
from fanline.store import outbox

MAX_BATCH_BYTES = 256 * 1024 * 1024
# An undefined table, schema, column or function.
_UNDEFINED = ("42P01", "3F000", "42703", "42883")
_HEADERS = "%(headers)s::text::jsonb"
# The subquery has the causes parsed once, and not for each row.
_OWN_HEADERS = f"""coalesce({_HEADERS} - '{causes.AMONG_HEADER}' || nullif(
    jsonb_build_object('{causes.CAUSE_HEADER}', (SELECT %(causes)s::text::jsonb) -> event.id),
    jsonb_build_object('{causes.CAUSE_HEADER}', NULL)), {_HEADERS})"""


class Options(TypedDict, total=False):
    """What every form of `emit` takes. `emit` explains them."""

    target: str | None
    vip: bool
    delay: Duration
    headers: Mapping[str, str] | None
    key: str | None


def emit(
    conn: object,
    event_type: str,
    data: object,
    *,
    event_id: str | UUID | None = None,
    timer: str | None = None,
    max_delay: Duration | None = None,
    **options: Unpack[Options],
) -> str:
    """Adds an event to the open transaction of `conn`, and returns its id.

    conn: of psycopg, psycopg2, SQLAlchemy or Django.
    event_id: emitting one id twice has the effect of once. By default a new UUIDv7.
    target: the only consumer to receive it. By default all that handle its type.
    vip: take the lane that overtakes a backlog.
    delay: hold it back this long.
    headers: texts that travel with it, and that its handlers get as `event.headers`.
    key: an ordered consumer gets one key's events in commit order. It is locked until the commit.
    timer: a name by which to cancel it. It replaces the pending event of that name.
    max_delay: the longest that replacing can put the timer off.
    """
    ids = None if event_id is None else [event_id]
    [id_], insert, values = _prepare(event_type, [data], ids, None, timer, max_delay, **options)
    _execute(conn, insert, values)
    return id_


async def emit_async(
    conn: object,
    event_type: str,
    data: object,
    *,
    event_id: str | UUID | None = None,
    timer: str | None = None,
    max_delay: Duration | None = None,
    **options: Unpack[Options],
) -> str:
    """`emit` for psycopg's AsyncConnection, asyncpg, and asynchronous SQLAlchemy."""
    ids = None if event_id is None else [event_id]
    [id_], insert, values = _prepare(event_type, [data], ids, None, timer, max_delay, **options)
    await _execute_async(conn, insert, values)
    return id_


def emit_many(
    conn: object,
    event_type: str,
    data: Iterable[object],
    *,
    event_ids: Iterable[str | UUID] | None = None,
    keys: Iterable[str | None] | None = None,
    **options: Unpack[Options],
) -> list[str]:
    """`emit` for each item of `data`, in one statement. `keys` has a key for each."""
    ids, insert, values = _prepare(event_type, data, event_ids, keys, None, None, **options)
    _execute(conn, insert, values)
    return ids


async def emit_many_async(
    conn: object,
    event_type: str,
    data: Iterable[object],
    *,
    event_ids: Iterable[str | UUID] | None = None,
    keys: Iterable[str | None] | None = None,
    **options: Unpack[Options],
) -> list[str]:
    """`emit_many` for an asynchronous connection."""
    ids, insert, values = _prepare(event_type, data, event_ids, keys, None, None, **options)
    await _execute_async(conn, insert, values)
    return ids


def cancel(conn: object, timer: str) -> bool:
    """Cancels a timer in the open transaction. True if its event was pending, and so never runs."""
    return bool(_execute(conn, outbox.CANCEL, {"timer": _checked_name("timer", timer)})[0][0])


async def cancel_async(conn: object, timer: str) -> bool:
    """`cancel` for an asynchronous connection."""
    rows = await _execute_async(conn, outbox.CANCEL, {"timer": _checked_name("timer", timer)})
    return bool(rows[0][0])


def _prepare(
    event_type: str,
    data: Iterable[object],
    event_ids: Iterable[str | UUID] | None,
    keys: Iterable[str | None] | None,
    timer: str | None,
    max_delay: Duration | None,
    /,
    *,
    target: str | None = None,
    vip: bool = False,
    delay: Duration = 0,
    headers: Mapping[str, str] | None = None,
    key: str | None = None,
    **unknown: object,
) -> tuple[list[str], str, drivers.Parameters]:
    """Checks all before any SQL runs, so that a refusal leaves the transaction usable."""
    if unknown:
        raise TypeError(f"This form of `emit` has no option {next(iter(unknown))!r}.")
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
    sent = ({} if headers is None else checked(headers)) | tracing.current_headers()
    caused_by: dict[str, str] = {}
    if call := causes.current_call.get():
        caused_by = {id_: call.follow_ups[id_] for id_ in ids if id_ in call.follow_ups}
        if len(caused_by) == len(ids) and len(certain := set(caused_by.values())) == 1:
            sent[causes.CAUSE_HEADER], caused_by = certain.pop(), {}
        else:
            sent |= call.headers
    values: dict[str, object] = {
        "type": event_type,
        "target": target,
        "vip": bool(vip),
        "delay": to_milliseconds(delay),
        "headers": msgspec.json.encode(sent).decode() if sent else None,
    }
    if key is None and keys is None and timer is None and max_delay is None:
        if len(ids) == 1:
            return ids, outbox.INSERT_ONE, values | {"id": ids[0], "payload": payloads[0]}
        values |= {"ids": ids, "payloads": payloads}
        return ids, *_with_causes(outbox.INSERT, values, caused_by)
    values |= _timer(timer, max_delay)
    rows = list(zip(ids, payloads, _keys(key, keys, len(ids)), strict=True))
    if len(rows) == 1:
        values.update(zip(("id", "payload", "key"), rows[0], strict=True))
        return ids, outbox.INSERT_ONE_WITH_KEY, values
    rows.sort(key=lambda row: row[2] or "")
    values |= {name: [row[n] for row in rows] for n, name in enumerate(("ids", "payloads", "keys"))}
    return ids, *_with_causes(outbox.INSERT_WITH_KEYS, values, caused_by)


def _with_causes(
    insert: str, values: dict[str, object], caused_by: dict[str, str]
) -> tuple[str, drivers.Parameters]:
    """For a statement whose events have different causes."""
    if not caused_by:
        return insert, values
    causes_json = msgspec.json.encode(caused_by).decode()
    return insert.replace(_HEADERS, _OWN_HEADERS), values | {"causes": causes_json}


def _keys(key: str | None, keys: Iterable[str | None] | None, events: int) -> list[str | None]:
    if isinstance(keys, str) or (key is not None and keys is not None):
        raise UsageError("Give either key= for all the events, or keys= with a list of one each.")
    each = [key] * events if keys is None else list(keys)
    if len(each) != events:
        raise UsageError(f"{events} events came with {len(each)} keys. Give one each.")
    return [None if given is None else _checked_name("key", given) for given in each]


def _timer(timer: str | None, max_delay: Duration | None) -> dict[str, object]:
    if timer is None and max_delay is not None:
        raise UsageError("max_delay= bounds how long a timer is put off. Name one with timer=.")
    return {
        "timer": None if timer is None else _checked_name("timer", timer),
        "max_delay": None if max_delay is None else to_milliseconds(max_delay),
    }


def _checked_name(what: str, given: object) -> str:
    name = str(given) if isinstance(given, UUID) else given
    if not is_name(name, MAX_KEY_BYTES):
        raise UsageError(
            f"{given!r:.80} cannot be a {what}. Use text of 1 to {MAX_KEY_BYTES} bytes without "
            'NUL, such as f"order:{order.id}", or a digest of a longer one.'
        )
    return str.__str__(cast(str, name))


def _execute(conn: object, statement: str, parameters: drivers.Parameters) -> drivers.Rows:
    with _explaining_a_missing_schema():
        return drivers.execute(conn, statement, parameters)


async def _execute_async(
    conn: object, statement: str, parameters: drivers.Parameters
) -> drivers.Rows:
    with _explaining_a_missing_schema():
        return await drivers.execute_async(conn, statement, parameters)


@contextmanager
def _explaining_a_missing_schema() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        from fanline.postgres.driver_errors import as_psycopg

        if (cause := as_psycopg(error)) and cause.sqlstate in _UNDEFINED:
            raise FanlineError(
                "This database has no outbox, or an older one. Point FANLINE_DATABASE_URL at it, "
                "and run `fanline migrate`."
            ) from error
        raise
