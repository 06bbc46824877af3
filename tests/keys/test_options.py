"""What a user writes is read as meant, or refused at import. None of this needs a server."""

import asyncio
from uuid import UUID

import pytest

from fanline import Consumer, Permanent, SomeFailed
from fanline.errors import UsageError
from fanline.limits import Rate
from fanline.sequels import results_by_id
from fanline.testing import make_event, run_batch


@pytest.mark.parametrize(
    ("text", "per_hour"),
    [
        ("20/s", 72_000),
        (" 100 / Min ", 6000),
        ("5/10s", 1800),
        ("0.5/second", 1800),
        ("500 per hour", 500),
        ("24/d", 1),
    ],
)
def test_a_rate_is_read_as_people_write_it(text, per_hour):
    assert 0.97 * per_hour < 3600 / Rate.parse(text).spacing < per_hour


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"rate": rate}, "is no rate. Write it like") for rate in ("20", 20, "-1/s", "5/ms", "")),
        *(({"rate": rate}, "out of range") for rate in ("0/s", "1/2d", "100001/s", "1/0s")),
        *(({"max_running": most}, "out of range") for most in (0, True, "5", 1.5)),
        *(({"per": per}, "per= takes a plain") for per in ("tenant", lambda: 1, asyncio.sleep)),
        ({"then": "record"}, "then= takes a function"),
        ({"then": lambda event: None}, "result"),
        ({"orm": "django"}, "Give both, or neither"),
        ({"batch_size": 1000, "concurrency": 3}, "out of range"),
    ],
)
def test_a_bad_option_is_refused(options, message):
    with pytest.raises(UsageError, match=message):
        Consumer("shop").external("a", **options)(lambda event: None)


ID = "0198c0de-0000-7000-8000-000000000001"


@pytest.mark.parametrize(
    ("returned", "results"),
    [
        ({ID: 1}, [1, None]),
        ({UUID(ID): 1}, [1, None]),
        ({}, [None, None]),
        ({"took": 5}, [{"took": 5}] * 2),
        ("ok", ["ok", "ok"]),
    ],
)
def test_a_batchs_results_go_by_id_or_to_every_event(returned, results):
    assert list(map(results_by_id([ID, "b"], returned).get, [ID, "b"])) == results


def outcomes(consumer, *events):
    made = [make_event("a", data, key=key) for key, data in events]
    return [result.outcome for result in run_batch(consumer, made)]


@pytest.mark.parametrize(("ordered", "behind"), [(True, "held"), (False, "done")])
def test_the_test_helper_holds_a_key_behind_its_failed_event(ordered, behind):
    shop = Consumer("shop", ordered=ordered)

    @shop.external("a", batch_size=10)
    def index(events):
        if errors := {event.event_id: Permanent() for event in events if event.data == "bad"}:
            raise SomeFailed(errors)

    events = ("k", "good"), ("k", "bad"), ("k", "good"), ("other", "good"), (None, "good")
    assert outcomes(shop, *events) == ["done", "dead", behind, "done", "done"]


def test_a_mistyped_id_in_some_failed_makes_no_event_done():
    shop = Consumer("shop")

    @shop.external("a", batch_size=10)
    def index(events):
        raise SomeFailed({"no such id": ValueError()})

    assert outcomes(shop, (None, 1), (None, 2)) == ["retried", "retried"]
