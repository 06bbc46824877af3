"""Mistakes fail where the handler is declared, saying what to change."""

from dataclasses import dataclass
from functools import partial, wraps

import msgspec
import pytest
from sqlalchemy import create_engine
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import Session, scoped_session, sessionmaker

from fanline import Consumer, Event
from fanline.errors import UsageError

ENGINE = create_engine("postgresql+psycopg://")
ASYNC_ENGINE = create_async_engine("postgresql+psycopg://")


@dataclass
class Order:
    total: int


def one(event): ...
def two(events, db): ...
async def async_one(event): ...
async def async_two(events, db): ...
def typed(event: Event[Order]): ...
def typed_batch(events: "list[Event[Order]]", db: "Unknown"): ...  # noqa: F821


def generator(event):
    yield


@pytest.fixture
def shop():
    return Consumer("shop")


@pytest.mark.parametrize("name", ["", "a.b", "1st", "amq", "é", "x" * 65, "a\n", None])
def test_a_bad_name(name):
    with pytest.raises(UsageError, match="starting with a letter"):
        Consumer(name)


@pytest.mark.parametrize(
    ("kind", "options", "function", "message"),
    [
        ("transactional", {}, one, r"Write `def one\(events, db\)`"),
        ("external", {}, async_two, r"Write `def async_two\(event\)`"),
        ("external", {}, generator, "has a `yield`"),
        ("external", {"concurrency": 0}, one, "1 to 2000"),
        ("transactional", {"batch_size": 2001}, two, "1 to 2000"),
        ("external", {"timeout": "21m"}, one, "1ms to 20m"),
        ("external", {"retry": 3}, one, "is no rule"),
        ("external", {"data": int}, typed, r"Event\[Order\], but has data=int"),
        ("transactional", {"orm": "peewee"}, two, 'Pass "django"'),
        ("transactional", {"orm": "django"}, async_two, "as a plain `def`"),
        ("transactional", {"orm": ENGINE}, async_two, "as a plain `def`"),
        ("transactional", {"orm": async_sessionmaker(ASYNC_ENGINE)}, two, "as `async def`"),
        ("transactional", {"orm": Session(ENGINE)}, two, "Pass a sessionmaker"),
    ],
)
def test_a_wrong_declaration(shop, kind, options, function, message):
    with pytest.raises(UsageError, match=message):
        getattr(shop, kind)("order.paid", **options)(function)
    assert (shop.handlers, shop.lifespans) == ({}, [])


def test_a_decorator_without_its_event_type(shop):
    with pytest.raises(UsageError, match="Name the event type"):
        shop.external(one)


def test_two_handlers_for_one_type(shop):
    assert shop.external("a")(one) is one
    with pytest.raises(UsageError, match="two handlers for 'a': one and two"):
        shop.transactional("b", "a")(two)


def test_a_wrong_job(shop):
    for function in (lambda: None, generator):
        with pytest.raises(UsageError, match="wrong form"):
            shop.cron("@daily", name="job")(function)
    with pytest.raises(UsageError, match=r"Write one\(run, db\)"):
        shop.cron("@daily", orm="django")(one)


def test_every_form_of_sqlalchemy_is_taken(shop):
    for n, orm in enumerate([ENGINE, sessionmaker(ENGINE), scoped_session(sessionmaker(ENGINE))]):
        shop.transactional(f"plain.{n}", orm=orm)(two)
    for n, orm in enumerate([ASYNC_ENGINE, async_sessionmaker(ASYNC_ENGINE)]):
        shop.transactional(f"async.{n}", orm=orm)(async_two)
    assert len(shop.handlers) == 5


def test_the_annotation_stands_in_for_data(shop):
    shop.external("a")(typed)
    shop.transactional("b")(typed_batch)
    for handler in shop.handlers.values():
        assert handler.read(msgspec.Raw(b'{"total": 7}')) == Order(7)


async def test_a_coroutine_is_never_dropped_unawaited(shop):
    class Handler:
        async def __call__(self, event): ...

    decorated = wraps(async_one)(lambda event: async_one(event))
    for n, function in enumerate([decorated, Handler(), partial(async_two, db=None)]):
        shop.external(f"async.{n}")(function)
    assert not any(handler.threads for handler in shop.handlers.values())

    shop.external("hidden")(lambda event: async_one(event))
    with pytest.raises(TypeError, match="returned a coroutine"):
        await shop.handlers["hidden"].run(None)
