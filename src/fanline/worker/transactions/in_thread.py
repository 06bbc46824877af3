"""A plain `def` handler's transaction, all of which runs in one thread.

The thread never commits of its own accord: the event loop tells it to, once the handler has
returned in time. Otherwise the loop shuts the connection's socket, and PostgreSQL rolls back.
"""

import os
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from fanline.worker.threads import Threads
from fanline.worker.transactions.base import OnUnit, Unit

# Or a query would run on after the cut, and keep its locks.
_NOTICE_A_CUT = "SET LOCAL client_connection_check_interval = 500"


class InThread(OnUnit):
    def __init__(self, unit: Unit, threads: Threads) -> None:
        super().__init__(unit)
        self._threads = threads
        self._thread = threads.take()
        self._socket: socket.socket | None = None

    async def call(self, function: Callable[..., Any], first: object) -> None:
        def handle() -> None:
            function(first, self._unit.db)
            self._unit.flush()

        await self._run(handle)

    async def close(self, *, in_use: bool = False, reconnect: bool = False) -> None:
        try:
            if not self._thread.spoiled:
                await self._run(self._unit.close, reconnect)
            elif self._socket:
                self._unit.detach()
        finally:
            if self._socket:
                self._socket.close()
            self._threads.give_back(self._thread, if_spoiled=self._unit.close)

    async def _run(self, function: Callable[..., Any], *arguments: object) -> Any:
        try:
            return await self._thread.call(function, *arguments)
        finally:
            if self._thread.spoiled and self._socket:
                with suppress(OSError):
                    self._socket.shutdown(socket.SHUT_RDWR)

    def _connect(self) -> None:
        connection = super()._connect()
        # A duplicate, since the driver may close its descriptor and another socket get the number.
        self._socket = socket.socket(fileno=os.dup(connection.fileno()))
        self._execute(_NOTICE_A_CUT, {})
