"""A nested transaction, on whichever connection a test has."""

from contextlib import nullcontext
from typing import Any

from fanline.postgres.drivers import class_names


def savepoint(db: Any) -> Any:
    """For `with`, or for `async with` if `db` is asynchronous."""
    if any(name.startswith("django.") for name in class_names(db)):
        from django.db.transaction import atomic

        return atomic(db.alias)
    begin = getattr(db, "begin_nested", None) or getattr(db, "transaction", nullcontext)
    return begin()
