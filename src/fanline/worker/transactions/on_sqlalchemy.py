"""A transaction on a SQLAlchemy session, plain or asynchronous."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from sqlalchemy import Connection, Engine, event
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.orm import Session, SessionTransaction, scoped_session, sessionmaker
from sqlalchemy.util import greenlet_spawn

from fanline.errors import UsageError
from fanline.postgres.drivers import class_names
from fanline.worker.transactions.base import BrokenTransaction, Hook, OnUnit


def session_factory(orm: Any, handler: str, *, asynchronous: bool) -> Callable[[], Any]:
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
    factory: Callable[[], Any] = orm
    return factory


class SessionUnit:
    db: Any = None

    def __init__(self, factory: Callable[[], Any]) -> None:
        self._factory = factory
        self._root: SessionTransaction | None = None

    @property
    def ended(self) -> bool:
        return self.db.get_transaction() is not self._root or not self.db.is_active

    def begin(self) -> Any:
        self.session = self._factory()
        self.db = getattr(self.session, "sync_session", self.session)
        self._root = self.db.begin()
        event.listen(self.db, "after_begin", self._refuse_another)
        self.connection: Connection = self.db.connection()
        return self.connection.connection.driver_connection

    def flush(self) -> None:
        if not self.ended:
            self.db.flush()

    def commit(self) -> Sequence[Hook]:
        self.db.commit()
        return ()

    def detach(self) -> None:
        with suppress(SQLAlchemyError):
            self.connection.detach()

    def close(self, reconnect: bool = False) -> None:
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


class InGreenlet(OnUnit):
    """An async session is a plain one whose calls run in a greenlet."""

    _unit: SessionUnit

    async def call(self, function: Callable[..., Any], first: object) -> None:
        await function(first, self._unit.session)
        await self._run(self._unit.flush)

    async def close(self, *, in_use: bool = False, reconnect: bool = False) -> None:
        await self._run(self._cut_off if in_use else partial(self._unit.close, reconnect))

    async def _run(self, function: Callable[..., Any], *arguments: object) -> Any:
        return await greenlet_spawn(function, *arguments)

    def _cut_off(self) -> None:
        with suppress(SQLAlchemyError):
            self._unit.connection.invalidate()
