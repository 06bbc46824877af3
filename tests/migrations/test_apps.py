"""Which installations get the post service's tables, routes and consumers."""

import re

import httpx
import pytest

from fanline.app import app_entries, load_consumers
from fanline.migrations import runner
from fanline.postgres import database
from fanline.store.consumers import register
from tests.docs.manual import ROOT

POSTS = tuple(f"fanline.consumers.{name}" for name in ("timeline", "push", "analytics"))
OWN = """
from fanline import Consumer
own = Consumer({name!r})
own.external("order.paid")(lambda event: None)
"""
HAS_POSTS = "SELECT to_regclass('fanline.posts') IS NOT NULL"


def own_app(pipeline, name="billing"):
    file = pipeline.directory / f"{name}_app.py"
    file.write_text(OWN.format(name=name))
    return str(file)


async def served_paths(pipeline):
    serve = pipeline.start("serve", "--port", "0")
    await serve.logged("Serving")
    url = re.search(r"http://127.0.0.1:\d+", serve.log)[0]
    async with httpx.AsyncClient(base_url=url, trust_env=False, timeout=60) as api:
        assert (await api.get("/readyz")).status_code == 200
        return set((await api.get("/openapi.json")).json()["paths"])


async def test_without_the_variable_no_command_adds_the_post_service(blank):
    for command in (["migrate"], ["topology", "declare"]):
        await blank.cli(*command, FANLINE_APP=own_app(blank))

    assert (await blank.cli("migrate", "--json")).json == {"applied": []}
    await blank.cli("topology", "declare")
    await blank.cli("doctor", code=None)
    for command in (["up", "--port", "0"], ["autoscale"], ["consume", "timeline"]):
        assert "FANLINE_APP is not set" in (await blank.cli(*command, code=2)).err
    for command in (["timelines", "trim"], ["import", "follows", "-"]):
        refused = (await blank.cli(*command, code=1)).err
        assert "does not have the post service" in refused and "`fanline migrate`" in refused
    blank.start("relay")
    blank.start("scheduler")
    assert "succeeded" in (await blank.cli("jobs", "run", "housekeeping.expire", "--wait")).out
    paths = await served_paths(blank)

    assert "/retry/jobs" in paths and not any(p.startswith(("/posts", "/users")) for p in paths)
    assert not await blank.value(HAS_POSTS)
    names = "SELECT array_agg(name ORDER BY name) FROM fanline.consumers"
    assert await blank.value(names) == ["billing", "housekeeping"]
    async with blank.management() as api:
        queues = (await api.get(f"/api/queues/{blank.vhost}")).json()
    assert {queue["name"].split(".")[0] for queue in queues} == {"billing", "housekeeping", "posts"}


async def test_the_post_service_can_be_added_later_and_then_stays(blank):
    own = own_app(blank)
    await blank.cli("migrate", FANLINE_APP=own)
    early = await blank.cli("topology", "declare", code=1, FANLINE_APP=f"{own},timeline")
    assert "0003_posts" in early.err and "`fanline migrate`" in early.err
    await blank.cli("migrate", FANLINE_APP=f"{own},timeline")

    blank.configure(app=(own,))
    assert "/posts" in await served_paths(blank)
    assert await blank.value("SELECT count(*) FROM fanline.create_post(1, 'hello')") == 1


@pytest.mark.parametrize("by_script", [False, True])
async def test_migrate_and_its_script_choose_alike(blank, by_script):
    async def migrate(*entries):
        if by_script:
            await db.execute(runner.script(entries).encode())
        else:
            await runner.migrate(db, entries)
        assert await runner.pending(db, entries) == []
        return await blank.value(HAS_POSTS)

    async with database.connection(blank.settings) as db:
        assert not await migrate("billing.py")
        assert not await migrate()
        assert await migrate("billing.py", "fanline.consumers.push")

        # An app's newer files are applied wherever it is, whatever FANLINE_APP says.
        newest = max(file.stem for file in (ROOT / "migrations/posts").glob("*.sql"))
        await db.execute("DELETE FROM fanline.migrations WHERE name = %s", [newest])
        assert [each.name for each in await runner.pending(db, ["billing.py"])] == [newest]
        assert await migrate("billing.py")

        # A first run that was interrupted before the app's first file is still a first run.
        await db.execute("DROP SCHEMA fanline CASCADE; CREATE SCHEMA fanline")
        await db.execute("CREATE TABLE fanline.migrations (name text PRIMARY KEY)")
        first = runner.shipped()[0]
        await db.execute(first.sql.encode())
        await db.execute("INSERT INTO fanline.migrations VALUES (%s)", [first.name])
        assert await migrate()


async def test_with_post_tables_the_default_follows_the_consumers(db, database_settings, tmp_path):
    """As on an installation of release 1, or one that was migrated before FANLINE_APP was set."""
    assert await app_entries(database_settings) == POSTS

    (namesake := tmp_path / "namesake.py").write_text(OWN.format(name="push"))
    await register(db, load_consumers([str(namesake)]).values(), revive=True)
    assert await app_entries(database_settings) == ()

    await register(db, load_consumers(["timeline"]).values(), revive=True)
    assert await app_entries(database_settings) == POSTS

    await db.execute("UPDATE fanline.consumers SET retired_at = now() WHERE name = 'timeline'")
    assert await app_entries(database_settings) == ()
