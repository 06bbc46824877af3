"""A change touches the letters that were counted, whatever happens after the count."""

import asyncio
import os
import pty
from datetime import UTC, datetime, timedelta

from fanline import dead_letters as dlq
from fanline.dead_letters import ReplayOptions, Selection
from fanline.postgres import database
from tests.dead_letters.archive import ANY, death
from tests.support.feeds import api_client
from tests.support.pipeline import FANLINE
from tests.support.waiting import eventually

LETTERS = "/retry/dead-letters"
PATCH = [{"op": "replace", "path": "/data", "value": 1}]
WAITS_FOR_A_LOCK = """
    SELECT count(*) FROM pg_stat_activity
    WHERE datname = current_database() AND wait_event = 'advisory'
"""


def long_ago():
    return death(at=datetime.now(UTC) - timedelta(days=3))


async def test_an_archiving_that_is_under_way_is_either_counted_or_spared(
    archive, db, database_settings
):
    async with (
        database.connection(database_settings) as early,
        database.connection(database_settings) as late,
        database.connection(database_settings) as reader,
    ):
        insert = "INSERT INTO fanline.dead_letters (event_id, reason, error, body) "
        async with late.transaction():  # It begins before the count, and writes after it.
            async with early.transaction():  # It writes before the count, and commits during it.
                await early.execute(insert + "VALUES ('early', '', '', '')")
                pinning = asyncio.create_task(dlq.pinned(reader, Selection()))
                await eventually(lambda: archive.rows(WAITS_FOR_A_LOCK), [(1,)])
            selection = await pinning
            await late.execute(insert + "VALUES ('late', '', '', '')")
            assert await dlq.count(db, selection) == 1

    assert await dlq.discard(db, selection, actor="ada") == 1
    assert await archive.states() == {"early": "discarded", "late": "open"}


async def test_the_api_changes_what_an_answer_counted(pipeline, archive, db):
    await archive.subscribe()
    await archive.arrive("a", "b", "c", "reopens", headers=long_ago())
    again = Selection(event_ids=("reopens",))
    await dlq.replay(pipeline.settings, again, ReplayOptions(wait=False), actor="ada")
    async with api_client(pipeline.settings) as admin:

        async def call(method, path="", json=None, **params):
            response = await admin.request(method, LETTERS + path, params=params, json=json)
            assert response.status_code == 200, response.text
            return response.json()

        listed = await call("GET")
        dry = await call("POST", "/discard", all=True, dry_run=True)
        assert listed["total"] == dry["discarded"] == 3
        await archive.arrive("archived late", headers=long_ago())
        await archive.arrive("reopens", "new")

        for bound in ({"as_of": dry["at"]}, {"until": listed["at"]}):
            assert (await call("POST", "/discard", all=True, dry_run=True, **bound))[
                "discarded"
            ] == 3
        counted = {"all": True, "as_of": listed["at"]}
        early = {"until": "2001-01-01T00:00:00-00:00"}
        assert (await call("POST", "/discard", **counted, **early))["discarded"] == 0
        assert (await call("PATCH", json=PATCH, **counted))["edited"] == 3
        assert (await call("POST", "/retry", limit=1, wait=False, **counted))["selected"] == 3
        assert (await call("POST", "/discard", **counted))["discarded"] == 2

        purge = {"older_than_hours": 0, "include_open": True}
        dry = await call("DELETE", dry_run=True, **purge)
        assert (dry["purged"], dry["discarded"]) == (6, 3)
        await archive.arrive("later", "given up later", headers=long_ago())
        await call("POST", "/discard", event_id="given up later")
        done = await call("DELETE", as_of=dry["at"], **purge)
        assert (done["purged"], done["discarded"]) == (6, 3)

    assert await archive.states() == {"later": "open", "given up later": "discarded"}


async def test_a_command_changes_what_its_question_counted(pipeline, archive, db):
    async def confirm(question, meanwhile, *arguments):
        keyboard, terminal = pty.openpty()
        command = await asyncio.create_subprocess_exec(
            *FANLINE, "dlq", *arguments, env=pipeline.environment, cwd=pipeline.directory,
            stdin=terminal, stdout=asyncio.subprocess.PIPE, stderr=asyncio.subprocess.PIPE,
        )  # fmt: skip
        try:
            await asyncio.wait_for(command.stderr.readuntil(question.encode()), 60)
            await meanwhile()
        finally:
            os.write(keyboard, b"y\n")
            out, _ = await command.communicate()
            os.close(keyboard)
            os.close(terminal)
        return out.decode()

    def arrive(*event_ids):
        return lambda: archive.arrive(*event_ids, headers=long_ago())

    await archive.subscribe()
    await arrive(*(f"e{n}" for n in range(101)))()
    patch = '[{"op": "replace", "path": "/data", "value": 1}]'
    said = await confirm("Patch 101 letters?", arrive("a"), "edit", "--all", "--patch", patch)
    assert "Edited 101 letters" in said
    said = await confirm("Replay 102 letters?", arrive("b"), "replay", "--all", "--no-wait")
    assert "Replayed 102 letters" in said
    assert "Discarded 1 letter" in await confirm("Discard 1 ", arrive("c"), "discard", "--all")
    said = await confirm("Delete 103 letters", lambda: archive.complete("c"), "purge", "--all")
    assert "Purged 103 letters" in said
    assert [letter.event_id for letter in await dlq.page(db, ANY)] == ["c"]
