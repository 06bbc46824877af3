"""A consumer: a name, and one handler for each event type that it wants."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple, TypeVar, get_args

import msgspec

from fanline.durations import Duration, to_seconds
from fanline.errors import UsageError
from fanline.event import FROM, check_consumer_name, check_event_type, is_name
from fanline.forwarding import FORWARD_SECONDS, Forwarder
from fanline.handler import Handler, check_signature, data_type, is_async, name_of, runner
from fanline.jobs import Job, Parent, define_job
from fanline.limits import Limit, Per
from fanline.middleware import Middleware, around, check_middleware
from fanline.payload import payload_decoder
from fanline.retry import Retry, RetryOption, RetryRules, rules_from
from fanline.sequels import notice_type, on_notices
from fanline.sources import Exchange, Source
from fanline.worker import transactions
from fanline.worker.threads import Threads

Function = TypeVar("Function", bound=Callable[..., Any])
Lifespan = Callable[[Any], AbstractAsyncContextManager[None]]
SourceOption = str | Exchange | None
Importance = Literal["low", "normal", "high"]

# RabbitMQ lets a quorum queue's consumer hold 2,000 deliveries, for 30 minutes each.
MAX_IN_FLIGHT = 2000
MAX_TIMEOUT_SECONDS = 20 * 60
MAX_RETRY_QUEUES = 64
TASKS_AT_ONCE = 100
# Fewer, since each thread may hold a database connection of the application's.
THREADS_AT_ONCE = 10


class _Options(NamedTuple):
    """Those that every kind of handler has."""

    timeout: float
    retry: RetryRules
    data: Any
    source: Source | None

    @classmethod
    def of(
        cls, timeout: Duration, retry: RetryOption, data: Any, source: SourceOption
    ) -> "_Options":
        origin = None if source is None else Source.of(source)
        return cls(_time_limit(timeout), rules_from(retry), data, origin)


class Consumer:
    """Receives its own copy of every event of the types that it has handlers for.

    importance: when it is held back under overload. A `low` one pauses first, then a
        `normal` one, and a `high` one never. The first two also gather larger batches.
    ordered: handle the events of each key one after the other, in the order of their commits.
    sensitive: names of fields and headers whose values are masked wherever fanline shows events.
    database_defaults: False gives its connections fanline's own settings, such as read committed,
        whatever defaults the database or the role has.
    """

    def __init__(
        self,
        name: str,
        *,
        importance: Importance = "high",
        ordered: bool = False,
        sensitive: Iterable[str] = (),
        database_defaults: bool = True,
    ) -> None:
        check_consumer_name(name)
        if importance not in get_args(Importance):
            raise UsageError(f"importance={importance!r} is unknown. Use low, normal or high.")
        if not isinstance(ordered, bool):
            raise UsageError(f"ordered={ordered!r} is unclear. Use True or False.")
        self.name = name
        self.importance = importance
        self.ordered = ordered
        self.sensitive = [sensitive] if isinstance(sensitive, str) else list(sensitive)
        if not all(is_name(each, 255) for each in self.sensitive):
            raise UsageError('sensitive= takes names of fields and headers, as in ["iban"].')
        self.database_defaults = database_defaults
        self._middleware: list[Middleware] = []
        self.handlers: dict[str, Handler] = {}
        self.jobs: dict[str, Job] = {}
        self.forwarders: list[Forwarder] = []
        self.sources: dict[Source, set[str]] = {}
        """Each with an exchange's further binding keys."""
        self.lifespans: list[Lifespan] = []
        self.own_lifespans: list[Lifespan] = []
        """Those that get the worker's own pool, and not the one that it lends."""

    def __repr__(self) -> str:
        return f"Consumer({self.name!r})"

    def transactional(
        self,
        *event_types: str,
        source: SourceOption = None,
        retry: RetryOption = None,
        timeout: Duration = 60,
        data: Any = Any,
        batch_size: int = 1000,
        orm: Any = None,
        rate: str | None = None,
        max_running: int | None = None,
        per: Per | None = None,
    ) -> Callable[[Function], Function]:
        """Registers `handler(events, db)`. What it writes through `db` happens exactly once.

        source: another service's namespace, or an `Exchange`. By default, this installation.
        orm: "django", or a SQLAlchemy sessionmaker or engine, whose connection or session `db`
            then is. By default `db` is a psycopg connection.
        rate, max_running, per: as for `external`.
        """
        _check_event_types(event_types)
        _check_capacity("batch_size", batch_size)
        options, limit = _Options.of(timeout, retry, data, source), Limit.of(rate, max_running, per)

        def register(function: Function) -> Function:
            handler = self._handler(function, options, "events", "db")
            handler = replace(handler, batch_size=batch_size, limit=limit)
            self._add(self._subscribed(event_types, source), handler, orm)
            return function

        return register

    def external(
        self,
        *event_types: str,
        source: SourceOption = None,
        retry: RetryOption = None,
        timeout: Duration = 60,
        data: Any = Any,
        concurrency: int | None = None,
        batch_size: int | None = None,
        rate: str | None = None,
        max_running: int | None = None,
        per: Per | None = None,
        then: Callable[..., Any] | None = None,
        orm: Any = None,
    ) -> Callable[[Function], Function]:
        """Registers `handler(event)`, for an effect outside PostgreSQL. It runs at least once.

        concurrency: how many calls run at once in a worker. By default 100, or 10 for a plain
            `def`, or 1 for batches.
        batch_size: it takes a list of up to that many events, and may raise `SomeFailed`.
        rate: how many events may start across all workers, such as "20/s".
        max_running: how many calls may run at once across all workers.
        per: a function of the event. The limits hold for each of its values, which take turns.
        then: `record(event, result, db)`, which commits the result together with the inbox row.
        source, orm: as for `transactional`. The second is for `then`.
        """
        _check_event_types(event_types)
        for option, value in (("concurrency", concurrency), ("batch_size", batch_size)):
            if value is not None:
                _check_capacity(option, value)
        _check_capacity("concurrency * batch_size", (concurrency or 1) * (batch_size or 1))
        if orm is not None and then is None:
            raise UsageError("orm= is for the transaction of then=. Give both, or neither.")
        if then is not None and not callable(then):
            raise UsageError("then= takes a function, such as `def record(event, result, db)`.")
        options, limit = _Options.of(timeout, retry, data, source), Limit.of(rate, max_running, per)

        def register(function: Function) -> Function:
            handler = self._handler(function, options, "events" if batch_size else "event")
            usual = 1 if batch_size else THREADS_AT_ONCE if handler.threads else TASKS_AT_ONCE
            handler = replace(
                handler, batch_size=batch_size, concurrency=concurrency or usual, limit=limit
            )
            if then is not None:
                sequel = self._handler(then, options._replace(data=Any), "event", "result", "db")
                handler = replace(handler, then=self._equipped(sequel, orm))
            self._add(self._subscribed(event_types, source), handler, None)
            return function

        return register

    def on_dead(
        self,
        *event_types: str,
        source: SourceOption = None,
        retry: RetryOption = None,
        timeout: Duration = 60,
        data: Any = Any,
        orm: Any = None,
    ) -> Callable[[Function], Function]:
        """Registers `give_up(event, error, db)`. It commits once for each death of an event."""
        _check_event_types(event_types)
        options = _Options.of(timeout, retry, data, source)
        notices = _stored(list(map(notice_type, event_types)), options.source)

        def register(function: Function) -> Function:
            handler = self._handler(function, options, "event", "error", "db")
            self._add(notices, on_notices(handler), orm)
            return function

        return register

    def forward(
        self,
        *event_types: str,
        to: Exchange,
        source: SourceOption = None,
        retry: RetryOption = None,
        data: Any = Any,
    ) -> None:
        """Publishes these events to an exchange, at least once each, with their type as the key.

        data: the type that `fanline schema` shows. The body is the data as it was emitted.
        """
        _check_event_types(event_types)
        if not isinstance(to, Exchange):
            raise UsageError(f'to={to!r:.80} is no exchange. Write to=Exchange("name").')
        forwarder = Forwarder(to.name, event_types, data)
        options = _Options.of(FORWARD_SECONDS, retry, msgspec.Raw, source)
        handler = self._handler(forwarder.forward, options, "events")
        self._add(self._subscribed(event_types, source), replace(handler, batch_size=500), None)
        self.forwarders.append(forwarder)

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

    def _handler(
        self, function: Callable[..., Any], options: _Options, *parameters: str
    ) -> Handler:
        """One that runs one call at a time. It is transactional if it takes `db`."""
        check_signature(function, *parameters)
        name, transactional = name_of(function), "db" in parameters
        threads, kind = (
            None if is_async(function) else Threads(name),
            data_type(function, options.data),
        )
        block = around(self.name, name, self._middleware)
        return Handler(
            function=function,
            transactional=transactional,
            batch_size=1 if transactional else None,
            concurrency=1,
            timeout=options.timeout,
            retry=options.retry,
            decode=payload_decoder(kind),
            run=runner(function, transactional, threads, block),
            around=block,
            threads=threads,
            data=kind,
            source=options.source,
        )

    def _subscribed(self, event_types: Sequence[str], given: SourceOption) -> Sequence[str]:
        """Notes the source, and returns the types as they are stored."""
        if given is None:
            return event_types
        source = Source.of(given)
        for event_type in event_types:
            if FROM in event_type or {"*", "#"} & set(event_type.split(".")):
                raise UsageError(
                    f"{event_type!r:.80} is no single type of {source.label}. Name each type in "
                    f"full, without a wildcard or the word `{FROM.strip()}`."
                )
        self.sources.setdefault(source, set()).update(getattr(given, "keys", ()))
        return _stored(event_types, source)

    def _add(self, event_types: Sequence[str], handler: Handler, orm: Any) -> None:
        for event_type in event_types:
            if event_type in self.handlers:
                raise UsageError(
                    f"Consumer {self.name!r} has two handlers for {event_type!r}: "
                    f"{self.handlers[event_type].name} and {handler.name}. Merge them, or "
                    "move one to a consumer of its own."
                )
        handler = self._equipped(replace(handler, key=min(event_types)), orm)
        self.handlers.update(dict.fromkeys(event_types, handler))

    def _equipped(self, handler: Handler, orm: Any) -> Handler:
        """With its kind of transaction, and with what a worker must set up for it."""
        if handler.transactional:
            chosen = transactions.choose(orm, handler.name, handler.threads)
            handler = replace(handler, new_transaction=chosen, has_orm=orm is not None)
        if handler.threads:
            self.own_lifespans.append(handler.threads.lifespan)
        if orm is not None:
            self.own_lifespans.append(partial(transactions.checked, chosen, handler.name))
        return handler


def _stored(event_types: Sequence[str], source: Source | None) -> Sequence[str]:
    return [source.stored(each) for each in event_types] if source else event_types


def _check_event_types(event_types: tuple[str, ...]) -> None:
    if not event_types or callable(event_types[0]):
        raise UsageError('Name the event type in the decorator, as in ("order.paid").')
    for event_type in event_types:
        check_event_type(event_type)


def _check_capacity(option: str, value: int) -> None:
    if not isinstance(value, int) or not 1 <= value <= MAX_IN_FLIGHT:
        raise UsageError(f"{option}={value!r} is out of range. Use 1 to {MAX_IN_FLIGHT}.")


def _time_limit(timeout: Duration) -> float:
    seconds = to_seconds(timeout)
    if not 0 < seconds <= MAX_TIMEOUT_SECONDS:
        raise UsageError(f"timeout={timeout!r} is out of range. Use 1ms to 20m.")
    return seconds
