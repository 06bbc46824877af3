"""Connects to a database that has several hosts, of which one may be silent."""

import asyncio
from typing import Any, Self

from psycopg import AsyncConnection, OperationalError
from psycopg.conninfo import conninfo_attempts_async

_HEAD_START_SECONDS = 0.25


class AnyHostConnection(AsyncConnection[Any]):
    @classmethod
    async def connect(cls, conninfo: str = "", **options: Any) -> Self:
        """Each host has a head start on the next. libpq would wait out its whole time limit."""
        connect = super().connect
        if "," not in options.get("host", ""):
            return await connect(conninfo, **options)
        left, running = await conninfo_attempts_async(options), set[asyncio.Task[Self]]()
        try:
            while left or running:
                if left:
                    one: dict[str, Any] = left.pop(0)
                    running.add(asyncio.create_task(connect(conninfo, **one)))
                done, _ = await asyncio.wait(
                    running,
                    timeout=_HEAD_START_SECONDS if left else None,
                    return_when=asyncio.FIRST_COMPLETED,
                )
                for task in done:
                    running.remove(task)
                    try:
                        return task.result()
                    except OperationalError as error:
                        failure = error
            raise failure
        finally:
            for task in running:
                if not task.cancel() and not task.exception():
                    await task.result().close()
