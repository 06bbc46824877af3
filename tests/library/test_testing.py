from dataclasses import dataclass

import psycopg
import pytest

from fanline import Consumer, Event, Permanent, RetryAfter, emit, emit_async
from fanline.errors import UsageError
from fanline.postgres import drivers
from fanline.testing import (
    emitted,
    emitted_async,
    make_event,
    run_batch,
    run_batch_async,
    run_event,
    run_event_async,
)
from tests.support.drivers import ASYNC, PLAIN

shop = Consumer("shop")
ERRORS = {
    "permanent": Permanent(),
    "later": RetryAfter(3),
    "bug": KeyError(),
    "own rule": ValueError(),
    "outage": psycopg.OperationalError(),
}


@dataclass
class Order:
    total: int


@shop.external("order.shipped", retry={ValueError: ["5m"]})
def mail(event):
    if event.data in ERRORS:
        raise ERRORS[event.data]


@shop.transactional("order.paid")
def book(events: list[Event[Order]], db):
    for event in events:
        emit(db, "order.booked", event.data, target="shop")
        drivers.execute(db, f"SELECT 1 / {event.data.total}", {})


@shop.transactional("order.booked")
async def file(events: list[Event[Order]], db):
    for event in events:
        await emit_async(db, "order.filed", 1 / event.data.total)


def orders(event_type):
    return [make_event(event_type, {"total": total}) for total in (1, 0, "one", 2)]


@pytest.mark.parametrize(
    ("data", "attempt", "expected"),
    [
        ("fine", 1, ("done", None, None)),
        ("permanent", 1, ("dead", None, "permanent")),
        ("later", 1, ("parked", 4, None)),
        ("bug", 2, ("retried", 2, None)),
        ("bug", 7, ("dead", None, "exhausted")),
        ("own rule", 1, ("retried", 300, None)),
        ("outage", 7, ("parked", 1, None)),
    ],
)
def test_the_result_is_the_workers_decision(data, attempt, expected):
    result = run_event(shop, make_event("order.shipped", data, attempt=attempt))
    assert (result.outcome, result.delay, result.reason) == expected
    assert result.error is ERRORS.get(data)


@pytest.mark.parametrize("driver", ["psycopg", "django", "sqlalchemy-psycopg2-session"])
def test_a_batch_is_split_and_a_failure_undone(database_settings, driver):
    with PLAIN[driver](database_settings.database_url, True) as db:
        results = run_batch(shop, orders("order.paid"), db)
        assert [result.outcome for result in results] == ["done", "retried", "dead", "done"]
        assert [(e.data["total"], e.target) for e in emitted(db)] == [(1, "shop"), (2, "shop")]


@pytest.mark.parametrize("driver", ["psycopg", "sqlalchemy-asyncpg-session"])
async def test_an_async_batch_is_split_and_a_failure_undone(database_settings, driver):
    async with ASYNC[driver](database_settings.database_url, True) as db:
        await emit_async(db, "order.booked", Order(4))
        [booked] = await emitted_async(db)
        assert (await run_event_async(shop, booked.as_event(), db)).outcome == "done"
        results = await run_batch_async(shop, orders("order.booked"), db)
        assert [result.outcome for result in results] == ["done", "retried", "dead", "done"]
        assert [event.data for event in await emitted_async(db)][1:] == [0.25, 1, 0.5]


@pytest.mark.parametrize(
    ("first", "event_type", "message"),
    [
        (mail, "order.shipped", "Pass the Consumer"),
        (shop, "order.lost", "It handles order.shipped, "),
        (shop, "order.booked", "Use run_event_async"),
        (shop, "order.paid", "as db="),
    ],
)
def test_a_wrong_call_says_what_to_change(first, event_type, message):
    with pytest.raises(UsageError, match=message):
        run_event(first, make_event(event_type, {}))
