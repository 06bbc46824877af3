"""Runs one statement on whatever connection a user has, without importing its library.

Statements are written for psycopg 3, with `%(name)s` or `%(name)b`, and respelled for the others.
"""

import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from fanline.errors import UsageError

Parameters = Mapping[str, object]
Rows = Sequence[Sequence[Any]]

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
    driver = _driver_for(conn)
    if driver.execute is None:
        raise UsageError(
            f"A {_describe(conn)} is asynchronous. Write `await emit_async(...)` or "
            "`await emit_many_async(...)`."
        )
    return driver.execute(driver.connection_of(conn), statement, parameters)


async def execute_async(conn: Any, statement: str, parameters: Parameters) -> Rows:
    driver = _driver_for(conn)
    if driver.execute_async is None:
        raise UsageError(
            f"A {_describe(conn)} is not asynchronous. Call `emit` or `emit_many`, without "
            f"`await`, or pass {_ASYNC_CONNECTIONS}."
        )
    return await driver.execute_async(driver.connection_of(conn), statement, parameters)


def library_of(thing: object) -> str:
    return type(thing).__module__.partition(".")[0]


def _psycopg(conn: Any, statement: str, parameters: Parameters) -> Rows:
    import psycopg

    _require(_is_in_transaction(conn), "with conn.transaction():")
    # A cursor of our own, whatever factories the connection has.
    with psycopg.Cursor(conn, row_factory=psycopg.rows.tuple_row) as cursor:
        cursor.execute(statement.encode(), parameters)
        return cursor.fetchall() if cursor.description else []


async def _psycopg_async(conn: Any, statement: str, parameters: Parameters) -> Rows:
    import psycopg

    _require(_is_in_transaction(conn), "async with conn.transaction():")
    cursor = psycopg.AsyncCursor(conn, row_factory=psycopg.rows.tuple_row)
    await cursor.execute(statement.encode(), parameters)
    return [] if cursor.rownumber is None else await cursor.fetchall()


def _psycopg2(conn: Any, statement: str, parameters: Parameters) -> Rows:
    from psycopg2.extensions import cursor as tuple_cursor

    # Its `with conn:` suspends autocommit, but begins only with the block's first statement.
    if not _is_in_transaction(conn):
        with conn.cursor() as cursor:
            cursor.execute("SELECT")
    _require(_is_in_transaction(conn), "with conn:")
    return _on_cursor(conn.cursor(cursor_factory=tuple_cursor), statement, parameters)


def _django(conn: Any, statement: str, parameters: Parameters) -> Rows:
    _require_postgresql(conn.vendor)
    _require(not conn.get_autocommit(), "with transaction.atomic():")
    return _on_cursor(conn.cursor(), statement, parameters)


async def _asyncpg(conn: Any, statement: str, parameters: Parameters) -> Rows:
    _require(conn.is_in_transaction(), "async with conn.transaction():")
    names = list(parameters)
    numbered = _PLACEHOLDER.sub(lambda found: f"${names.index(found[1]) + 1}", statement)
    rows: Rows = await conn.fetch(numbered, *parameters.values())
    return rows


def _sqlalchemy(conn: Any, statement: str, parameters: Parameters) -> Rows:
    import sqlalchemy

    if not isinstance(conn, sqlalchemy.Connection):
        conn = conn.connection()
    _require_postgresql(conn.dialect.name)
    if conn.connection.dbapi_connection.autocommit:
        raise UsageError(
            "No transaction is open, because SQLAlchemy's isolation level is AUTOCOMMIT. Use an "
            "engine or connection with another level."
        )
    result = conn.execute(sqlalchemy.text(_PLACEHOLDER.sub(r"(:\1)", statement)), parameters)
    rows: Rows = result.all() if result.returns_rows else []
    return rows


async def _sqlalchemy_async(conn: Any, statement: str, parameters: Parameters) -> Rows:
    rows: Rows = await conn.run_sync(_sqlalchemy, statement, parameters)
    return rows


def _on_cursor(cursor: Any, statement: str, parameters: Parameters) -> Rows:
    with cursor:
        cursor.execute(_PLACEHOLDER.sub(r"%(\1)s", statement), parameters or None)
        rows: Rows = cursor.fetchall() if cursor.description else []
    return rows


def _is_in_transaction(conn: Any) -> bool:
    idle = 0  # libpq's PQTRANS_IDLE
    return not conn.autocommit or conn.info.transaction_status != idle


def _require(in_transaction: bool, block: str) -> None:
    if not in_transaction:
        raise UsageError(
            "No transaction is open, so the event would not commit together with your rows. "
            f"Emit inside `{block}`."
        )


def _require_postgresql(vendor: str) -> None:
    if vendor != "postgresql":
        raise UsageError(
            f"This connection is to {vendor}. Use the PostgreSQL database that "
            "FANLINE_DATABASE_URL names."
        )


@dataclass(frozen=True)
class _Driver:
    execute: Callable[[Any, str, Parameters], Rows] | None = None
    execute_async: Callable[[Any, str, Parameters], Awaitable[Rows]] | None = None
    connection_of: Callable[[Any], Any] = lambda given: given


_DRIVERS = {
    "psycopg.Connection": _Driver(_psycopg),
    "psycopg.Cursor": _Driver(_psycopg, None, lambda cursor: cursor.connection),
    "psycopg.AsyncConnection": _Driver(None, _psycopg_async),
    "psycopg.AsyncCursor": _Driver(None, _psycopg_async, lambda cursor: cursor.connection),
    "psycopg2.connection": _Driver(_psycopg2),
    "psycopg2.cursor": _Driver(_psycopg2, None, lambda cursor: cursor.connection),
    "asyncpg.Connection": _Driver(None, _asyncpg),
    "asyncpg.PoolConnectionProxy": _Driver(None, _asyncpg),
    "sqlalchemy.Connection": _Driver(_sqlalchemy),
    "sqlalchemy.Session": _Driver(_sqlalchemy),
    "sqlalchemy.scoped_session": _Driver(_sqlalchemy),
    "sqlalchemy.AsyncConnection": _Driver(None, _sqlalchemy_async),
    "sqlalchemy.AsyncSession": _Driver(None, _sqlalchemy_async),
    "sqlalchemy.async_scoped_session": _Driver(None, _sqlalchemy_async, lambda scoped: scoped()),
    "django.ConnectionProxy": _Driver(_django),
    "django.BaseDatabaseWrapper": _Driver(_django),
    "django.CursorWrapper": _Driver(_django, None, lambda cursor: cursor.db),
}


def class_names(thing: object) -> tuple[str, ...]:
    """Its class and that one's bases, each as `library.Class`."""
    kind: Any = thing.__class__  # Not `type`: tracing libraries hand out proxies.
    return _lineage(kind)


@lru_cache(maxsize=256)
def _lineage(kind: type) -> tuple[str, ...]:
    return tuple(f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in kind.__mro__)


def _driver_for(conn: Any) -> _Driver:
    for name in class_names(conn):
        if name in _DRIVERS:
            return _DRIVERS[name]
    raise UsageError(
        f"Cannot emit on a {_describe(conn)}. Pass what holds your open transaction: to `emit` "
        f"{_PLAIN_CONNECTIONS}; to `emit_async` {_ASYNC_CONNECTIONS}."
    )


def _describe(conn: object) -> str:
    return class_names(conn)[0].removeprefix("builtins.")
