"""Transactions on fanline's own connections."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import psycopg
from psycopg.pq import TransactionStatus
from psycopg.rows import tuple_row

from fanline.database import Connection, Pool, connect_blocking
from fanline.drivers import Parameters, Rows
from fanline.transactions.base import Hook


class Pooled:
    """For `async def`. It begins in one round trip, and commits in one."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._taken: Connection | None = None

    @property
    def ended(self) -> bool:
        return _has_ended(self._db)

    async def begin(self, statements: Sequence[str]) -> None:
        self._db = self._taken = await self._pool.getconn()
        await self._db.execute(";".join(["BEGIN", *statements]).encode(), prepare=False)

    async def execute(self, statement: str, parameters: Parameters) -> Rows:
        cursor = self._db.cursor(row_factory=tuple_row)
        await cursor.execute(statement.encode(), parameters)
        return [] if cursor.rownumber is None else await cursor.fetchall()

    async def call(self, function: Callable[..., Any], first: object) -> None:
        await function(first, self._db)

    async def commit(self, question: str, last: str) -> tuple[bool, Sequence[Hook]]:
        cursor = await self._db.execute(f"{question};{last};COMMIT".encode(), prepare=False)
        assert cursor.pgresult is not None
        return cursor.pgresult.get_value(0, 0) == b"t", ()  # Whatever the handler's row factory.

    async def close(self, *, in_use: bool = False) -> None:
        if (db := self._taken) is None:
            return
        try:
            if not (in_use or db.closed or db.info.transaction_status == TransactionStatus.IDLE):
                await db.rollback()
        finally:
            if in_use or db.info.transaction_status != TransactionStatus.IDLE:
                await db.close()
            db.row_factory = tuple_row
            await self._pool.putconn(db)


class PsycopgUnit:
    """For plain `def`. `idle` keeps the connection between two batches."""

    db: Any = None

    def __init__(self, pool: Pool, idle: list[psycopg.Connection[Any]]) -> None:
        self._options = cast(dict[str, Any], pool.kwargs)
        self._idle = idle

    @property
    def ended(self) -> bool:
        return _has_ended(self.db)

    def begin(self) -> Any:
        self.db = self._idle.pop() if self._idle else connect_blocking(self._options)
        return self.db

    def flush(self) -> None:
        """psycopg holds nothing back."""

    def commit(self) -> Sequence[Hook]:
        self.db.commit()
        return ()

    def close(self) -> None:
        db, self.db = self.db, None
        if db is None:
            return
        try:
            db.rollback()
        except psycopg.Error:
            db.close()
        else:
            db.row_factory = tuple_row
            self._idle.append(db)


def _has_ended(db: psycopg.BaseConnection[Any]) -> bool:
    """A connection that broke is an outage, which the next statement brings out."""
    return not db.broken and db.info.transaction_status != TransactionStatus.INTRANS
