"""A consumer: a name, and one handler for each event type that it wants."""

import inspect
import re
from collections.abc import Callable, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, get_args

from fanline.durations import Duration, to_seconds
from fanline.errors import UsageError
from fanline.event import MAX_TYPE_BYTES, is_name
from fanline.jobs import Job, Parent, define_job
from fanline.payload import PayloadDecoder, payload_decoder
from fanline.retry import Retry, RetryOption, RetryRules, rules_from

Function = TypeVar("Function", bound=Callable[..., Any])
Importance = Literal["low", "normal", "high"]

# RabbitMQ lets a quorum queue's consumer hold 2,000 deliveries, for 30 minutes each.
MAX_IN_FLIGHT = 2000
MAX_TIMEOUT_SECONDS = 20 * 60
MAX_RETRY_QUEUES = 64


@dataclass(frozen=True, eq=False)
class Handler:
    function: Callable[..., Any]
    transactional: bool
    capacity: int
    """Events in a batch if transactional, and events running at once if external."""
    timeout: float
    retry: RetryRules
    decode: PayloadDecoder
    broadcast: bool = True
    """False if its events always name the consumer as their target."""

    @property
    def name(self) -> str:
        return getattr(self.function, "__qualname__", type(self.function).__name__)


class Consumer:
    """Receives its own copy of every event of the types that it has handlers for.

    importance: when it yields to the timeline's backlog. A `low` one pauses first, then a
        `normal` one, and a `high` one never.
    """

    def __init__(self, name: str, *, importance: Importance = "high") -> None:
        check_consumer_name(name)
        if importance not in get_args(Importance):
            raise UsageError(f"importance={importance!r} is unknown. Use low, normal or high.")
        self.name = name
        self.importance = importance
        self.handlers: dict[str, Handler] = {}
        self.jobs: dict[str, Job] = {}
        self.lifespans: list[Callable[[Any], AbstractAsyncContextManager[None]]] = []

    def __repr__(self) -> str:
        return f"Consumer({self.name!r})"

    def transactional(
        self,
        *event_types: str,
        retry: RetryOption = None,
        timeout: Duration = 60,
        data: Any = Any,
        batch_size: int = 1000,
    ) -> Callable[[Function], Function]:
        """Registers `handler(events, db)`. What it writes through `db` happens exactly once."""
        _check_capacity("batch_size", batch_size)
        return self._registrar(event_types, True, batch_size, timeout, retry, data)

    def external(
        self,
        *event_types: str,
        retry: RetryOption = None,
        timeout: Duration = 60,
        data: Any = Any,
        concurrency: int = 100,
    ) -> Callable[[Function], Function]:
        """Registers `handler(event)`, for an effect outside PostgreSQL. It runs at least once."""
        _check_capacity("concurrency", concurrency)
        return self._registrar(event_types, False, concurrency, timeout, retry, data)

    def cron(
        self,
        expression: str,
        *,
        tz: str = "UTC",
        after: Parent | Iterable[Parent] = (),
        name: str | None = None,
        catch_up: bool = False,
        retry: RetryOption = None,
        timeout: Duration = 60,
    ) -> Callable[[Function], Function]:
        """Schedules `job(run)`, which is external, or `job(run, db)`, which is transactional.

        after: the jobs, of any consumer, whose run of the same tick must succeed first.
        catch_up: run every missed tick, and not only the latest.
        """
        from fanline.jobs_handler import JobHandler
        from fanline.jobs_schedule import Schedule

        schedule = Schedule.parse(expression, tz)

        def register(function: Function) -> Function:
            job = define_job(function, schedule, name, after, catch_up)
            if job.name in self.jobs:
                raise UsageError(f"{self!r} has two jobs named {job.name}. Give one a name=.")
            add = self._registrar(
                (job.event_type,), job.transactional, 1, timeout, retry, Any, broadcast=False
            )
            handler = JobHandler(job, to_seconds(timeout))
            add(handler.function)
            self.lifespans.append(handler.lifespan)
            self.jobs[job.name] = job
            return function

        return register

    def lifespan(self, function: Function) -> Function:
        """Registers `async def resources(pool)`, which yields once while a worker runs.

        Open clients before the `yield` and close them after it. `pool` is a psycopg pool of
        autocommit connections to fanline's database.
        """
        if not inspect.isasyncgenfunction(function):
            raise UsageError(f"Write `async def {function.__name__}(pool)` with one `yield` in it.")
        self.lifespans.append(asynccontextmanager(function))
        return function

    def retry_tiers_ms(self, default: Retry) -> set[int]:
        """The delays that this consumer needs queues for."""
        rules = [rule for handler in self.handlers.values() for rule in handler.retry.values()]
        tiers = default.tiers_ms.union(*(rule.tiers_ms for rule in rules))
        if len(tiers) > MAX_RETRY_QUEUES:
            raise UsageError(
                f"Consumer {self.name!r} has {len(tiers)} different retry delays, and each needs a "
                f"queue. Use at most {MAX_RETRY_QUEUES}: fewer retries, or a lower cap."
            )
        return tiers

    def _registrar(
        self,
        event_types: tuple[str, ...],
        transactional: bool,
        capacity: int,
        timeout: Duration,
        retry: RetryOption,
        data: Any,
        broadcast: bool = True,
    ) -> Callable[[Function], Function]:
        if not event_types or callable(event_types[0]):
            raise UsageError('Name the event type in the decorator, as in ("order.paid").')
        for event_type in event_types:
            check_event_type(event_type)
        seconds = to_seconds(timeout)
        if not 0 < seconds <= MAX_TIMEOUT_SECONDS:
            raise UsageError(f"timeout={timeout!r} is out of range. Use 1ms to 20m.")
        rules, decode = rules_from(retry), payload_decoder(data)

        def register(function: Function) -> Function:
            handler = Handler(function, transactional, capacity, seconds, rules, decode, broadcast)
            _check_signature(handler)
            for event_type in event_types:
                if event_type in self.handlers:
                    raise UsageError(
                        f"Consumer {self.name!r} has two handlers for {event_type!r}: "
                        f"{self.handlers[event_type].name} and {handler.name}. Merge them, or "
                        "move one to a consumer of its own."
                    )
                self.handlers[event_type] = handler
            return function

        return register


