"""Runs one statement on whatever connection a user has, without importing its library.

Statements are written for psycopg 3, with `%(name)s` or `%(name)b`, and respelled for the others.
"""

import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeVar

from fanline.errors import UsageError

Parameters = Mapping[str, object]
Rows = Sequence[Sequence[Any]]
_Driver = TypeVar("_Driver")

_PLACEHOLDER = re.compile(r"%\((\w+)\)[sb]")
_PLAIN_CONNECTIONS = (
    "a psycopg or psycopg2 connection or cursor, a SQLAlchemy Session or Connection, or "
    "`django.db.connection`"
)
_ASYNC_CONNECTIONS = (
    "a psycopg AsyncConnection or cursor, an asyncpg connection, or a SQLAlchemy AsyncSession or "
    "AsyncConnection"
)


def execute(conn: Any, statement: str, parameters: Parameters) -> Rows:
    """Refuses to run outside a transaction."""
    return _driver_for(conn, _PLAIN)(conn, statement, parameters)


async def execute_async(conn: Any, statement: str, parameters: Parameters) -> Rows:
    return await _driver_for(conn, _ASYNC)(conn, statement, parameters)


def _psycopg(given: Any, statement: str, parameters: Parameters) -> Any:
    import psycopg

    _require(_is_in_transaction(given.connection), "with conn.transaction():")
    # A cursor of our own, whatever factories the connection has.
    with psycopg.Cursor(given.connection, row_factory=psycopg.rows.tuple_row) as cursor:
        cursor.execute(statement.encode(), parameters)
        return [] if cursor.rownumber is None else cursor.fetchall()


async def _psycopg_async(given: Any, statement: str, parameters: Parameters) -> Any:
    import psycopg

    _require(_is_in_transaction(given.connection), "async with conn.transaction():")
    cursor = psycopg.AsyncCursor(given.connection, row_factory=psycopg.rows.tuple_row)
    await cursor.execute(statement.encode(), parameters)
    return [] if cursor.rownumber is None else await cursor.fetchall()


def _psycopg2(given: Any, statement: str, parameters: Parameters) -> Any:
    from psycopg2.extensions import cursor as tuple_cursor

    conn = getattr(given, "connection", given)
    # Its `with conn:` suspends autocommit, but begins only with the block's first statement.
    if not _is_in_transaction(conn):
        _on_cursor(conn.cursor(), "SELECT", {})
    _require(_is_in_transaction(conn), "with conn:")
    return _on_cursor(conn.cursor(cursor_factory=tuple_cursor), statement, parameters)


def _django(given: Any, statement: str, parameters: Parameters) -> Any:
    conn = getattr(given, "db", given)
    _require_postgresql(conn.vendor)
    _require(not conn.get_autocommit(), "with transaction.atomic():")
    return _on_cursor(conn.cursor(), statement, parameters)


async def _asyncpg(conn: Any, statement: str, parameters: Parameters) -> Any:
    _require(conn.is_in_transaction(), "async with conn.transaction():")
    names = list(parameters)
    numbered = _PLACEHOLDER.sub(lambda found: f"${names.index(found[1]) + 1}", statement)
    return await conn.fetch(numbered, *parameters.values())


def _sqlalchemy(given: Any, statement: str, parameters: Parameters) -> Any:
    import sqlalchemy

    conn = given if isinstance(given, sqlalchemy.Connection) else given.connection()
    _require_postgresql(conn.dialect.name)
    if getattr(conn.connection.dbapi_connection, "autocommit", False):
        raise UsageError(
            "No transaction is open, because SQLAlchemy's isolation level is AUTOCOMMIT. Use an "
            "engine or connection with another level."
        )
    result = conn.execute(sqlalchemy.text(_PLACEHOLDER.sub(r"(:\1)", statement)), parameters)
    return result.all() if result.returns_rows else []


async def _sqlalchemy_async(given: Any, statement: str, parameters: Parameters) -> Any:
    conn = given() if callable(given) else given  # A scoped session is a registry of sessions.
    return await conn.run_sync(_sqlalchemy, statement, parameters)


def _on_cursor(cursor: Any, statement: str, parameters: Parameters) -> Any:
    with cursor:
        cursor.execute(_PLACEHOLDER.sub(r"%(\1)s", statement), parameters or None)
        return cursor.fetchall() if cursor.description is not None else []


def _is_in_transaction(conn: Any) -> bool:
    idle = 0  # libpq's PQTRANS_IDLE
    return not conn.autocommit or conn.info.transaction_status != idle


def _require(in_transaction: bool, block: str) -> None:
    if not in_transaction:
        raise UsageError(
            "No transaction is open, so this would not commit together with your rows. "
            f"Call it inside `{block}`."
        )


def _require_postgresql(vendor: str) -> None:
    if vendor != "postgresql":
        raise UsageError(
            f"This connection is to {vendor}. Use the PostgreSQL database that "
            "FANLINE_DATABASE_URL names."
        )


_PLAIN: dict[Callable[..., Rows], set[str]] = {
    _psycopg: {"psycopg.Connection", "psycopg.Cursor"},
    _psycopg2: {"psycopg2.connection", "psycopg2.cursor"},
    _sqlalchemy: {"sqlalchemy.Connection", "sqlalchemy.Session", "sqlalchemy.scoped_session"},
    _django: {"django.ConnectionProxy", "django.BaseDatabaseWrapper", "django.CursorWrapper"},
}
_ASYNC: dict[Callable[..., Awaitable[Rows]], set[str]] = {
    _psycopg_async: {"psycopg.AsyncConnection", "psycopg.AsyncCursor"},
    _asyncpg: {"asyncpg.Connection", "asyncpg.PoolConnectionProxy"},
    _sqlalchemy_async: {
        "sqlalchemy.AsyncConnection",
        "sqlalchemy.AsyncSession",
        "sqlalchemy.async_scoped_session",
    },
}


def class_names(thing: object) -> tuple[str, ...]:
    """Its class and that one's bases, each as `library.Class`."""
    kind: Any = thing.__class__  # Not `type`: tracing libraries hand out proxies.
    return _lineage(kind)


@lru_cache(maxsize=256)
def _lineage(kind: type) -> tuple[str, ...]:
    return tuple(f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in kind.__mro__)


def _driver_for(conn: object, drivers: dict[_Driver, set[str]]) -> _Driver:
    names = class_names(conn)
    for driver, classes in drivers.items():
        if not classes.isdisjoint(names):
            return driver
    name = names[0].removeprefix("builtins.")
    if any(classes.intersection(names) for classes in _ASYNC.values()):
        raise UsageError(
            f"A {name} is asynchronous. Write `await emit_async(...)` or "
            "`await emit_many_async(...)`."
        )
    if any(classes.intersection(names) for classes in _PLAIN.values()):
        raise UsageError(
            f"A {name} is not asynchronous. Call `emit` or `emit_many`, without `await`, or pass "
            f"{_ASYNC_CONNECTIONS}."
        )
    raise UsageError(
        f"Cannot emit on a {name}. Pass what holds your open transaction: to `emit` "
        f"{_PLAIN_CONNECTIONS}; to `emit_async` {_ASYNC_CONNECTIONS}."
    )
