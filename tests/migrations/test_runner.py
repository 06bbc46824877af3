import asyncio

import psycopg
import pytest

from fanline.migrations import runner
from fanline.postgres import database


async def migrate(settings):
    async with database.connection(settings) as db:
        return await runner.migrate(db)


async def test_runners_at_once_apply_each_file_once(blank):
    runs = await asyncio.gather(*(migrate(blank.settings) for _ in range(4)))
    assert sorted(name for run in runs for name in run) == sorted(m.name for m in runner.shipped())
    assert (await blank.cli("migrate", "--json")).json == {"applied": []}


async def test_a_file_that_fails_leaves_nothing_behind(db, monkeypatch, tmp_path):
    (tmp_path / "9999_broken.sql").write_text("CREATE TABLE fanline.half (); SELECT 1 / 0;")
    monkeypatch.setattr(runner, "PIPELINE", runner.Schema(tmp_path, ()))
    with pytest.raises(psycopg.errors.DivisionByZero):
        await runner.migrate(db)
    assert [each.name for each in await runner.pending(db)] == ["9999_broken"]
    assert await (await db.execute("SELECT to_regclass('fanline.half')")).fetchone() == (None,)


async def test_a_missing_migration_is_one_line_with_its_remedy(blank):
    (line,) = (await blank.cli("relay", code=1)).err.splitlines()
    assert "0001_pipeline" in line
    assert "`fanline migrate`" in line


async def test_the_script_needs_no_server_and_no_setting_but_the_app(blank):
    printed = await blank.cli("migrate", "--sql", FANLINE_AMQP_URL="", FANLINE_APP="billing.py")
    assert printed.out == runner.script(["billing.py"])
