"""What the worker asks of a transaction, and how a library with blocking calls provides it.

A plain `def` handler's transaction runs in one thread, which never commits of its own accord: the
event loop tells it to, once the handler has returned in time. Otherwise the loop shuts the
connection's socket, and PostgreSQL rolls back.
"""

import os
import socket
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any, Protocol

from fanline.django import connections as django_support
from fanline.errors import ServerAway, UsageError
from fanline.postgres import drivers
from fanline.postgres.driver_errors import raised_as_psycopg
from fanline.postgres.drivers import Parameters, Rows
from fanline.text import one_line
from fanline.worker.threads import Threads

# Or a query would run on after its socket is shut, and keep its locks.
_WATCH_SOCKET = "SET LOCAL client_connection_check_interval = 500"


Block = Callable[[Any], AbstractContextManager[None]]


class BrokenTransaction(Exception):
    """The handler left its transaction aborted or ended."""


class Transaction(Protocol):
    """Used once. Apart from `call`, it raises psycopg's errors whatever the driver."""

    hooks: Sequence[Callable[[], object]] = ()
    """After the commit, the on-commit hooks that are still to be run."""

    @property
    def ended(self) -> bool:
        """Whether the handler is known to have ended or aborted it."""

    async def begin(self, query: str, parameters: Mapping[str, str]) -> list[str]:
        """Begins it with a query for one column of text."""

    async def execute(self, statement: str, parameters: Parameters) -> Rows: ...

    async def call(self, function: Callable[..., Any], first: object, block: Block) -> None:
        """Runs `function(first, db)` inside `block(db)`."""

    async def commit(self, query: str) -> None:
        """Runs a last statement, and commits."""

    async def close(self, *, in_use: bool = False, reconnect: bool = False) -> None:
        """Undoes what is not committed.

        in_use: the handler still runs, so cut it off.
        reconnect: it met an outage, which may outlast itself in this connection. Open another.
        """


class Blocking(Transaction):
    """A subclass supplies the blocking calls, and `_run` says where they run."""

    db: Any = None

    async def begin(self, query: str, parameters: Mapping[str, str]) -> list[str]:
        def start() -> Rows:
            self._connect()
            return drivers.execute(self.db, query, parameters)

        return [text for (text,) in await self._run_own(start)]

    async def execute(self, statement: str, parameters: Parameters) -> Rows:
        return await self._run_own(lambda: drivers.execute(self.db, statement, parameters))

    async def commit(self, query: str) -> None:
        def finish() -> Rows:
            rows = drivers.execute(self.db, query, {})
            self._commit()
            return rows

        await self._run_own(finish)

    async def _run_own(self, function: Callable[[], Rows]) -> Rows:
        with raised_as_psycopg():
            rows: Rows = await self._run(function)
        return rows

    def _connect(self) -> Any:
        try:
            return self._begin()
        except UsageError:
            raise
        except Exception as error:  # Each driver and pool has its own classes for this.
            cause = one_line(str(error).partition("\n")[0] or type(error).__name__).rstrip(".")
            raise ServerAway(
                f"Cannot open a handler's transaction: {cause}. Check that PostgreSQL runs, and "
                "the application's database settings."
            ) from error

    @abstractmethod
    async def _run(self, function: Callable[..., Any], *arguments: object) -> Any: ...

    @abstractmethod
    def _begin(self) -> Any:
        """Sets `db`, and returns the driver's connection."""

    @abstractmethod
    def _commit(self) -> None: ...

    @abstractmethod
    def _close(self, reconnect: bool = False) -> None:
        """Works in any state, and raises nothing."""

    def _flush(self) -> None:
        """Writes what the library has held back."""

    def _detach(self) -> None:
        """Tells the library's pool not to wait for a connection whose thread is stuck."""


class InThread(Blocking):
    def __init__(self, threads: Threads) -> None:
        self._threads = threads
        self._thread = threads.take()
        self._socket: socket.socket | None = None

    async def call(self, function: Callable[..., Any], first: object, block: Block) -> None:
        def handle() -> None:
            with block(self.db):
                function(first, self.db)
                self._flush()

        await self._run(handle)

    async def close(self, *, in_use: bool = False, reconnect: bool = False) -> None:
        try:
            if not self._thread.spoiled:
                await self._run(self._close_and_tidy_up, reconnect)
            elif self._socket:
                self._detach()
        finally:
            if self._socket:
                self._socket.close()
            self._threads.give_back(self._thread, if_spoiled=self._close)

    async def _run(self, function: Callable[..., Any], *arguments: object) -> Any:
        try:
            return await self._thread.call(function, *arguments)
        finally:
            if self._thread.spoiled and self._socket:
                with suppress(OSError):
                    self._socket.shutdown(socket.SHUT_RDWR)

    def _close_and_tidy_up(self, reconnect: bool) -> None:
        self._close(reconnect)
        with suppress(Exception):  # A connection that is lost, and will be opened anew.
            django_support.tidy_up()

    def _connect(self) -> None:
        # A duplicate, since the driver may close its descriptor and another socket get the number.
        self._socket = socket.socket(fileno=os.dup(super()._connect().fileno()))
        drivers.execute(self.db, _WATCH_SOCKET, {})
