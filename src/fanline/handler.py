"""A user's function with its options, in the one form that the worker can run."""

import inspect
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, get_args, get_origin

import msgspec

from fanline.django import connections as django_support
from fanline.errors import UsageError
from fanline.event import Event, InvalidData
from fanline.limits import Limit
from fanline.middleware import Around
from fanline.payload import PayloadDecoder
from fanline.retry import RetryRules
from fanline.sources import Source
from fanline.worker import sqlalchemy_sessions
from fanline.worker.threads import Threads
from fanline.worker.transactions import NewTransaction

if TYPE_CHECKING:
    from fanline.worker.transactions.base import Transaction


@dataclass(frozen=True, eq=False)
class Handler:
    function: Callable[..., Any]
    transactional: bool
    batch_size: int | None
    """None if it takes one event, and no list."""
    concurrency: int
    """How many calls run at once in a worker."""
    timeout: float
    retry: RetryRules
    decode: PayloadDecoder
    run: Callable[..., Awaitable[object]]
    """What the worker calls, with `(event)`, `(events)` or `(events, transaction)`."""
    around: Around
    threads: Threads | None = None
    """For a plain `def`."""
    new_transaction: NewTransaction | None = None
    has_orm: bool = False
    broadcast: bool = True
    """False if its events always name the consumer as their target."""
    data: Any = Any
    """The type of its events' data."""
    before: Callable[[list[Event]], Awaitable[None]] | None = None
    """What must be committed before a transactional handler's transaction takes its snapshot."""
    key: str = ""
    """Its lowest event type, which outlasts a renamed function. Its state is stored under this."""
    limit: Limit | None = None
    then: "Handler | None" = None
    """What commits an external handler's result."""
    source: Source | None = None

    @property
    def capacity(self) -> int:
        """How many of its events run at once in a worker."""
        return self.concurrency * (self.batch_size or 1)

    @property
    def name(self) -> str:
        return name_of(self.function)

    def as_sent(self, event: Event) -> Event:
        """With the id, the type and the key that its source gave it."""
        if (source := self.source) is None:
            return event
        stored, plain_id = event.event_id, source.plain(event.event_id)
        return msgspec.structs.replace(
            event,
            event_id=plain_id,
            event_type=source.plain(event.event_type),
            key=event.key and source.plain(event.key),
            id_scope=event.id_scope + stored[len(plain_id) :],
            source=source.name,
        )

    def read(self, payload: msgspec.Raw) -> Any:
        """An event's data, as the type that the handler declared."""
        try:
            return self.decode(payload)
        except Exception as error:  # A declared type's validators can raise anything.
            why = str(error)
            # pydantic's own text quotes the input.
            if type(error).__module__.startswith("pydantic_core") and hasattr(error, "errors"):
                faults = error.errors(include_input=False)
                why = "; ".join(f"{'.'.join(map(str, f['loc']))}: {f['msg']}" for f in faults)
            raise InvalidData(f"The data does not fit {self.name}: {why}") from None


def name_of(function: object) -> str:
    while isinstance(function, partial):
        function = function.func
    return getattr(function, "__qualname__", type(function).__name__)


def is_async(function: Callable[..., Any]) -> bool:
    """Also behind a plain decorator, whose coroutine a thread would drop without a word."""
    forms = (function, inspect.unwrap(function), type(function).__call__)
    return any(map(inspect.iscoroutinefunction, forms))


def check_signature(function: Callable[..., Any], *parameters: str) -> None:
    name = name_of(function)
    wanted = f"Write `def {name}({', '.join(parameters)})`, with or without `async`."
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise UsageError(f"The handler {name} has a `yield`, so it would never run. {wanted}")
    try:
        inspect.signature(function).bind(*parameters)
    except TypeError as error:
        raise UsageError(f"The handler {name} has the wrong parameters. {wanted}") from error


def data_type(function: Callable[..., Any], given: Any) -> Any:
    """`data=`, or else the `Order` of an `Event[Order]` on the first parameter."""
    annotated = _annotated_data(function)
    if given is Any:
        return annotated
    if _is_class(annotated) and _is_class(given) and annotated not in given.__mro__:
        raise UsageError(
            f"The handler {name_of(function)} takes Event[{annotated.__name__}], but has "
            f"data={given.__name__}. Make them agree, or leave data= out."
        )
    return given


def _annotated_data(function: Callable[..., Any]) -> Any:
    hint = next(iter(inspect.signature(function).parameters.values())).annotation
    if isinstance(hint, str):
        try:
            hint = eval(hint, getattr(inspect.unwrap(function), "__globals__", {}))
        except NameError:  # Imported for the type checker only.
            return Any
    return next((get_args(h)[0] for h in (hint, *get_args(hint)) if get_origin(h) is Event), Any)


def _is_class(kind: Any) -> bool:
    return isinstance(kind, type) and kind is not Any and not getattr(kind, "_is_protocol", False)


def runner(
    function: Callable[..., Any], transactional: bool, threads: Threads | None, around: Around
) -> Callable[..., Awaitable[object]]:
    """Each call starts clean, and runs inside the middleware, in its own thread and context."""

    @contextmanager
    def plain_call(events: Sequence[Event], db: Any) -> Iterator[None]:
        with sqlalchemy_sessions.ended_after_call(), around(events, db):
            yield

    def call_in_thread(first: Any) -> object:
        with plain_call(first if type(first) is list else [first], None):
            return function(first)

    async def call(first: Any, transaction: "Transaction | None" = None) -> object:
        if transaction:
            block = partial(plain_call if threads else around, first)
            await transaction.call(function, first, block)
            return None
        with around(first if type(first) is list else [first], None):
            return await function(first)

    async def call_and_tidy_up(*arguments: Any) -> object:
        if not (django_support.is_set_up() or sqlalchemy_sessions.is_in_use()):
            return await call(*arguments)
        async with AsyncExitStack() as stack:
            if django_support.is_set_up():
                await stack.enter_async_context(django_support.like_an_async_request())
            if sqlalchemy_sessions.is_in_use():
                await stack.enter_async_context(sqlalchemy_sessions.ended_after_async_call())
            return await call(*arguments)

    if not threads:
        return call_and_tidy_up
    function = _refusing_coroutines(function)
    return call if transactional else partial(threads.call, call_in_thread)


def _refusing_coroutines(function: Callable[..., Any]) -> Callable[..., object]:
    def call(*arguments: object) -> object:
        if inspect.iscoroutine(result := function(*arguments)):
            result.close()
            raise TypeError(
                f"{name_of(function)} returned a coroutine, which nothing would await. Write it, "
                "and any decorator on it, as `async def`."
            )
        return result

    return call
