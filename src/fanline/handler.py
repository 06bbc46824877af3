"""A user's function with its options, in the one form that the worker can run."""

import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, get_args, get_origin

import msgspec

from fanline.django import connections as django_support
from fanline.errors import UsageError
from fanline.event import Event, InvalidData
from fanline.payload import PayloadDecoder
from fanline.retry import RetryRules
from fanline.worker.threads import Threads
from fanline.worker.transactions import NewTransaction


@dataclass(frozen=True, eq=False)
class Handler:
    function: Callable[..., Any]
    transactional: bool
    capacity: int
    """Events in a batch if transactional, and events running at once if external."""
    timeout: float
    retry: RetryRules
    decode: PayloadDecoder
    run: Callable[..., Awaitable[object]]
    """What the worker calls, with `(event)` or with `(events, transaction)`."""
    threads: Threads | None = None
    """For a plain `def`."""
    new_transaction: NewTransaction | None = None
    has_orm: bool = False
    broadcast: bool = True
    """False if its events always name the consumer as their target."""

    @property
    def name(self) -> str:
        return name_of(self.function)

    def read(self, payload: msgspec.Raw) -> Any:
        """An event's data, as the type that the handler declared."""
        try:
            return self.decode(payload)
        except Exception as error:  # A declared type's validators can raise anything.
            raise InvalidData(f"The data does not fit {self.name}: {error}") from None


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
    function: Callable[..., Any], transactional: bool, threads: Threads | None
) -> Callable[..., Awaitable[object]]:
    if threads:
        function = _refusing_coroutines(function)
    if transactional:
        return lambda events, transaction: transaction.call(function, events)
    if threads:
        return partial(threads.call, function)
    if django_support.is_set_up():
        return partial(django_support.mending_connections, function)
    return function


def _refusing_coroutines(function: Callable[..., Any]) -> Callable[..., None]:
    def call(*arguments: object) -> None:
        if inspect.iscoroutine(result := function(*arguments)):
            result.close()
            raise TypeError(
                f"{name_of(function)} returned a coroutine, which nothing would await. Write it, "
                "and any decorator on it, as `async def`."
            )

    return call
