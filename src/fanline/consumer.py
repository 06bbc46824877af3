"""A consumer: a name, and one handler for each event type that it wants."""

import inspect
from collections.abc import Callable, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Literal, TypeVar, get_args

from fanline.durations import Duration, to_seconds
from fanline.errors import UsageError
from fanline.event import check_consumer_name, check_event_type, is_name
from fanline.handler import Handler, check_signature, data_type, is_async, name_of, runner
from fanline.jobs import Job, Parent, define_job
from fanline.middleware import Middleware, around, check_middleware
from fanline.payload import payload_decoder
from fanline.retry import Retry, RetryOption, rules_from
from fanline.worker import transactions
from fanline.worker.threads import Threads

Function = TypeVar("Function", bound=Callable[..., Any])
Lifespan = Callable[[Any], AbstractAsyncContextManager[None]]
Importance = Literal["low", "normal", "high"]

# RabbitMQ lets a quorum queue's consumer hold 2,000 deliveries, for 30 minutes each.
MAX_IN_FLIGHT = 2000
MAX_TIMEOUT_SECONDS = 20 * 60
MAX_RETRY_QUEUES = 64
TASKS_AT_ONCE = 100
# Fewer, since each thread may hold a database connection of the application's.
THREADS_AT_ONCE = 10


class Consumer:
    """Receives its own copy of every event of the types that it has handlers for.

    importance: when it is held back under overload. A `low` one pauses first, then a
        `normal` one, and a `high` one never. The first two also gather larger batches.
    sensitive: names of fields and headers whose values are masked wherever fanline shows events.
    database_defaults: False gives its connections fanline's own settings, such as read committed,
        whatever defaults the database or the role has.
    """

    def __init__(
        self,
        name: str,
        *,
        importance: Importance = "high",
        sensitive: Iterable[str] = (),
        database_defaults: bool = True,
    ) -> None:
        check_consumer_name(name)
        if importance not in get_args(Importance):
            raise UsageError(f"importance={importance!r} is unknown. Use low, normal or high.")
        self.name = name
        self.importance = importance
        self.sensitive = [sensitive] if isinstance(sensitive, str) else list(sensitive)
        if not all(is_name(each, 255) for each in self.sensitive):
            raise UsageError('sensitive= takes names of fields and headers, as in ["iban"].')
        self.database_defaults = database_defaults
        self._middleware: list[Middleware] = []
        self.handlers: dict[str, Handler] = {}
        self.jobs: dict[str, Job] = {}
        self.lifespans: list[Lifespan] = []
        self.own_lifespans: list[Lifespan] = []
        """Those that get the worker's own pool, and not the one that it lends."""

    def __repr__(self) -> str:
        return f"Consumer({self.name!r})"

    def transactional(
        self,
        *event_types: str,
        retry: RetryOption = None,
        timeout: Duration = 60,
        data: Any = Any,
        batch_size: int = 1000,
        orm: Any = None,
    ) -> Callable[[Function], Function]:
        """Registers `handler(events, db)`. What it writes through `db` happens exactly once.

        orm: "django", or a SQLAlchemy sessionmaker or engine, whose connection or session `db`
            then is. By default `db` is a psycopg connection.
        """
        _check_capacity("batch_size", batch_size)
        return self._registrar(event_types, True, batch_size, timeout, retry, data, orm)

    def external(
        self,
        *event_types: str,
        retry: RetryOption = None,
        timeout: Duration = 60,
        data: Any = Any,
        concurrency: int | None = None,
    ) -> Callable[[Function], Function]:
        """Registers `handler(event)`, for an effect outside PostgreSQL. It runs at least once.

        concurrency: how many run at once in a worker. By default 100, or 10 for a plain `def`.
        """
        if concurrency is not None:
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
        orm: Any = None,
    ) -> Callable[[Function], Function]:
        """Schedules `job(run)`, which is external, or `job(run, db)`, which is transactional.

        after: the jobs, of any consumer, whose run of the same tick must succeed first.
        catch_up: run every missed tick, and not only the latest.
        """
        from fanline.jobs.schedule import Schedule
        from fanline.jobs.steps import Steps

        schedule = Schedule.parse(expression, tz)
        seconds, rules = _time_limit(timeout), rules_from(retry)

        def register(function: Function) -> Function:
            job = define_job(function, schedule, name, after, catch_up)
            if job.name in self.jobs:
                raise UsageError(f"{self!r} has two jobs named {job.name}. Give one a name=.")
            if orm is not None and not job.transactional:
                raise UsageError(f"orm= is for a transactional job. Write {job.name}(run, db).")
            steps = Steps(job, seconds, around(self.name, job.name, self._middleware))
            self._add([job.event_type], steps.handler(rules), orm)
            self.own_lifespans.append(steps.lifespan)
            self.jobs[job.name] = job
            return function

        return register

    def middleware(self, function: Function) -> Function:
        """Registers `def scope(call)`, which yields once around every call of a handler or job.

        `yield` raises what the call raised. The first that is registered is the outermost.
        """
        check_middleware(function)
        self._middleware.append(function)
        return function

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
        capacity: int | None,
        timeout: Duration,
        retry: RetryOption,
        data: Any,
        orm: Any = None,
    ) -> Callable[[Function], Function]:
        if not event_types or callable(event_types[0]):
            raise UsageError('Name the event type in the decorator, as in ("order.paid").')
        for event_type in event_types:
            check_event_type(event_type)
        seconds, rules = _time_limit(timeout), rules_from(retry)

        def register(function: Function) -> Function:
            check_signature(function, *(("events", "db") if transactional else ("event",)))
            threads = None if is_async(function) else Threads(name_of(function))
            kind, name = data_type(function, data), name_of(function)
            block = around(self.name, name, self._middleware)
            handler = Handler(
                function=function,
                transactional=transactional,
                capacity=capacity or (THREADS_AT_ONCE if threads else TASKS_AT_ONCE),
                timeout=seconds,
                retry=rules,
                decode=payload_decoder(kind),
                run=runner(function, transactional, threads, block),
                around=block,
                threads=threads,
                data=kind,
            )
            self._add(event_types, handler, orm)
            return function

        return register

    def _add(self, event_types: Iterable[str], handler: Handler, orm: Any) -> None:
        if handler.transactional:
            chosen = transactions.choose(orm, handler.name, handler.threads)
            handler = replace(handler, new_transaction=chosen, has_orm=orm is not None)
        for event_type in event_types:
            if event_type in self.handlers:
                raise UsageError(
                    f"Consumer {self.name!r} has two handlers for {event_type!r}: "
                    f"{self.handlers[event_type].name} and {handler.name}. Merge them, or "
                    "move one to a consumer of its own."
                )
        self.handlers.update(dict.fromkeys(event_types, handler))
        if handler.threads:
            self.own_lifespans.append(handler.threads.lifespan)
        if orm is not None:
            self.own_lifespans.append(partial(transactions.checked, chosen, handler.name))


def _check_capacity(option: str, value: int) -> None:
    if not isinstance(value, int) or not 1 <= value <= MAX_IN_FLIGHT:
        raise UsageError(f"{option}={value!r} is out of range. Use 1 to {MAX_IN_FLIGHT}.")


def _time_limit(timeout: Duration) -> float:
    seconds = to_seconds(timeout)
    if not 0 < seconds <= MAX_TIMEOUT_SECONDS:
        raise UsageError(f"timeout={timeout!r} is out of range. Use 1ms to 20m.")
    return seconds
