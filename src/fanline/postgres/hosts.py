"""Connects to a database that has several hosts, of which one may be silent."""

import asyncio
import time
from typing import Any, Self

from psycopg import AsyncConnection, Connection, OperationalError
from psycopg.conninfo import conninfo_attempts, conninfo_attempts_async

Options = dict[str, Any]

_HEAD_START_SECONDS = 0.25
_failed_at: dict[str, float] = {}
"""By its address, when a host last refused a connection or let its head start pass."""


class AnyHostConnection(AsyncConnection[Any]):
    @classmethod
    async def connect(cls, conninfo: str = "", **options: Any) -> Self:
        """Each host has a head start on the next. libpq would wait out its whole time limit."""
        connect = super().connect
        if "," not in options.get("host", ""):
            return await connect(conninfo, **options)
        left = sorted(await conninfo_attempts_async(options), key=_last_failure)
        running: dict[asyncio.Task[Self], Options] = {}
        causes = []
        try:
            while left or running:
                if left:
                    _failed_at.update({_address(h): time.monotonic() for h in running.values()})
                    host: Options = left.pop(0)
                    running[asyncio.create_task(connect(conninfo, **host))] = host
                done, _ = await asyncio.wait(
                    running,
                    timeout=_HEAD_START_SECONDS if left else None,
                    return_when=asyncio.FIRST_COMPLETED,
                )
                for task in done:
                    host = running.pop(task)
                    try:
                        return task.result()
                    except OperationalError as error:
                        causes.append(_note_failure(host, error))
            raise OperationalError("; ".join(causes))
        finally:
            for task in running:
                if not task.cancel() and not task.exception():
                    await task.result().close()


def connect_in_turn(options: Options) -> Connection[Any]:
    """For a thread. It has the process's knowledge of which hosts have failed."""
    if "," not in options.get("host", ""):
        return Connection.connect(**options)
    causes = []
    hosts: list[Options] = sorted(conninfo_attempts(options), key=_last_failure)
    for host in hosts:
        try:
            return Connection.connect(**host)
        except OperationalError as error:
            causes.append(_note_failure(host, error))
    raise OperationalError("; ".join(causes))


def cause_of(error: Exception) -> str:
    """libpq's reason, without the address before it and the advice after it."""
    return str(error).partition("\n")[0].rpartition("failed: ")[2]


def _note_failure(host: Options, error: Exception) -> str:
    _failed_at[_address(host)] = time.monotonic()
    return f"{host['host']}: {cause_of(error)}"


def _last_failure(host: Options) -> float:
    return _failed_at.get(_address(host), 0)


def _address(host: Options) -> str:
    return f"{host['host']}:{host.get('port')}"
