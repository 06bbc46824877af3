"""A transaction on a SQLAlchemy session, plain or asynchronous."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from sqlalchemy import Connection, Engine, event
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.orm import Session, SessionTransaction, scoped_session, sessionmaker
from sqlalchemy.util import greenlet_spawn

from fanline.errors import UsageError
from fanline.postgres.drivers import class_names
from fanline.worker.threads import Threads
from fanline.worker.transactions.base import Block, Blocking, BrokenTransaction, InThread


def maker_of(orm: Any, handler: str, *, asynchronous: bool) -> Any:
    """What makes a new session for each batch."""
    if isinstance(orm, Engine):
        orm = sessionmaker(orm)
    elif "sqlalchemy.AsyncEngine" in class_names(orm):
        from sqlalchemy.ext.asyncio import async_sessionmaker  # It needs greenlet.

        orm = async_sessionmaker(orm)
    maker = orm.session_factory if isinstance(orm, scoped_session) else orm
    if not isinstance(session_class := getattr(maker, "class_", None), type):
        raise UsageError(
            f"The orm= of {handler} is a {type(orm).__name__}. Pass a sessionmaker, an "
            "async_sessionmaker or an engine: each batch gets a new session."
        )
    if issubclass(session_class, Session) == asynchronous:
        kind, form = ("plain", "a plain `def`") if asynchronous else ("async", "`async def`")
        raise UsageError(f"The orm= of {handler} makes {kind} sessions. Write it as {form}.")
    return orm


class _OnSession(Blocking):
    _maker: Callable[[], Any]
    _root: SessionTransaction | None = None

    @property
    def ended(self) -> bool:
        return self.db.get_transaction() is not self._root or not self.db.is_active

    def _begin(self) -> Any:
        self.session = self._maker()
        self.db = getattr(self.session, "sync_session", self.session)
        self._root = self.db.begin()
        event.listen(self.db, "after_begin", self._refuse_another)
        self.connection: Connection = self.db.connection()
        return self.connection.connection.driver_connection

    def _flush(self) -> None:
        if not self.ended:
            self.db.flush()

    def _commit(self) -> None:
        self.db.commit()

    def _detach(self) -> None:
        with suppress(SQLAlchemyError):
            self.connection.detach()

    def _close(self, reconnect: bool = False) -> None:
        if self._root is None:
            return
        if reconnect:
            with suppress(SQLAlchemyError):
                self.db.invalidate()
        with suppress(SQLAlchemyError):  # The pool drops a connection that cannot roll back.
            self.db.close()
        with suppress(SQLAlchemyError):
            event.remove(self.db, "after_begin", self._refuse_another)

    def _refuse_another(self, _: Session, begun: SessionTransaction, on: Connection) -> None:
        """After a rollback or a cut, a session would go on in a transaction without the guard."""
        if begun.parent is None and begun is not self._root:
            on.invalidate()
            raise BrokenTransaction(
                "The handler's transaction has ended. Leave commit and rollback to fanline, and "
                "use `begin_nested()` for a part that may fail."
            )


class PlainSession(_OnSession, InThread):
    def __init__(self, threads: Threads, maker: Callable[[], Any]) -> None:
        super().__init__(threads)
        self._maker = maker


class AsyncSession(_OnSession):
    """An async session is a plain one whose calls run in a greenlet."""

    def __init__(self, maker: Callable[[], Any]) -> None:
        self._maker = maker

    async def call(self, function: Callable[..., Any], first: object, block: Block) -> None:
        with block(self.session):
            await function(first, self.session)
            await self._run(self._flush)

    async def close(self, *, in_use: bool = False, reconnect: bool = False) -> None:
        await self._run(self._cut_off if in_use else partial(self._close, reconnect))

    async def _run(self, function: Callable[..., Any], *arguments: object) -> Any:
        return await greenlet_spawn(function, *arguments)

    def _cut_off(self) -> None:
        with suppress(SQLAlchemyError):
            self.connection.invalidate()
