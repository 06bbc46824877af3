"""Applies the numbered SQL files: each once, in order, in a transaction of its own."""

from dataclasses import dataclass
from importlib.resources import files

from psycopg.sql import quote

from fanline.database import Connection
from fanline.errors import FanlineError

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


def shipped() -> list[Migration]:
    found = [file for file in files("migrations").iterdir() if file.name.endswith(".sql")]
    return [
        Migration(file.name.removesuffix(".sql"), file.read_text(encoding="utf-8"))
        for file in sorted(found, key=lambda file: file.name)
    ]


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
