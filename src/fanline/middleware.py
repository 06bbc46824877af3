"""What an app wraps around every call of a consumer's handlers and jobs."""

import inspect
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from fanline.errors import UsageError
from fanline.event import Event


@dataclass(frozen=True, slots=True)
class Call:
    consumer: str
    handler: str
    """The name of the handler's function, or of the job."""
    events: Sequence[Event]
    db: Any = None
    """What a transactional handler gets as its second argument."""


Middleware = Callable[[Call], Generator[None, None, object]]
Around = Callable[[Sequence[Event], Any], AbstractContextManager[None]]
"""Gives the block that one call runs in, for its events and its `db`."""

_NOTHING = nullcontext()


def check_middleware(function: Callable[..., Any]) -> None:
    name = getattr(function, "__name__", "middleware")
    if not inspect.isgeneratorfunction(function):
        raise UsageError(
            f"Write `def {name}(call)` with one `yield` in it. It is a plain `def` for async "
            "handlers too."
        )
    try:
        inspect.signature(function).bind("call")
    except TypeError as error:
        raise UsageError(f"A middleware has one parameter. Write `def {name}(call)`.") from error


def around(consumer: str, handler: str, middleware: list[Middleware]) -> Around:
    """It reads the list at each call, so a middleware may be added after its handlers."""

    def block(events: Sequence[Event], db: Any) -> AbstractContextManager[None]:
        return _nested(middleware, Call(consumer, handler, events, db)) if middleware else _NOTHING

    return block


@contextmanager
def _nested(middleware: list[Middleware], call: Call) -> Iterator[None]:
    """The first is the outermost. One that swallowed an error would turn it into a success."""
    failure = None
    with ExitStack() as stack:
        for each in middleware:
            stack.enter_context(contextmanager(each)(call))
        try:
            yield
        except BaseException as error:
            failure = error
            raise
    if failure is not None:
        raise failure
