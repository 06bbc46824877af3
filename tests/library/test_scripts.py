"""Several statements in one round trip."""

import asyncio

import psycopg
import pytest

from fanline.postgres import database
from fanline.postgres.scripts import run_script


async def test_text_larger_than_the_sockets_buffer_arrives_as_it_is(db):
    text = "'é\\%s; --" * 1_000_000
    results = await run_script(db, "BEGIN; SELECT %(text)s; COMMIT", {"text": text})
    assert results == [[], [text.encode()], []]


async def test_an_error_has_its_class_and_only_a_lost_connection_is_an_outage(db):
    with pytest.raises(psycopg.errors.DivisionByZero) as raised:
        await run_script(db, "SELECT 1; SELECT 1 / 0; SELECT 2", {})
    assert raised.value.diag.message_primary == "division by zero"
    with pytest.raises(psycopg.DatabaseError) as raised:
        await run_script(db, "DO $$ BEGIN RAISE SQLSTATE 'XY123'; END $$", {})
    assert (raised.value.sqlstate, database.is_away(raised.value)) == ("XY123", False)
    with pytest.raises(psycopg.Error) as raised:
        await run_script(db, "SELECT pg_terminate_backend(pg_backend_pid())", {})
    assert database.is_away(raised.value)


async def test_a_cancelled_script_gives_up_its_locks(db, pool):
    async with pool.connection() as other:
        await other.execute("SELECT pg_advisory_lock(2)")
        script = "SELECT pg_advisory_lock(1); SELECT pg_advisory_lock(2)"
        running = asyncio.create_task(run_script(db, script, {}))
        waiting = "SELECT FROM pg_locks WHERE pid = %s AND NOT granted"
        while not (await other.execute(waiting, [db.info.backend_pid])).rowcount:
            pass
        running.cancel()
        await asyncio.wait([running])

        assert running.cancelled() and db.closed
        await other.execute("SET lock_timeout = '20s'; SELECT pg_advisory_lock(1)")