def check_consumer_name(name: str) -> None:
    # No dots, so that no consumer's queue can have the name of another's.
    if not isinstance(name, str) or not re.fullmatch(r"(?!amq$)[A-Za-z][\w-]{0,63}", name, re.A):
        raise UsageError(
            f"{name!r:.80} cannot name a consumer. Use up to 64 letters, digits, `-` and `_`, "
            "starting with a letter."
        )


def check_event_type(event_type: str) -> None:
    if not is_name(event_type, MAX_TYPE_BYTES):
        raise UsageError(
            f"{event_type!r:.80} cannot be an event type. Use text of 1 to {MAX_TYPE_BYTES} "
            'bytes, such as "order.paid".'
        )


def _check_capacity(option: str, value: int) -> None:
    if not isinstance(value, int) or not 1 <= value <= MAX_IN_FLIGHT:
        raise UsageError(f"{option}={value!r} is out of range. Use 1 to {MAX_IN_FLIGHT}.")


def _check_signature(handler: Handler) -> None:
    parameters = ("events", "db") if handler.transactional else ("event",)
    wanted = f"Write `async def {handler.name}({', '.join(parameters)})`."
    if not inspect.iscoroutinefunction(handler.function):
        raise UsageError(f"The handler {handler.name} is no coroutine function. {wanted}")
    try:
        inspect.signature(handler.function).bind(*parameters)
    except TypeError as error:
        raise UsageError(
            f"The handler {handler.name} has the wrong parameters. {wanted}"
        ) from error
