"""Applies the numbered SQL files: each once, in the order of their numbers.

It is the only writer of `fanline.migrations`, the ledger, which also says which apps an
installation has.
"""

from collections.abc import Collection
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING

from fanline import apps
from fanline.errors import FanlineError

if TYPE_CHECKING:
    from fanline.postgres.database import Connection

# The lock lasts to the end of the transaction, so that it works through PgBouncer too.
# CREATE SCHEMA IF NOT EXISTS would need a right on the database even when the schema is there.
_LOCK_LEDGER = """DO $$ BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('fanline'), hashtext('migrate'));
    IF to_regnamespace('fanline') IS NULL THEN CREATE SCHEMA fanline; END IF;
    CREATE TABLE IF NOT EXISTS fanline.migrations (
        name       text PRIMARY KEY,
        applied_at timestamptz NOT NULL DEFAULT now()
    );
END $$"""
_RECORD = "INSERT INTO fanline.migrations (name) VALUES (%s) ON CONFLICT DO NOTHING"
_SCRIPT = """\
-- fanline's schema. It applies whatever is missing, all or nothing, and is safe to repeat.
-- Run it as the role that is to own the tables: psql -v ON_ERROR_STOP=1 -f THIS_FILE
BEGIN ISOLATION LEVEL READ COMMITTED;
SET LOCAL client_encoding = 'UTF8';
SET LOCAL client_min_messages = warning;
{lock_ledger};
{steps}
COMMIT;
"""
_SCRIPT_STEP = """
DO $once$ BEGIN
INSERT INTO fanline.migrations (name) SELECT '{name}' WHERE {wanted} ON CONFLICT DO NOTHING;
IF FOUND THEN EXECUTE $migration$
{sql}
$migration$; END IF;
END $once$;
"""


@dataclass(frozen=True, order=True)
class Migration:
    name: str
    sql: str


@dataclass(frozen=True)
class Schema:
    """A folder of numbered files that change tables, and the folders that hold its functions."""

    migrations: Path
    functions: tuple[Path, ...]

    @property
    def names(self) -> list[str]:
        return sorted(file.stem for file in self.migrations.glob("*.sql"))

    def read(self, name: str) -> Migration:
        """The functions are applied with the newest file, so they change together with its tables.

        A release that changes only a function therefore adds a file that is only a comment.
        """
        parts = [(self.migrations / f"{name}.sql").read_text("utf-8")]
        if name == self.names[-1]:
            parts.append("SET LOCAL check_function_bodies = off;")
            for folder in self.functions:
                parts += [file.read_text("utf-8") for file in sorted(folder.rglob("*.sql"))]
        return Migration(name, "\n".join(parts))


PACKAGE = Path(str(files("fanline")))
PIPELINE = Schema(PACKAGE / "migrations/pipeline", (PACKAGE / "store",))


def shipped() -> list[Migration]:
    """Those of the pipeline and of every app."""
    return _missing(apps.available(), set())


async def installed(db: "Connection") -> list[apps.App]:
    """The apps whose tables this installation has."""
    ledger = await _ledger(db)
    return [app for app in apps.available() if ledger.intersection(app.schema.names)]


async def wanted(db: "Connection", entries: Collection[str] = ()) -> list[apps.App]:
    """The installed apps, and those that FANLINE_APP's `entries` name.

    No entries mean every app, but only for a new installation. One whose ledger has passed an
    app's first number was set up without that app. `script` says the same in SQL.
    """
    ledger, named = await _ledger(db), apps.named(entries)
    return [
        app
        for app in apps.available()
        if app in named
        or ledger.intersection(app.schema.names)
        or (not entries and max(ledger, default="") < app.schema.names[0])
    ]


async def pending(db: "Connection", entries: Collection[str] = ()) -> list[Migration]:
    """A database that is ahead of this release has none: old and new processes run together."""
    return _missing(await wanted(db, entries), await _ledger(db))


async def migrate(db: "Connection", entries: Collection[str] = ()) -> list[str]:
    """Each file has a transaction of its own. Returns the names of those that this call applied."""
    applied = []
    for migration in await pending(db, entries):
        async with db.transaction():
            await db.execute("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
            await db.execute(_LOCK_LEDGER)
            # No row is added if another runner had the lock first.
            if (await db.execute(_RECORD, [migration.name])).rowcount:
                await db.execute(migration.sql.encode(), prepare=False)
                applied.append(migration.name)
    return applied


def script(entries: Collection[str] = ()) -> str:
    """What `migrate` does, as plain SQL for any client."""
    conditions: dict[str, str] = {}
    for app in apps.available():
        if app not in apps.named(entries):
            first = app.schema.names[0]
            condition = f"'{first}' IN (SELECT name FROM fanline.migrations)"
            if not entries:
                condition += f" OR '{first}' > ALL (SELECT name FROM fanline.migrations)"
            conditions |= dict.fromkeys(app.schema.names, condition)
    steps = "".join(
        _SCRIPT_STEP.format(name=m.name, wanted=conditions.get(m.name, "true"), sql=m.sql.strip())
        for m in shipped()
    )
    return _SCRIPT.format(lock_ledger=_LOCK_LEDGER, steps=steps)


async def require_current(db: "Connection", entries: Collection[str] = ()) -> None:
    if missing := await pending(db, entries):
        more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise FanlineError(
            f"The database lacks the migration {missing[0].name}{more}. Run `fanline migrate`."
        )


async def require_app(db: "Connection", app: apps.App) -> None:
    if app not in await installed(db):
        raise FanlineError(
            f"This installation does not have {app.title}. To add it, put one of "
            f"{', '.join(app.consumers)} into FANLINE_APP and run `fanline migrate`."
        )


async def _ledger(db: "Connection") -> set[str]:
    if not (await db.execute("SELECT WHERE to_regclass('fanline.migrations') IS NULL")).rowcount:
        cursor = await db.execute("SELECT name FROM fanline.migrations")
        return {name for (name,) in await cursor.fetchall()}
    return set()


def _missing(among: Collection[apps.App], ledger: set[str]) -> list[Migration]:
    schemas = [PIPELINE, *(app.schema for app in among)]
    return sorted(each.read(name) for each in schemas for name in each.names if name not in ledger)
