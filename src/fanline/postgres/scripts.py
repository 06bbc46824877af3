"""Several statements in one round trip, for the worker's and the relay's own SQL."""

from collections.abc import Mapping
from typing import Any

from psycopg import AsyncConnection, errors, generators, pq


async def run_script(
    db: AsyncConnection[Any], script: str, parameters: Mapping[str, object]
) -> list[list[bytes]]:
    """Returns the first column of each statement, as text. libpq quotes the parameters.

    A cursor would cost twice the time, and without autocommit it sends a BEGIN of its own first.
    """
    quote = pq.Escaping(db.pgconn).escape_literal
    quoted = {name.encode(): quote(str(value).encode()) for name, value in parameters.items()}
    async with db.lock:
        db.pgconn.send_query(script.encode() % quoted)
        results = await db.wait(generators.execute(db.pgconn))
    for result in results:
        if result.status == pq.ExecStatus.FATAL_ERROR:
            raise errors.error_from_result(result)
    return [[each.get_value(row, 0) or b"" for row in range(each.ntuples)] for each in results]
