"""Reads the database errors of every driver and ORM as psycopg's, so that one rule judges all."""

from collections.abc import Iterator
from contextlib import contextmanager

import psycopg

from fanline.postgres.drivers import class_names, library_of

_NO_CONNECTION = {"psycopg2.OperationalError", "psycopg2.InterfaceError"}


def as_psycopg(error: BaseException | None) -> psycopg.Error | None:
    """None if it is no database error."""
    disconnected = False
    while error is not None and library_of(error) in ("sqlalchemy", "django"):
        disconnected = disconnected or getattr(error, "connection_invalidated", False)
        error = error.__cause__
    if error is None or isinstance(error, psycopg.Error):
        return error
    if library_of(error) not in ("psycopg2", "asyncpg"):
        return psycopg.OperationalError(str(error)) if disconnected else None
    if sqlstate := getattr(error, "pgcode", None) or getattr(error, "sqlstate", None):
        try:
            return psycopg.errors.lookup(sqlstate)(str(error))
        except KeyError:
            return psycopg.DatabaseError(str(error))
    if disconnected or _NO_CONNECTION.intersection(class_names(error)):
        return psycopg.OperationalError(str(error))
    return None


@contextmanager
def raised_as_psycopg() -> Iterator[None]:
    try:
        yield
    except psycopg.Error:
        raise
    except Exception as error:
        if translated := as_psycopg(error):
            raise translated from None
        raise
