"""Applies the numbered SQL files: each once, in order, in a transaction of its own."""

from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from psycopg.sql import quote

from fanline.errors import FanlineError
from fanline.postgres.database import Connection

# Held to the end of the transaction, so that it works through PgBouncer too.
_LOCK = "SELECT pg_advisory_xact_lock(hashtext('fanline'), hashtext('migrate'))"
# CREATE SCHEMA IF NOT EXISTS would need a right on the database even when the schema is there.
_CREATE_LEDGER = """DO $$ BEGIN
    IF to_regnamespace('fanline') IS NULL THEN CREATE SCHEMA fanline; END IF;
    CREATE TABLE IF NOT EXISTS fanline.migrations (
        name       text PRIMARY KEY,
        applied_at timestamptz NOT NULL DEFAULT now()
    );
END $$"""
_SCRIPT = """\
-- fanline's schema. It applies whatever is missing, all or nothing, and is safe to repeat.
-- Run it as the role that is to own the tables: psql -v ON_ERROR_STOP=1 -f THIS_FILE
BEGIN ISOLATION LEVEL READ COMMITTED;
SET LOCAL client_encoding = 'UTF8';
SET LOCAL client_min_messages = warning;
{lock};
{create_ledger};
{steps}
COMMIT;
"""
_SCRIPT_STEP = """
DO $once$ BEGIN
INSERT INTO fanline.migrations (name) VALUES ({name}) ON CONFLICT DO NOTHING;
IF FOUND THEN EXECUTE $migration$
{sql}
$migration$; END IF;
END $once$;
"""


@dataclass(frozen=True)
class Migration:
    name: str
    sql: str


@dataclass(frozen=True)
class Schema:
    """The numbered files that change tables, and the packages whose `.sql` files hold functions."""

    migrations: str
    functions: tuple[str, ...]

    def read(self) -> list[Migration]:
        """The functions are part of the newest file, so they change together with its tables.

        A release that changes only a function therefore adds a file that is only a comment.
        """
        *older, newest = [
            Migration(file.stem, file.read_text("utf-8")) for file in _sql_files(self.migrations)
        ]
        functions = [file.read_text("utf-8") for p in self.functions for file in _sql_files(p)]
        sql = "\n".join([newest.sql, "SET LOCAL check_function_bodies = off;", *functions])
        return [*older, Migration(newest.name, sql)]


PIPELINE = Schema("migrations/pipeline", ("store",))
POSTS = Schema("migrations/posts", ("producers", "consumers"))


def _sql_files(folder: str) -> list[Path]:
    return sorted(Path(str(files("fanline")), folder).rglob("*.sql"))


def shipped() -> list[Migration]:
    return [*PIPELINE.read(), *POSTS.read()]


def script() -> str:
    """What `migrate` does, as plain SQL for any client."""
    steps = [
        _SCRIPT_STEP.format(name=quote(migration.name), sql=migration.sql.strip())
        for migration in shipped()
    ]
    return _SCRIPT.format(lock=_LOCK, create_ledger=_CREATE_LEDGER, steps="".join(steps))


async def pending(db: Connection) -> list[Migration]:
    """A database that is ahead of this release has none: old and new processes run together."""
    cursor = await db.execute("SELECT 1 WHERE to_regclass('fanline.migrations') IS NULL")
    if await cursor.fetchone():
        return shipped()
    cursor = await db.execute("SELECT name FROM fanline.migrations")
    applied = {name for (name,) in await cursor.fetchall()}
    return [migration for migration in shipped() if migration.name not in applied]


async def migrate(db: Connection) -> list[str]:
    """Returns the names of the files that this call applied."""
    applied = []
    for migration in await pending(db):
        async with db.transaction():
            await db.execute("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
            await db.execute(_LOCK)
            await db.execute(_CREATE_LEDGER)
            recorded = await db.execute(
                "INSERT INTO fanline.migrations (name) VALUES (%s) ON CONFLICT DO NOTHING",
                [migration.name],
            )
            if recorded.rowcount:  # Otherwise another runner had the lock first.
                await db.execute(migration.sql.encode(), prepare=False)
                applied.append(migration.name)
    return applied


async def require_current(db: Connection) -> None:
    if missing := await pending(db):
        more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise FanlineError(
            f"The database lacks the migration {missing[0].name}{more}. Run `fanline migrate`."
        )
