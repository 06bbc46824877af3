"""The connections that a worker lends to its handlers, and the pool that they come back to."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from psycopg import (
    AsyncConnection,
    AsyncCursor,
    AsyncTransaction,
    BaseConnection,
    Error,
    ProgrammingError,
)
from psycopg.pq import TransactionStatus
from psycopg.rows import tuple_row
from psycopg_pool import AsyncConnectionPool

from fanline.postgres.hosts import AnyHostConnection
from fanline.postgres.scripts import run_script
from fanline.postgres.sessions import RESET


class PoolConnection(AnyHostConnection):
    lent = False
    """A handler has it, inside a transaction that only the worker may end."""
    is_reset = False
    """Nothing has used its session since that was reset."""

    async def commit(self) -> None:
        self._refuse_if_lent("call commit()")
        await super().commit()

    async def rollback(self) -> None:
        self._refuse_if_lent("call rollback()")
        await super().rollback()

    @asynccontextmanager
    async def transaction(
        self, savepoint_name: str | None = None, force_rollback: bool = False
    ) -> AsyncIterator[AsyncTransaction]:
        # After a textual ROLLBACK the block would be no savepoint, and would commit.
        if self.pgconn.transaction_status == TransactionStatus.IDLE:
            self._refuse_if_lent("begin a transaction")
        async with super().transaction(savepoint_name, force_rollback) as block:
            yield block

    def _refuse_if_lent(self, action: str) -> None:
        if self.lent:
            raise ProgrammingError(
                f"A transactional handler must not {action}. fanline commits when the "
                "handler returns, and rolls back when it raises."
            )


class Pool(AsyncConnectionPool[AsyncConnection[Any]]):
    async def putconn(self, conn: AsyncConnection[Any]) -> None:
        """The others have most likely broken with this one, and each would fail a call."""
        is_broken = conn.broken
        await super().putconn(conn)
        if is_broken:
            await self.drain()


class LendingPool(Pool):
    """Resets each connection that comes back, so that no call's session state reaches another."""

    own_session = ""
    """The statement that follows a reset, if any. It takes the backend's `pid`."""

    def reset_for(self, db: BaseConnection[Any]) -> bytes:
        return f"{RESET}; {self.own_session % {'pid': db.info.backend_pid}}".encode()

    async def putconn(self, conn: AsyncConnection[Any]) -> None:
        assert isinstance(conn, PoolConnection)
        is_reset, conn.is_reset = conn.is_reset, False
        conn.row_factory, conn.cursor_factory = tuple_row, AsyncCursor
        try:
            if not conn.closed:
                await conn.set_autocommit(True)
                await conn.set_isolation_level(None)
                await conn.set_read_only(None)
                if not is_reset:
                    await run_script(conn, self.reset_for(conn).decode(), {})
        except Error:
            await conn.close()
        finally:
            await super().putconn(conn)
