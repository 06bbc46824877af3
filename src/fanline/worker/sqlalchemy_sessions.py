"""Ends the SQLAlchemy sessions that a call has left open, as a web framework does after a request.

It listens to all sessions and engines, since an external handler's are unknown to fanline.
"""

import asyncio
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from typing import Any

from fanline.postgres.sessions import changes_the_session

_CHANGED = "fanline: the session was changed"
_begun: ContextVar[list[tuple[Any, object]] | None] = ContextVar("fanline_begun", default=None)
"""The transactions that the running call has begun, each with its task if the driver is async."""


def is_in_use() -> bool:
    return "sqlalchemy.orm" in sys.modules


@contextmanager
def ended_after_call() -> Iterator[None]:
    """For a plain handler, in its thread."""
    if not is_in_use():
        yield
        return
    _listen()
    _begun.set(begun := list[Any]())
    try:
        yield
    finally:
        _close([transaction for transaction, _ in begun])


@asynccontextmanager
async def ended_after_async_call() -> AsyncIterator[None]:
    """Other calls may share a plain session with this one, so that is closed only if it failed."""
    _listen()
    _begun.set(begun := list[Any]())
    try:
        yield
    finally:
        _close([each for each, task in begun if task is None and not each.is_active])
        if own := [each for each, task in begun if task is asyncio.current_task()]:
            from sqlalchemy.util import greenlet_spawn

            await greenlet_spawn(_close, own)


def _close(transactions: list[Any]) -> None:
    for transaction in transactions:
        if transaction.session.get_transaction() is transaction:
            with suppress(Exception):  # The pool drops a connection that cannot roll back.
                transaction.session.close()


@cache
def _listen() -> None:
    from sqlalchemy import Engine, Pool, event
    from sqlalchemy.orm import Session

    @event.listens_for(Session, "after_transaction_create")
    def note_transaction(session: Any, transaction: Any) -> None:
        if (begun := _begun.get()) is not None and transaction.parent is None:
            asyncio_part = sys.modules.get("sqlalchemy.ext.asyncio")
            is_async = asyncio_part and asyncio_part.async_session(session)
            begun[:] = [each for each in begun if each[0].session.get_transaction() is each[0]]
            begun.append((transaction, asyncio.current_task() if is_async else None))

    @event.listens_for(Engine, "before_cursor_execute")
    def note_change(connection: Any, _cursor: object, statement: str, *_: object) -> None:
        if _begun.get() is not None and changes_the_session(statement):
            connection.info[_CHANGED] = True

    @event.listens_for(Pool, "checkin")
    def drop_if_changed(_connection: object, record: Any) -> None:
        if record.info.get(_CHANGED):
            record.invalidate()
