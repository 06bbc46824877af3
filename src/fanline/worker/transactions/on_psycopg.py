"""Transactions on fanline's own connections.

A handler's `commit()` and `rollback()` raise. Autocommit is off, so that what it writes after a
textual ROLLBACK is never committed.
"""

import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from typing import Any, cast

import psycopg
from psycopg.pq import TransactionStatus
from psycopg.rows import tuple_row

from fanline.postgres.database import Pool, connect_blocking
from fanline.postgres.drivers import Parameters, Rows
from fanline.postgres.pool_connection import LendingPool, PoolConnection
from fanline.postgres.scripts import run_script
from fanline.worker.threads import Threads
from fanline.worker.transactions.base import Block, InThread, Transaction

_OPEN = (TransactionStatus.INTRANS, TransactionStatus.INERROR)


class AsyncPsycopg(Transaction):
    """BEGIN and COMMIT share a round trip with the worker's statements."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._taken: PoolConnection | None = None

    @property
    def ended(self) -> bool:
        return _has_ended(self._db)

    async def begin(self, query: str, parameters: Mapping[str, str]) -> list[str]:
        self._db = self._taken = cast(PoolConnection, await self._pool.getconn())
        await self._db.set_autocommit(False)
        self._db.lent = True
        _, rows = await run_script(self._db, f"BEGIN; {query}", parameters)
        return [row.decode() for row in rows]

    async def execute(self, statement: str, parameters: Parameters) -> Rows:
        cursor = self._db.cursor(row_factory=tuple_row)
        await cursor.execute(statement.encode(), parameters)
        return [] if cursor.rownumber is None else await cursor.fetchall()

    async def call(self, function: Callable[..., Any], first: object, block: Block) -> None:
        with block(self._db):
            await function(first, self._db)

    async def commit(self, query: str) -> None:
        reset = cast(LendingPool, self._pool).reset_for(self._db).decode()
        await run_script(self._db, f"{query}; COMMIT; {reset}", {})
        self._db.is_reset = True

    async def close(self, *, in_use: bool = False, reconnect: bool = False) -> None:
        if (db := self._taken) is None:
            return
        try:
            if in_use or reconnect:
                await db.close()
            db.lent = False
            if db.pgconn.transaction_status in _OPEN:
                await db.rollback()
        finally:
            if db.pgconn.transaction_status == TransactionStatus.IDLE:
                await db.set_autocommit(True)
            else:
                await db.close()
            await self._pool.putconn(db)


class Connections:
    """A plain handler's. It has several while events run side by side, and keeps one after that."""

    def __init__(self) -> None:
        self._idle: list[psycopg.Connection[Any]] = []
        self._in_use = 0
        self._lock = threading.Lock()

    def take(self, pool: LendingPool) -> psycopg.Connection[Any]:
        with self._lock:
            db = self._idle.pop() if self._idle else None
        db = db or connect_blocking(pool)
        with self._lock:
            self._in_use += 1
        return db

    def give_back(self, db: psycopg.Connection[Any] | None) -> None:
        """None for one that cannot be used again."""
        with self._lock:
            self._in_use -= 1
            if db:
                self._idle.append(db)
            while len(self._idle) > self._in_use + 1:
                self._idle.pop(0).close()


class PlainPsycopg(InThread):
    def __init__(self, threads: Threads, connections: Connections, pool: Pool) -> None:
        super().__init__(threads)
        self._pool = cast(LendingPool, pool)
        self._connections = connections
        self._detached = False
        self._block = ExitStack()

    @property
    def ended(self) -> bool:
        return _has_ended(self.db)

    def _begin(self) -> Any:
        self.db = self._connections.take(self._pool)
        self._block.enter_context(self.db.transaction())
        return self.db

    def _detach(self) -> None:
        if self.db is not None:
            self._detached = True
            self._connections.give_back(None)

    def _commit(self) -> None:
        self._block.close()

    def _close(self, reconnect: bool = False) -> None:
        db, self.db = self.db, None
        if db is None:
            return
        try:
            with suppress(psycopg.Rollback), self._block:
                raise psycopg.Rollback
            db.rollback()  # Raises if the connection is lost.
            db.autocommit = True
            db.execute(self._pool.reset_for(db), prepare=False)
            db.autocommit = False
        except psycopg.Error:
            reconnect = True
        if reconnect or self._detached:
            db.close()
        db.row_factory, db.cursor_factory = tuple_row, psycopg.Cursor
        if not self._detached:
            self._connections.give_back(None if db.closed else db)


def _has_ended(db: psycopg.BaseConnection[Any]) -> bool:
    """A connection that broke is an outage, which the next statement brings out."""
    return not db.broken and db.pgconn.transaction_status != TransactionStatus.INTRANS
