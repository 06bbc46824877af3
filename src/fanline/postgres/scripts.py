"""Several statements in one round trip, for the worker's and the relay's own SQL.

It talks to libpq through `psycopg.pq`. A cursor would cost twice the time, and without autocommit
it sends a BEGIN of its own first.
"""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import psycopg
from psycopg import pq

from fanline.postgres.driver_errors import error_class


async def run_script(
    db: psycopg.AsyncConnection[Any], script: str, parameters: Mapping[str, object]
) -> list[list[bytes]]:
    """Returns the first column of each statement, as text. Cancelling it closes `db`."""
    quote = pq.Escaping(db.pgconn).escape_literal
    quoted = {name.encode(): quote(str(value).encode()) for name, value in parameters.items()}
    db.pgconn.send_query(script.encode() % quoted)
    try:
        results = await _results(db.pgconn)
    except asyncio.CancelledError:
        try:
            with suppress(psycopg.Error):
                await db.cancel_safe(timeout=5)  # Or the server would go on waiting for a lock.
        finally:
            await db.close()
        raise
    if (last := results[-1]).status == pq.ExecStatus.FATAL_ERROR:
        sqlstate = last.error_field(pq.DiagnosticField.SQLSTATE) or b""
        raise error_class(sqlstate.decode())(last.get_error_message(), info=last)
    return [[each.get_value(row, 0) or b"" for row in range(each.ntuples)] for each in results]


async def _results(pgconn: pq.abc.PGconn) -> list[pq.abc.PGresult]:
    loop = asyncio.get_running_loop()
    while pgconn.flush():
        await _until_ready(pgconn.socket, loop.add_writer, loop.remove_writer)
    results: list[pq.abc.PGresult] = []
    while True:
        while pgconn.is_busy():
            await _until_ready(pgconn.socket, loop.add_reader, loop.remove_reader)
            pgconn.consume_input()
        if (result := pgconn.get_result()) is None:
            return results
        results.append(result)


async def _until_ready(socket: int, watch: Any, unwatch: Any) -> None:
    ready = asyncio.Event()
    watch(socket, ready.set)
    try:
        await ready.wait()
    finally:
        unwatch(socket)
