"""The connections in fanline's pools, which a worker lends to its handlers."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from psycopg import AsyncConnection, AsyncTransaction, ProgrammingError
from psycopg.pq import TransactionStatus


class PoolConnection(AsyncConnection[Any]):
    lent = False
    """A handler has it, inside a transaction that only the worker may end."""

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
