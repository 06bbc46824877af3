"""Reads the database errors of every driver and ORM as psycopg's, so that one rule judges all."""

from collections.abc import Iterator
from contextlib import contextmanager

import psycopg

from fanline import database
from fanline.drivers import class_names, library_of
from fanline.errors import Permanent, RetryAfter, Unavailable
from fanline.outcome import causes

_NO_CONNECTION = {"psycopg2.OperationalError", "psycopg2.InterfaceError"}


def as_psycopg(error: BaseException | None) -> psycopg.Error | None:
    """None if it is no database error."""
    disconnected = False
    while error and library_of(error) in ("sqlalchemy", "django"):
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


def as_outage(error: BaseException) -> BaseException:
    """libpq reports a refused connection as text, so `fanline.outcome` cannot see it."""
    for cause in causes(error):
        if isinstance(cause, Permanent | RetryAfter | Unavailable):
            return error  # The handler has said what it means.
        if database.is_away(as_psycopg(cause) or cause):
            break
    else:
        return error
    outage = Unavailable(error).with_traceback(error.__traceback__)
    outage.__cause__ = error
    return outage
