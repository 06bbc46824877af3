"""Runs events through a consumer's handlers, and says what a worker would do with each."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from fanline import sequels
from fanline.consumer import Consumer
from fanline.diagnosis import diagnose
from fanline.errors import SomeFailed, UsageError
from fanline.event import Event, InvalidData
from fanline.handler import Handler
from fanline.outcome import Again, Dead, Policy, decide
from fanline.payload import encode_payload
from fanline.postgres import drivers
from fanline.retry_state import Reason, RetryState
from fanline.settings import Settings
from fanline.sources import Source
from fanline.splitting import culprit_among, split
from fanline.testing.events import savepoint

# It fails if the handler has swallowed a database error, as the worker's commit would.
_IS_INTACT = "SELECT 1"


@dataclass(frozen=True)
class Result:
    outcome: Literal["done", "retried", "parked", "dead", "held"]
    """An ordered consumer holds an event after one of its key that is not done."""
    error: BaseException | None = None
    delay: float | None = None
    """Seconds until it comes back, if it is retried or parked."""
    reason: Reason | None = None
    """Why it is dead."""


def run_event(consumer: Consumer, event: Event, db: object = None) -> Result:
    """For a plain `def` handler. A transactional one gets `db`, inside a savepoint."""
    return run_batch(consumer, [event], db)[0]


async def run_event_async(consumer: Consumer, event: Event, db: object = None) -> Result:
    """For an `async def` handler."""
    return (await run_batch_async(consumer, [event], db))[0]


def run_batch(consumer: Consumer, events: Iterable[Event], db: object = None) -> list[Result]:
    """One result for each event. A failed batch is split until the bad event stands alone."""
    try:
        # Plain handlers never suspend it, and Django refuses to run inside an event loop.
        _run(consumer, list(events), db, plain=True).send(None)
    except StopIteration as ended:
        return list(ended.value)
    raise AssertionError("A plain handler has awaited something.")


async def run_batch_async(
    consumer: Consumer, events: Iterable[Event], db: object = None
) -> list[Result]:
    return await _run(consumer, list(events), db, plain=False)


async def _run(consumer: Consumer, events: list[Event], db: object, plain: bool) -> list[Result]:
    payloads = [msgspec.Raw(encode_payload(event.data)) for event in events]
    handlers = [_handler_for(consumer, event, db, plain) for event in events]
    results = [Result("done")] * len(events)

    def is_held(at: int) -> bool:
        key = consumer.ordered and events[at].key
        return bool(key) and any(
            events[before].key == key and results[before].outcome != "done" for before in range(at)
        )

    async def attempt(handler: Handler, positions: list[int], guess: bool = True) -> None:
        batch = {}
        for at in positions:
            try:
                if is_held(at):
                    results[at] = Result("held")
                else:
                    batch[at] = replace(events[at], data=handler.read(payloads[at]))
            except InvalidData as invalid:
                results[at] = _result_of(invalid, consumer, events[at])
        given = list(batch.values())
        error, returned = await _call(handler, given, db) if batch else (None, None)
        errors: Mapping[str, BaseException] = {}
        if isinstance(error, SomeFailed) and handler.batch_size and not handler.transactional:
            errors, returned = error.errors, error.results
            error = error.flaw_for([event.event_id for event in given])
        if error is not None and len(batch) > 1:
            culprit = culprit_among(given, error) if guess else None
            for part, worth_a_guess in split(list(batch), culprit):
                await attempt(handler, part, worth_a_guess)
            return
        by_id = sequels.results_by_id([event.event_id for event in given], returned)
        for at, event in batch.items():
            own = errors.get(event.event_id) if error is None else error
            if own is None and handler.then and db is not None:
                result = by_id.get(event.event_id) if handler.batch_size else returned
                own, _ = await _call(sequels.given(handler.then, result), [event], db)
            if own is not None:
                results[at] = _result_of(own, consumer, events[at])

    for handler, positions in _batches(consumer, events, handlers):
        await attempt(handler, positions)
    return results


def _batches(
    consumer: Consumer, events: list[Event], handlers: list[Handler]
) -> list[tuple[Handler, list[int]]]:
    """Each handler's events fill its batches, as far as the order of their keys allows."""
    batches: list[tuple[Handler, list[int]]] = []
    filling: dict[Handler, int] = {}
    latest: dict[str | None, int] = {}
    for at, (event, handler) in enumerate(zip(events, handlers, strict=True)):
        number, key = filling.get(handler, -1), event.key if consumer.ordered else None
        first_allowed = latest[key] + (not handler.transactional) if key and key in latest else 0
        if number < first_allowed or len(batches[number][1]) == (handler.batch_size or 1):
            filling[handler] = number = len(batches)
            batches.append((handler, []))
        batches[number][1].append(at)
        latest[key] = number
    return batches


async def _call(handler: Handler, batch: list[Event], db: object) -> tuple[Exception | None, Any]:
    """What it raised, and what it returned."""
    try:
        if handler.transactional and handler.threads:
            with savepoint(db):
                with handler.around(batch, db):
                    handler.function(batch, db)
                drivers.execute(db, _IS_INTACT, {})
        elif handler.transactional:
            async with savepoint(db):
                with handler.around(batch, db):
                    await handler.function(batch, db)
                await drivers.execute_async(db, _IS_INTACT, {})
        else:
            with handler.around(batch, None):
                called = handler.function(batch if handler.batch_size else batch[0])
                return None, called if handler.threads else await called
    except Exception as error:
        return error, None
    return None, None


def _result_of(error: BaseException, consumer: Consumer, event: Event) -> Result:
    default = Settings.model_construct().default_retry
    rules = consumer.handlers[_stored_type(consumer, event)].retry
    policy = Policy(rules, default, sorted(consumer.retry_tiers_ms(default)))
    outcome = decide(diagnose(error), RetryState(attempt=event.attempt), policy)
    if isinstance(outcome, Dead):
        return Result("dead", error, reason=outcome.reason)
    if isinstance(outcome, Again):
        return Result("retried", error, outcome.delay_ms / 1000)
    return Result("parked", error, outcome.delay_ms / 1000)


def _stored_type(consumer: Consumer, event: Event) -> str:
    if event.source is None:
        return event.event_type
    service, exchange = (
        Source(event.source, is_it).stored(event.event_type) for is_it in (False, True)
    )
    return (
        exchange if exchange in consumer.handlers and service not in consumer.handlers else service
    )


def _handler_for(consumer: Consumer, event: Event, db: object, plain: bool) -> Handler:
    if not isinstance(consumer, Consumer):
        raise UsageError("Pass the Consumer first. The event's type picks its handler.")
    if (handler := consumer.handlers.get(event_type := _stored_type(consumer, event))) is None:
        raise UsageError(
            f"{consumer!r} has no handler for {event_type!r}. It handles "
            f"{', '.join(consumer.handlers) or 'nothing'}."
        )
    if plain != bool(handler.threads):
        form, call = ("`async def`", "run_event_async") if plain else ("plain `def`", "run_event")
        raise UsageError(f"{handler.name} is {form}. Use {call}, or its form for a batch.")
    if handler.transactional and db is None:
        raise UsageError(f"{handler.name} is transactional. Pass its connection or session as db=.")
    if plain and db is not None and handler.then and not handler.then.threads:
        raise UsageError(f"{handler.then.name} is `async def`. Test it with fanline_flow.")
    return handler
