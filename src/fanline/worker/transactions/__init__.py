"""The transactions that a handler can work in: psycopg's, SQLAlchemy's and Django's.

They only carry statements and calls. What is run in them, and in which order, is the worker's.
"""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from fanline.errors import UsageError
from fanline.postgres.drivers import class_names
from fanline.worker.threads import Threads

if TYPE_CHECKING:
    from fanline.postgres.database import Pool
    from fanline.worker.transactions.base import Transaction

NewTransaction = Callable[["Pool"], "Transaction"]

_IDENTITY = """
    SELECT current_database()::text, extract(epoch FROM pg_postmaster_start_time())::text,
           to_regnamespace('fanline') IS NOT NULL
"""


def choose(orm: Any, handler: str, threads: Threads | None) -> NewTransaction:
    """The kind that `orm=` asks for. `threads` is None for an `async def` handler."""
    if orm is None:
        from fanline.worker.transactions.on_psycopg import AsyncPsycopg, Connections, PlainPsycopg

        return partial(PlainPsycopg, threads, Connections()) if threads else AsyncPsycopg
    if isinstance(orm, str) and orm.partition(":")[0] == "django":
        from fanline.worker.transactions.on_django import Atomic

        if threads is None:
            raise UsageError(
                f"Django has no asynchronous transactions. Write {handler} as a plain `def`."
            )
        return lambda _: Atomic(threads, orm.partition(":")[2] or "default")
    if any(name.startswith("sqlalchemy.") for name in class_names(orm)):
        from fanline.worker.transactions.on_sqlalchemy import AsyncSession, PlainSession, maker_of

        maker = maker_of(orm, handler, asynchronous=threads is None)
        return lambda _: PlainSession(threads, maker) if threads else AsyncSession(maker)
    raise UsageError(
        f'The orm= of {handler} is unknown. Pass "django", "django:ALIAS", or a SQLAlchemy '
        "sessionmaker or engine."
    )


@asynccontextmanager
async def checked(new: NewTransaction, handler: str, pool: "Pool") -> AsyncIterator[None]:
    """A lifespan that refuses an ORM on any database but fanline's."""
    transaction = new(pool)
    try:
        await transaction.begin("SELECT WHERE false", {})
        [(name, started, has_schema)] = await transaction.execute(_IDENTITY, {})
    finally:
        await transaction.close()
    async with pool.connection() as db:
        [(own_name, own_started, _)] = await (await db.execute(_IDENTITY)).fetchall()
    if (name, started) != (own_name, own_started):
        fault = "is not fanline's own" if has_schema else "has no schema `fanline`"
        raise UsageError(
            f"The orm= of {handler} uses the database {name}, which {fault}. The inbox must "
            "commit with your rows: point FANLINE_DATABASE_URL and the ORM at one database, and "
            "run `fanline migrate`."
        )
    yield
