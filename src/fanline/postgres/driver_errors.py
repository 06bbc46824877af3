"""Reads the database errors of every driver and ORM as psycopg's, so that one rule judges all."""

from collections.abc import Iterator
from contextlib import contextmanager

import psycopg

from fanline.postgres.drivers import class_names

_NO_CONNECTION = {"psycopg2.OperationalError", "psycopg2.InterfaceError"}


def as_psycopg(error: BaseException | None) -> psycopg.Error | None:
    """None if it is no database error."""
    disconnected = False
    while error is not None and _library_of(error) in ("sqlalchemy", "django"):
        disconnected = disconnected or getattr(error, "connection_invalidated", False)
        error = error.__cause__
    if error is None or isinstance(error, psycopg.Error):
        return error
    sqlstate = getattr(error, "pgcode", None) or getattr(error, "sqlstate", None)
    if sqlstate and _library_of(error) in ("psycopg2", "asyncpg"):
        return error_class(sqlstate)(str(error))
    if disconnected or _NO_CONNECTION.intersection(class_names(error)):
        return psycopg.OperationalError(str(error))
    return None


def error_class(sqlstate: str) -> type[psycopg.Error]:
    """Only a connection that failed gives an error no SQLSTATE."""
    try:
        return psycopg.errors.lookup(sqlstate)
    except KeyError:
        return psycopg.DatabaseError if sqlstate else psycopg.OperationalError


@contextmanager
def raised_as_psycopg() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if (translated := as_psycopg(error)) and translated is not error:
            raise translated from None
        raise


def _library_of(error: BaseException) -> str:
    return type(error).__module__.partition(".")[0]
