"""Connections of every library that `emit` accepts.

`PLAIN[name](url, transaction)` is a context manager, and `ASYNC[name]` an asynchronous one. With
`transaction` it commits or rolls back as the block ends; without, it is in autocommit.
"""

import warnings
from contextlib import asynccontextmanager, closing, contextmanager, nullcontext
from functools import partial

import asyncpg
import django.conf
import django.db.transaction
import psycopg
import psycopg2
import psycopg2.extras
import sqlalchemy
import sqlalchemy.ext.asyncio as sa_async
import sqlalchemy.orm
from psycopg.conninfo import conninfo_to_dict


@contextmanager
def on_psycopg(url, transaction, cursor=False):
    odd = {"row_factory": psycopg.rows.dict_row, "cursor_factory": psycopg.RawCursor}
    with psycopg.connect(url, autocommit=not transaction, **odd) as conn:
        yield conn.cursor() if cursor else conn


@contextmanager
def on_psycopg2(url, transaction, cursor=False):
    with closing(psycopg2.connect(url, cursor_factory=psycopg2.extras.RealDictCursor)) as conn:
        conn.autocommit = not (transaction and cursor)
        with conn if transaction else nullcontext():
            yield conn.cursor() if cursor else conn


@contextmanager
def on_django(url, transaction, cursor=False):
    # Without `django.setup()`, which would make every later test's process a Django one.
    if not django.conf.settings.configured:
        engine = {"ENGINE": "django.db.backends.postgresql"}
        django.conf.settings.configure(DATABASES={"default": engine})
    options = conninfo_to_dict(url)
    django.db.connection.settings_dict.update(NAME=options.pop("dbname"), OPTIONS=options)
    block = django.db.transaction.atomic() if transaction else nullcontext()
    with closing(django.db.connection) as conn, warnings.catch_warnings(), block:
        warnings.filterwarnings("ignore", "Accessing the database during app initialization")
        yield conn.cursor() if cursor else conn


def _engine(create, driver, url, transaction):
    url = url.replace("postgresql", f"postgresql+{driver}", 1)
    return create(
        url.replace("sslmode=", "ssl=") if driver == "asyncpg" else url,
        poolclass=sqlalchemy.NullPool,
        isolation_level="READ COMMITTED" if transaction else "AUTOCOMMIT",
    )


@contextmanager
def on_sqlalchemy(driver, form, url, transaction):
    engine = _engine(sqlalchemy.create_engine, driver, url, transaction)
    scoped = sqlalchemy.orm.scoped_session(sqlalchemy.orm.sessionmaker(engine))
    with engine.connect() if form == "connection" else scoped() as conn:
        yield scoped if form == "scoped" else conn
        conn.commit()


@asynccontextmanager
async def on_psycopg_async(url, transaction, cursor=False):
    conn = await psycopg.AsyncConnection.connect(url, autocommit=True)
    async with conn, conn.transaction() if transaction else nullcontext():
        yield conn.cursor() if cursor else conn


@asynccontextmanager
async def on_asyncpg(url, transaction):
    async with (
        asyncpg.create_pool(url, min_size=1) as pool,
        pool.acquire() as conn,
        conn.transaction() if transaction else nullcontext(),
    ):
        yield conn


@asynccontextmanager
async def on_sqlalchemy_async(driver, form, url, transaction):
    engine = _engine(sa_async.create_async_engine, driver, url, transaction)
    scoped = sa_async.async_scoped_session(sa_async.async_sessionmaker(engine), lambda: "test")
    async with engine.connect() if form == "connection" else scoped() as conn:
        yield scoped if form == "scoped" else conn
        await conn.commit()


_FORMS = ("session", "connection", "scoped")
PLAIN = {
    **{
        name + "-cursor" * cursor: partial(on, cursor=cursor)
        for name, on in {
            "psycopg": on_psycopg,
            "psycopg2": on_psycopg2,
            "django": on_django,
        }.items()
        for cursor in (False, True)
    },
    **{
        f"sqlalchemy-{driver}-{form}": partial(on_sqlalchemy, driver, form)
        for driver in ("psycopg", "psycopg2")
        for form in _FORMS
    },
}
ASYNC = {
    "psycopg": on_psycopg_async,
    "psycopg-cursor": partial(on_psycopg_async, cursor=True),
    "asyncpg": on_asyncpg,
    **{
        f"sqlalchemy-{driver}-{form}": partial(on_sqlalchemy_async, driver, form)
        for driver in ("psycopg", "asyncpg")
        for form in _FORMS
    },
}
