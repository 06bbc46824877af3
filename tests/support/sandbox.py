"""Gives each test a database, a virtual host and a Redis database of its own."""

import asyncio
import secrets
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

import httpx
import psycopg
import redis

from fanline.migrations.runner import migrate
from fanline.postgres import database
from fanline.settings import Settings

_END_SESSIONS = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = %s"
_BEGIN_RESTORE = """
    SET LOCAL synchronous_commit = off;
    SET LOCAL session_replication_role = replica;
    SELECT pg_stat_reset();
    DROP SCHEMA public CASCADE;
    CREATE SCHEMA public AUTHORIZATION pg_database_owner;
    GRANT USAGE ON SCHEMA public TO PUBLIC
"""
_USED_TABLES = """
    SELECT oid::regclass::text FROM pg_class
    WHERE relnamespace = 'fanline'::regnamespace AND relkind = 'r' AND pg_relation_size(oid) > 0
"""
_SEQUENCES = """
    SELECT 'SELECT ' || string_agg(format('setval(%L, %s, %L)', schemaname || '.' || sequencename,
        coalesce(last_value, start_value), last_value IS NOT NULL), ', ')
    FROM pg_sequences
"""
_CLOCK = "SELECT pg_get_functiondef('fanline.job_clock'::regproc)"
# Any change to a catalog's row gives it a new xmin.
_CATALOGS = (
    "pg_class",
    "pg_attribute",
    "pg_proc WHERE proname <> 'job_clock'",
    "pg_trigger",
    "pg_constraint",
    "pg_index",
    "pg_statistic",
    "pg_default_acl",
    "pg_event_trigger",
    "pg_publication",
    "pg_namespace WHERE nspname !~ '^(public$|pg_)'",
    "pg_db_role_setting WHERE setdatabase ="
    " (SELECT oid FROM pg_database WHERE datname = current_database())",
)
_CATALOG = " UNION ALL ".join(
    [
        "SELECT (datdba, datconnlimit, datacl)::text FROM pg_database"
        " WHERE datname = current_database()",
        *(f"SELECT (count(*), sum(xmin::text::bigint))::text FROM {each}" for each in _CATALOGS),
    ]
)


def with_path(url, path):
    return urlsplit(url)._replace(path=f"/{path}").geturl()


def fresh_name():
    return f"test_{secrets.token_hex(6)}"


def make_logins_cheap(urls):
    """The tests connect thousands of times, and a third of each goes into hashing the password."""
    with psycopg.connect(urls.database) as admin:
        if admin.info.server_version >= 160_000:
            admin.execute("SET scram_iterations = 1")
        admin.execute(f"ALTER ROLE CURRENT_USER PASSWORD '{admin.info.password}'")


@contextmanager
def new_database(urls, template="template0"):
    """Yields its URL."""
    name = fresh_name()
    with psycopg.connect(urls.database, autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name} TEMPLATE {template}")
    try:
        yield with_path(urls.database, name)
    finally:
        with psycopg.connect(urls.database, autocommit=True) as admin:
            admin.execute(f"DROP DATABASE {name} WITH (FORCE)")


@contextmanager
def migrated_template(urls):
    """Yields the name of a database to copy, which is quicker than migrating for each test."""

    async def apply(url):
        async with database.connection(Settings.model_construct(database_url=url)) as db:
            await migrate(db)

    with new_database(urls) as url:
        # Not asyncio.run, which would unset the loop of the test that asked first.
        loop = asyncio.new_event_loop()
        loop.run_until_complete(apply(url))
        loop.close()
        yield urlsplit(url).path[1:]


class Databases:
    """Lends migrated databases. Emptying a used one takes a tenth of the time of a new copy."""

    def __init__(self, urls, template):
        self._urls, self._template = urls, template
        self._spare = []

    @contextmanager
    def lend(self):
        """Yields its URL."""
        name, snapshot = self._spare.pop() if self._spare else self._copy()
        try:
            yield with_path(self._urls.database, name)
        finally:
            self._take_back(name, snapshot)

    def close(self):
        with self._connect() as admin:
            for name, _ in self._spare:
                admin.execute(f"DROP DATABASE {name} WITH (FORCE)")

    def _connect(self, name=None):
        url = with_path(self._urls.database, name) if name else self._urls.database
        return psycopg.connect(url, autocommit=True)

    def _copy(self):
        name = fresh_name()
        with self._connect() as admin:
            admin.execute(f"CREATE DATABASE {name} TEMPLATE {self._template}")
        with self._connect(name) as db:
            return name, Snapshot(db)

    def _take_back(self, name, snapshot):
        with self._connect() as admin:
            with suppress(psycopg.Error):
                for _ in range(100):
                    if not admin.execute(_END_SESSIONS, [name]).rowcount:
                        break
                    admin.execute("SELECT pg_sleep(0.002)")
                # Under a new name, a process that outlived its test cannot find it.
                admin.execute(f"ALTER DATABASE {name} RENAME TO {(renamed := fresh_name())}")
                name = renamed
                with self._connect(name) as db:
                    if snapshot.restore(db):
                        self._spare.append((name, snapshot))
                        return
            admin.execute(f"DROP DATABASE {name} WITH (FORCE)")


class Snapshot:
    """The rows, sequences and catalog of a database that has just been migrated."""

    def __init__(self, db):
        self._catalog = db.execute(_CATALOG).fetchall()
        self._sequences = db.execute(_SEQUENCES).fetchone()[0]
        self._clock = db.execute(_CLOCK).fetchone()[0]
        self._rows = {}
        for (table,) in db.execute(_USED_TABLES).fetchall():
            with db.cursor().copy(f"COPY {table} TO STDOUT") as copy:
                self._rows[table] = b"".join(copy)

    def restore(self, db):
        """False if the test changed more than rows, the job clock and the schema `public`."""
        with db.transaction():
            db.execute(_BEGIN_RESTORE)
            if db.execute(_CATALOG).fetchall() != self._catalog:
                return False
            if used := {table for (table,) in db.execute(_USED_TABLES)} - set(self._rows):
                db.execute(f"TRUNCATE {', '.join(used)} CASCADE")
            for table, rows in self._rows.items():
                db.execute(f"DELETE FROM {table}")
                with db.cursor().copy(f"COPY {table} FROM STDIN") as copy:
                    copy.write(rows)
            db.execute(self._sequences)
            db.execute(self._clock)
            self._catalog = db.execute(_CATALOG).fetchall()
        return True


@contextmanager
def new_vhost(urls):
    name = fresh_name()
    with httpx.Client(base_url=urls.management, timeout=60, trust_env=False, verify=False) as api:
        api.put(f"/api/vhosts/{name}", json={}).raise_for_status()
        try:
            yield with_path(urls.amqp, name)
        finally:
            with suppress(httpx.RemoteProtocolError):  # It closes a connection that sat idle.
                api.delete(f"/api/vhosts/{name}")


@contextmanager
def new_redis_database(urls):
    with redis.Redis.from_url(with_path(urls.redis, 0)) as registry:
        number = next(n for n in range(1, 64) if registry.set(f"taken:{n}", 1, nx=True, ex=900))
    url = with_path(urls.redis, number)
    with redis.Redis.from_url(url) as client:
        client.flushdb()
    try:
        yield url
    finally:
        with redis.Redis.from_url(with_path(urls.redis, 0)) as registry:
            registry.delete(f"taken:{number}")
