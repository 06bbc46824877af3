import subprocess
import sys
from uuid import UUID

import psycopg
import pytest
import sqlalchemy

from fanline import emit, emit_async, emit_many, emit_many_async
from fanline import emitting as outbox
from fanline.errors import FanlineError, UsageError
from tests.support import sandbox
from tests.support.drivers import ASYNC, PLAIN

AWKWARD = {"text": "100% :name $1 %(type)s 'it' \"is\" \\ {a,b} é\U0001f600\x00"}
OPTIONS = {"target": "billing", "vip": True, "delay": "1h"}
GIVEN_ID = UUID(int=7)
WRITTEN = """
    SELECT event_id, event_type, payload, target, vip,
           round(extract(epoch FROM available_at - occurred_at))::int
    FROM fanline.outbox ORDER BY id
"""


@pytest.fixture(scope="module")
def one_database(shared_servers, template_for):
    with sandbox.new_database(shared_servers.urls, template_for(shared_servers.urls)) as url:
        yield url


@pytest.fixture
def url(one_database):
    with psycopg.connect(one_database) as db:
        db.execute("DELETE FROM fanline.outbox")
    return one_database


def written(url):
    with psycopg.connect(url) as db:
        return db.execute(WRITTEN).fetchall()


def expected(generated, batch):
    return [
        (generated, "a", AWKWARD, None, False, 0),
        (str(GIVEN_ID), "b", None, "billing", True, 3600),
        (batch[0], "c", 1, None, False, 0),
        (batch[1], "c", [], None, False, 0),
        ("NULL", "d", "x", "billing", True, 3600),
    ]


@pytest.mark.parametrize("driver", PLAIN)
def test_emit_joins_the_callers_transaction(url, driver):
    with pytest.raises(KeyError), PLAIN[driver](url, True) as conn:
        emit(conn, "undone", {})
        raise KeyError
    with PLAIN[driver](url, False) as conn, pytest.raises(UsageError, match="No transaction"):
        emit(conn, "refused", {})
    with PLAIN[driver](url, True) as conn:
        generated = emit(conn, "a", AWKWARD)
        assert emit(conn, "b", None, event_id=GIVEN_ID, **OPTIONS) == str(GIVEN_ID)
        batch = emit_many(conn, "c", iter([1, []]))
        emit_many(conn, "d", ["x"], event_ids=["NULL"], **OPTIONS)
        assert emit_many(conn, "e", []) == []
        assert written(url) == []
    assert written(url) == expected(generated, batch)
    assert UUID(generated).version == 7


@pytest.mark.parametrize("driver", ASYNC)
async def test_emit_async_joins_the_callers_transaction(url, driver):
    with pytest.raises(KeyError):
        async with ASYNC[driver](url, True) as conn:
            await emit_async(conn, "undone", {})
            raise KeyError
    async with ASYNC[driver](url, False) as conn:
        with pytest.raises(UsageError, match="No transaction"):
            await emit_async(conn, "refused", {})
    async with ASYNC[driver](url, True) as conn:
        with pytest.raises(UsageError, match="await emit_async"):
            emit(conn, "refused", {})
        generated = await emit_async(conn, "a", AWKWARD)
        await emit_async(conn, "b", None, event_id=GIVEN_ID, **OPTIONS)
        batch = await emit_many_async(conn, "c", [1, []])
        await emit_many_async(conn, "d", ["x"], event_ids=["NULL"], **OPTIONS)
        assert await emit_many_async(conn, "e", []) == []
        assert written(url) == []
    assert written(url) == expected(generated, batch)


async def test_a_wrong_object_is_told_what_to_pass(url):
    sqlite = sqlalchemy.create_engine("sqlite://")
    for wrong in (None, url, sqlite, sqlalchemy.orm.sessionmaker(sqlite)):
        with pytest.raises(
            UsageError, match=r"Pass what holds .* `django\.db\.connection`"
        ) as told:
            emit(wrong, "a", {})
        assert url not in str(told.value)
    with sqlite.connect() as conn, pytest.raises(UsageError, match="is to sqlite"):
        emit(conn, "a", {})
    with psycopg.connect(url) as conn, pytest.raises(UsageError, match="without `await`"):
        await emit_async(conn, "a", {})


@pytest.mark.parametrize(
    ("event_type", "data", "options", "message"),
    [
        ("", [1], {}, "cannot be an event type"),
        ("a", [object()], {}, "no JSON form"),
        ("a", {"order_id": 7}, {}, "takes a list"),
        ("a", [1], {"event_ids": "x"}, "takes a list"),
        ("a", [1], {"event_ids": [7]}, "must be text"),
        ("a", [1], {"event_ids": ["é" * 65]}, "1 to 128 bytes"),
        ("a", [1, 2], {"event_ids": ["x"]}, "Give one each"),
        ("a", [1], {"target": "a.b"}, "cannot name a consumer"),
        ("a", [1], {"delay": "soon"}, "no duration"),
        ("a", ["x" * 60] * 2, {}, "Emit it in parts"),
    ],
)
def test_a_refusal_leaves_the_transaction_usable(
    url, monkeypatch, event_type, data, options, message
):
    monkeypatch.setattr(outbox, "MAX_BATCH_BYTES", 100)
    with psycopg.connect(url) as conn:
        with pytest.raises(ValueError, match=message):
            emit_many(conn, event_type, data, **options)
        emit(conn, "after", {})
    assert [row[1] for row in written(url)] == ["after"]


@pytest.mark.parametrize("driver", ["psycopg", "django", "sqlalchemy-psycopg2-session"])
def test_a_database_without_the_schema_is_explained(shared_servers, driver):
    unmigrated = sandbox.with_path(shared_servers.urls.database, "postgres")
    with pytest.raises(FanlineError, match="fanline migrate"), PLAIN[driver](unmigrated, True) as c:
        emit(c, "a", {})


def test_the_library_loads_no_driver_framework_or_broker_client():
    heavy = "psycopg psycopg2 asyncpg sqlalchemy django fastapi starlette pika aio_pika redis"
    code = f"from fanline import *; import sys; print(set(sys.modules) & set({heavy.split()}))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
