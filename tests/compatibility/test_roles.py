"""A DBA makes the schema, and fanline's role owns nothing."""

import re
import subprocess
from pathlib import Path

import psycopg
import pytest

from fanline.embedded.postgres import Postgres
from fanline.migrations import runner
from fanline.postgres import database
from tests.compatibility import story
from tests.support import sandbox

MANUAL = Path(__file__).parents[2] / "docs/how-to/servers.md"


def run_program(name, *arguments, stdin=""):
    program = Postgres(Path(), 0, "").prefix / "bin" / name
    return subprocess.run([program, *arguments], input=stdin, capture_output=True, text=True)


def psql(url, script):
    finished = run_program("psql", "-X", "-v", "ON_ERROR_STOP=1", url, stdin=script)
    assert (finished.returncode, finished.stderr) == (0, "")


def schema_of(url):
    dump = run_program("pg_dump", "--schema-only", "--exclude-schema=public", url).stdout
    assert "CREATE TABLE fanline.outbox" in dump
    return [line for line in dump.splitlines() if not line.startswith("\\")]  # A random key.


@pytest.fixture
def blank(servers):
    with sandbox.new_database(servers.urls) as url:
        yield url


@pytest.mark.embedded
async def test_the_printed_sql_is_what_migrate_does_and_can_be_run_twice(pipeline, blank):
    migrated = pipeline.settings.database_url
    no_urls = {f"FANLINE_{name}_URL": "" for name in ("DATABASE", "AMQP", "REDIS")}
    script = (await pipeline.cli("migrate", "--sql", **no_urls)).out
    assert not (pipeline.directory / "home").exists()

    for url in (blank, blank, migrated):
        psql(url, script)

    assert schema_of(blank) == schema_of(migrated)
    pipeline.configure(database_url=blank)
    async with database.connection(pipeline.settings) as db:
        assert await runner.migrate(db) == []


async def test_the_sql_applies_all_or_nothing_even_if_psql_goes_on(database_settings, monkeypatch):
    steps = {"9997_a": "CREATE TABLE a ()", "9998_b": "SELECT 1 / 0", "9999_c": "CREATE TABLE c ()"}
    migrations = [runner.Migration(*step) for step in steps.items()]
    monkeypatch.setattr(runner, "shipped", lambda: migrations)
    finished = run_program("psql", "-X", database_settings.database_url, stdin=runner.script())
    assert "division by zero" in finished.stderr
    async with database.connection(database_settings) as db:
        left = "SELECT count(*), to_regclass('a') FROM fanline.migrations WHERE name > '9'"
        assert await (await db.execute(left)).fetchall() == [(0, None)]


@pytest.mark.compatibility
async def test_everything_works_with_the_manuals_grants_and_without_redis(pipeline, servers):
    [grants] = re.findall(r"```sql\n(GRANT.*?)```", MANUAL.read_text(), re.DOTALL)
    with story.new_role(servers.urls) as login, sandbox.new_database(servers.urls) as url:
        role = login.partition(":")[0]
        psql(url, runner.script() + grants.replace("fanline_app", role))
        with psycopg.connect(url) as admin:
            admin.execute(f"{story.LEDGER}; GRANT ALL ON ledger TO {role}")
        pipeline.configure(database_url=story.with_login(url, login), redis_url="none")
        await story.tell(pipeline)
