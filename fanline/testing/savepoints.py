"""A nested transaction, on whichever connection a test has."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext
from typing import Any

from fanline.drivers import class_names


@contextmanager
def savepoint(db: Any) -> Iterator[None]:
    with _block(db):
        yield


@asynccontextmanager
async def savepoint_async(db: Any) -> AsyncIterator[None]:
    async with _block(db):
        yield


def _block(db: Any) -> Any:
    if any(name.startswith("django.") for name in class_names(db)):
        from django.db.transaction import atomic

        return atomic(db.alias)
    begin = getattr(db, "begin_nested", None) or getattr(db, "transaction", nullcontext)
    return begin()
