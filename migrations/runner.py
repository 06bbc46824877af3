"""Applies the numbered SQL files: each once, in order, in a transaction of its own."""

from dataclasses import dataclass
from importlib.resources import files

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
