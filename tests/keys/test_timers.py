"""Timers and keys as a writer meets them."""

import asyncio

import psycopg
import pytest

from fanline import cancel, cancel_async, emit, emit_async, emit_many
from fanline.errors import UsageError
from fanline.postgres import database
from fanline.testing import emitted, emitted_async
from tests.compatibility import story
from tests.support.drivers import ASYNC, PLAIN
from tests.support.waiting import eventually

NOTING = """
    @shop.transactional("remind")
    def remind(events, db):
        note(*events)
"""


@pytest.fixture
def url(database_settings):
    return database_settings.database_url


def pending(events):
    return [(each.data, each.key, each.timer) for each in events]


@pytest.mark.parametrize("driver", PLAIN)
def test_every_driver_has_keys_and_timers(url, driver):
    with PLAIN[driver](url, True) as conn:
        emit_many(conn, "t", [1, 2], keys=[None, "a"])
        for data, timer in ((3, "x"), (4, "y"), (5, "x")):
            emit(conn, "t", data, key="k", delay="1h", timer=timer, max_delay="2h")
        assert [cancel(conn, name) for name in "yyz"] == [True, False, False]
    with psycopg.connect(url) as db:
        assert pending(emitted(db)) == [(1, None, None), (2, "a", None), (5, "k", "x")]


@pytest.mark.parametrize("driver", ASYNC)
async def test_every_async_driver_has_keys_and_timers(url, db, driver):
    async with ASYNC[driver](url, True) as conn:
        await emit_async(conn, "t", 1, key="k")
        await emit_async(conn, "t", 2, timer="x", delay=5, max_delay=9)
        assert await cancel_async(conn, "x") is True
    assert pending(await emitted_async(db)) == [(1, "k", None)]


def test_replacing_and_cancelling_roll_back_and_a_debounce_has_an_end(url):
    with psycopg.connect(url) as db:
        emit(db, "t", 1, delay="30s", timer="menu", max_delay="5m")
        db.commit()
        emit(db, "t", 2, delay="30s", timer="menu")
        assert cancel(db, "menu")
        db.rollback()
        [first] = emitted(db)
        emit(db, "t", 3, delay="1h", timer="menu", max_delay="5m")
        [last] = emitted(db)
        assert (first.data, last.data) == (1, 3)
        assert (last.available_at - first.available_at).total_seconds() == pytest.approx(270, abs=1)


def test_a_writer_fires_a_timer_that_has_reached_its_max_delay(url):
    """No relay can while writers keep the timer locked."""
    with psycopg.connect(url) as db:
        emit(db, "t", 1, delay="30s", timer="menu", max_delay=0)
        for edit in (2, 3):
            emit(db, "t", edit, delay="30s", timer="menu", max_delay="5m")
        assert pending(emitted(db)) == [(1, None, None), (3, None, "menu")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"key": "é" * 128}, "1 to 255 bytes"),
        ({"key": ""}, "cannot be a key"),
        ({"key": 7}, "cannot be a key"),
        ({"timer": "a\0"}, "cannot be a timer"),
        ({"max_delay": "1m"}, "Name one with timer="),
    ],
)
def test_a_bad_key_or_timer_is_refused_and_the_transaction_goes_on(url, options, message):
    with psycopg.connect(url) as db:
        with pytest.raises(UsageError, match=message):
            emit(db, "t", 1, **options)
        emit(db, "t", 2, key="é" * 127)
        with pytest.raises(psycopg.errors.CheckViolation, match="1 to 255 bytes"):
            db.execute(
                "INSERT INTO fanline.outbox (event_type, key) VALUES ('t', repeat('x', 256))"
            )


async def test_keys_in_opposite_order_deadlock_one_writer_but_not_in_one_call(
    database_settings, db
):
    turn = asyncio.Barrier(2)

    async def write(first, second):
        async with database.connection(database_settings) as own, own.transaction():
            await own.execute("SET LOCAL deadlock_timeout = '20ms'")
            await emit_async(own, "t", first, key=first)
            await turn.wait()
            await emit_async(own, "t", first, key=second)

    ended = await asyncio.gather(write("a", "b"), write("b", "a"), return_exceptions=True)
    [error] = filter(None, ended)
    assert (error.__cause__ or error).sqlstate == "40P01"
    assert len({each.data for each in await emitted_async(db)}) == 1

    def write_many(keys):
        with psycopg.connect(database_settings.database_url) as own:
            for _ in range(20):
                emit_many(own, "t", keys, keys=keys)
                own.commit()

    keys = [str(n) for n in range(100)]
    await asyncio.gather(*(asyncio.to_thread(write_many, each) for each in (keys, keys[::-1])))


def test_a_writer_needs_only_the_right_to_insert(url, servers):
    with story.new_role(servers.urls) as login, psycopg.connect(url) as db:
        role = login.partition(":")[0]
        db.execute(f"GRANT USAGE ON SCHEMA fanline TO {role}; SET LOCAL ROLE {role}")
        with pytest.raises(psycopg.errors.InsufficientPrivilege), db.transaction():
            cancel(db, "x")
        db.execute(f"RESET ROLE; GRANT INSERT ON fanline.outbox TO {role}; SET LOCAL ROLE {role}")
        emit(db, "t", 1, key="k")
        emit(db, "t", 1, key="k", timer="x", delay=9)
        assert cancel(db, "x")
        db.rollback()


async def test_the_answer_of_a_cancel_that_races_with_the_relay_is_true(app, pipeline, db):
    await app.declare(NOTING)
    pipeline.configure(relay_poll=0.005)
    await pipeline.run("shop")
    await pipeline.start("relay").logged("Relaying")
    ran, cancelled = set(), set()

    async def both_happened():
        for n in range(40):
            async with db.transaction():
                event_id = await emit_async(db, "remind", n, timer="t", key=[None, "k"][n % 2])
            await asyncio.sleep(n / 4000)
            async with db.transaction():
                (cancelled if await cancel_async(db, "t") else ran).add(event_id)
        return len(ran) > 10 and len(cancelled) > 10

    await eventually(both_happened)
    await app.until_done([*ran, *await pipeline.emit("remind", "last")])
    assert not cancelled & app.calls().keys()
    assert await pipeline.value("SELECT count(*) FROM fanline.timers") == 0


async def test_an_open_transaction_holds_up_only_its_own_timer_and_key(app, pipeline, db):
    await app.declare(NOTING)
    async with db.transaction():
        own = [await emit_async(db, "remind", 1, timer="own")]
        own += [await emit_async(db, "remind", 2, key="own", delay="300ms")]
        other = await emit_async(db, "remind", 3, key="other", timer="other", delay="300ms")
    async with db.transaction(force_rollback=True):
        assert await cancel_async(db, "own")
        await emit_async(db, "remind", 4, key="own")
        await pipeline.run("shop")
        await app.until_done([other])
    await app.until_done(own)


async def test_timers_are_listed_and_cancelled_by_command(pipeline, db):
    async with db.transaction():
        for name, delay in (("remind:7", "2h"), ("remind:8", "1h"), ("menu:3", "1m")):
            await emit_async(db, "t", 1, timer=name, delay=delay)
    listed = await pipeline.cli("timers", "list", "remind:", "--json")
    assert [each["timer"] for each in listed.json] == ["remind:8", "remind:7"]
    assert "not pending" in (await pipeline.cli("timers", "cancel", "remind:8", "no", code=1)).out
    shown = (await pipeline.cli("timers", "list")).out
    assert "remind:7" in shown and "remind:8" not in shown
