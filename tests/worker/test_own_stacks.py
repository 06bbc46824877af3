"""Handlers that are plain functions, or that work through an ORM, in a real worker."""

import json
from contextlib import ExitStack

import pytest

from fanline.retry_state import read_death
from tests.support import sandbox
from tests.support.waiting import eventually

_COMMON = """
import os, threading, time
from pathlib import Path
from urllib.parse import urlsplit
from fanline import Consumer, Retry, emit, emit_async

URL = os.environ.get("ORM_URL") or os.environ.get("FANLINE_DATABASE_URL", "postgresql://")
shop = Consumer("shop")


def note(text):
    with open("notes", "a") as file:
        file.write(text + "\\n")


def steps(events):
    for event in events:
        yield event, event.data.get("do", "None") if event.attempt == 1 else "None"
"""
_PLAIN = """
@shop.transactional("order.paid", orm=ORM, retry=Retry.never(), timeout=TIMEOUT)
def record(events, db):
    for event, code in steps(events):
        write(db, event.event_id)
        exec(code, globals() | {"db": db})
"""
_ASYNC = """
@shop.transactional("order.paid", orm=ORM, retry=Retry.never(), timeout=TIMEOUT)
async def record(events, db):
    for event, code in steps(events):
        write(db, event.event_id)
        await db.run_sync(lambda db: exec(code, globals() | {"db": db}))
"""
_PSYCOPG = """
ORM = None
def sql(db, text): db.execute(text)
def write(db, event_id): db.execute("INSERT INTO effects VALUES (%s)", [event_id])
"""
_SQLALCHEMY = """
from sqlalchemy import create_engine, text
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, sessionmaker

class Base(DeclarativeBase): pass
class Effect(Base):
    __tablename__ = "effects"
    event_id: Mapped[str] = mapped_column(primary_key=True)

url = URL.replace("postgresql", "postgresql+{1}", 1)
ORM = {0}(url.replace("sslmode", "ssl") if "asyncpg" in url else url))
def sql(db, statement): db.flush(); db.execute(text(statement))
def write(db, event_id): db.add(Effect(event_id=event_id))
"""
_DJANGO = """
import django.conf
url = urlsplit(URL)
django.conf.settings.configure(DATABASES={"default": dict(
    ENGINE="django.db.backends.postgresql", NAME=url.path[1:], USER=url.username,
    PASSWORD=url.password, HOST=url.hostname, PORT=url.port, CONN_MAX_AGE=None,
)})
django.setup()
from django.db import models, transaction

class Effect(models.Model):
    event_id = models.TextField(primary_key=True)
    class Meta:
        app_label, db_table = "shop", "effects"

ORM = "django"
def sql(db, text): db.cursor().execute(text)
def write(db, event_id): Effect.objects.create(event_id=event_id)
"""
STACKS = {
    "psycopg": _PSYCOPG + _PLAIN,
    "django": _DJANGO + _PLAIN,
    "sqlalchemy": _SQLALCHEMY.format("sessionmaker(create_engine", "psycopg2") + _PLAIN,
    "asyncpg": _SQLALCHEMY.format("async_sessionmaker(create_async_engine", "asyncpg") + _ASYNC,
}
# The worker's subscription needs none of the ORM, which would change this process for good.
_STAND_IN = """
import sys
if "pytest" in sys.modules:
    from fanline import Consumer
    shop = Consumer("shop")
    shop.transactional("order.paid")(lambda events, db: None)
else:
    exec(compile({!r}, "shop.py", "exec"))
"""
WAIT_FOR_GO = "note('waiting')\nwhile not Path('go').exists(): time.sleep(0.01)"


async def declare(pipeline, source, timeout=30):
    pipeline.write_app(_STAND_IN.format(_COMMON + source.replace("TIMEOUT", str(timeout))))
    await pipeline.rows("CREATE TABLE effects (event_id text)")
    await pipeline.declare()


def notes(pipeline):
    file = pipeline.directory / "notes"
    return file.read_text().splitlines() if file.exists() else []


def doing(*codes):
    return [{"do": code} for code in codes]


async def deaths(shop, count):
    letters = await shop.dead_letters(count)
    return {json.loads(each.body)["event_id"]: read_death(each.headers) for each in letters}


@pytest.mark.parametrize("stack", STACKS)
async def test_each_effect_happens_once_whatever_befalls_a_batch(shop, pipeline, db, stack):
    await declare(pipeline, STACKS[stack])
    once = "if not Path('{0}').exists(): Path('{0}').touch(); sql(db, {1!r})".format

    # kill -9, with rows written and not yet committed.
    good = await shop.queue_up("order.paid", *[{}] * 20)
    good += await shop.queue_up("order.paid", *doing("sql(db, 'SELECT 1')\n" + WAIT_FOR_GO))
    worker = pipeline.start("consume", "shop")
    await eventually(lambda: "waiting" in notes(pipeline) or not worker.running)
    worker.kill()
    assert await pipeline.value("SELECT count(*) FROM fanline.inbox") == len(await shop.effects())
    (pipeline.directory / "go").touch()
    worker = pipeline.start("consume", "shop")
    await shop.has_effects(good)

    # No error has a retry here, so a conflict or an outage that counted as one would be dead.
    conflict = once("conflict", "DO $$ BEGIN RAISE serialization_failure; END $$")
    outage = once("outage", "SELECT pg_terminate_backend(pg_backend_pid())")
    for code in (conflict, outage):
        good += await shop.queue_up("order.paid", *doing(code))
        await shop.has_effects(good)

    await db.execute("LISTEN fanline_outbox")
    await db.execute("SELECT pg_advisory_lock(hashtext('fanline'), hashtext('asleep'))")
    good += await shop.queue_up("order.paid", *doing("emit(db, 'order.booked', {})"))
    assert [hint async for hint in db.notifies(timeout=30, stop_after=1)]

    swallow = "try: {}\nexcept Exception: pass\n".format
    bad = doing(
        "raise ValueError",
        "db.commit()",
        "sql(db, 'COMMIT')",
        "sql(db, 'ROLLBACK')",
        "db.rollback()",
        swallow("sql(db, 'SELECT 1/0')"),
        swallow("db.commit()") + "db.rollback(); write(db, 'late'); sql(db, 'SELECT 1')",
    )
    *ids, last = await shop.queue_up("order.paid", {}, *bad, {})
    assert (await deaths(shop, len(bad))).keys() == set(ids[1:])
    await shop.has_effects([*good, ids[0], last])
    assert await pipeline.value("SELECT count(*) FROM fanline.inbox") == len(good) + 2
    assert await worker.terminate() == 0
    assert "Traceback" not in worker.log


@pytest.mark.parametrize("stack", ["psycopg", "django", "sqlalchemy"])
async def test_a_thread_past_its_time_limit_can_never_commit(shop, pipeline, stack):
    await declare(pipeline, STACKS[stack], timeout=0.5)
    stubborn = """
try: sql(db, "SELECT pg_sleep(999)")
except BaseException: pass
for attempt in (db.commit, db.rollback, lambda: write(db, "late"), db.commit) * 3:
    try: attempt()
    except BaseException: pass
note("gave up")
time.sleep(999)
"""
    bad = await shop.queue_up("order.paid", *doing(stubborn))
    worker = pipeline.start("consume", "shop")

    assert (await deaths(shop, 1))[bad[0]].error_type == "TimeLimitExceeded"
    await eventually(lambda: "gave up" in notes(pipeline))
    await shop.has_effects(await shop.queue_up("order.paid", {}))
    sleeping = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND "
    await pipeline.until(sleeping + "wait_event = 'PgSleep'", 0)
    assert await worker.terminate(timeout=20) == 0


async def test_an_async_session_past_its_time_limit_commits_nothing(shop, pipeline):
    await declare(pipeline, STACKS["asyncpg"], timeout=0.5)
    await shop.queue_up("order.paid", *doing("sql(db, 'SELECT pg_sleep(999)')"))
    pipeline.start("consume", "shop")
    assert [death.error_type for death in (await deaths(shop, 1)).values()] == ["TimeLimitExceeded"]
    await shop.has_effects(await shop.queue_up("order.paid", {}))


@pytest.mark.parametrize(
    "handler", ["def mail(event): cut(event)", "async def mail(event): await in_thread(cut)(event)"]
)
async def test_an_external_handler_gets_a_new_django_connection_for_a_lost_one(
    shop, pipeline, handler
):
    external = f"""
from asgiref.sync import sync_to_async as in_thread

def cut(event):
    if not Path("cut").exists():
        Path("cut").touch()
        sql(django.db.connection, "SELECT pg_terminate_backend(pg_backend_pid())")
    write(None, event.event_id)

@shop.external("order.paid", retry=Retry.never())
{handler}
"""
    await declare(pipeline, _DJANGO + external)
    ids = await shop.queue_up("order.paid", {})
    pipeline.start("consume", "shop")
    await shop.has_effects(ids)


async def test_plain_external_handlers_keep_to_their_concurrency_even_when_stuck(shop, pipeline):
    pipeline.write_app(
        _COMMON
        + """
running, pair = set(), threading.Barrier(2)

@shop.external("order.paid", concurrency=2, timeout=1, retry=Retry.never())
def mail(event):
    running.add(event.event_id)
    note(str(len(running)))
    try:
        exec(event.data["do"])
    finally:
        running.remove(event.event_id)
"""
    )
    pipeline.shorten("fanline.worker.threads.PATIENCE_SECONDS", 0.5)
    await pipeline.declare()
    await shop.queue_up("order.paid", *doing("pair.wait()") * 6)
    worker = pipeline.start("consume", "shop")
    await pipeline.until("SELECT count(*) FROM fanline.inbox", 6)
    # The success beside them shows that they are no outage.
    stuck = doing("while True: pass", "time.sleep(0.2)", "time.sleep(999)")
    spinning, *_ = await shop.queue_up("order.paid", *stuck)
    dead = await deaths(shop, 2)
    assert {death.error_type for death in dead.values()} == {"TimeLimitExceeded"}
    assert "in mail" in dead[spinning].traceback

    # The spinning thread has ended, and the sleeping one keeps its place.
    await shop.queue_up("order.paid", *doing("pass", "pass", "time.sleep(999)", "pass"))
    assert await worker.exit_code() == 1
    assert "mail are stuck" in worker.log
    assert max(map(int, notes(pipeline))) == 2
    assert await pipeline.value("SELECT count(*) FROM fanline.inbox") == 9
    await eventually(lambda: pipeline.depth("shop.worker"), 1)


async def test_a_scoped_session_is_the_handlers_own_and_serves_batch_after_batch(shop, pipeline):
    scoped = """
from sqlalchemy.orm import scoped_session
ORM = scoped_session(ORM)
def write(db, event_id): ORM.add(Effect(event_id=event_id))
"""
    await declare(pipeline, STACKS["sqlalchemy"].replace(_PLAIN, scoped + _PLAIN))
    failing = doing("ORM.flush(); raise ValueError", "ORM.commit()")
    first, *bad = await shop.queue_up("order.paid", *doing("assert ORM() is db"), *failing)
    pipeline.start("consume", "shop")
    assert (await deaths(shop, 2)).keys() == set(bad)
    await shop.has_effects([first, *await shop.queue_up("order.paid", {})])


async def test_on_commit_hooks_follow_the_real_commit(shop, pipeline):
    hook = """
def count_from_outside():
    import psycopg
    with psycopg.connect(URL) as other:
        note(f"saw {other.execute('SELECT count(*) FROM effects').fetchone()[0]}")
"""
    await declare(pipeline, STACKS["django"] + hook)
    await shop.queue_up(
        "order.paid",
        *doing("transaction.on_commit(lambda: note('undone')); raise ValueError"),
        *doing("transaction.on_commit(lambda: 1/0); transaction.on_commit(count_from_outside)"),
    )
    worker = pipeline.start("consume", "shop")
    await eventually(lambda: pipeline.counts("shop"), {"done": 1, "dead": 1})
    assert notes(pipeline) == ["saw 1"]
    assert "ZeroDivisionError" in worker.log


@pytest.mark.parametrize(
    ("stack", "migrated", "fault"),
    [("django", False, "has no schema `fanline`"), ("asyncpg", True, "is not fanline's own")],
)
async def test_an_orm_on_another_database_is_refused_at_the_start(
    pipeline, servers, template_for, stack, migrated, fault
):
    await declare(pipeline, STACKS[stack])
    with ExitStack() as at_end:
        template = template_for(servers.urls) if migrated else "template0"
        url = at_end.enter_context(sandbox.new_database(servers.urls, template))
        refused = await pipeline.cli("consume", "shop", code=2, ORM_URL=url)
    assert fault in " ".join(refused.err.split())


async def test_jobs_may_be_plain_and_may_use_an_orm(shop, pipeline):
    pipeline.write_app(
        _COMMON
        + """
from sqlalchemy import create_engine, text
engine = create_engine(URL)

@shop.cron("* * * * * *")
def external(run):
    if run.checkpoint is None:
        run.save("saved")
        raise ValueError
    note(f"{run.checkpoint} {threading.current_thread().daemon}")

@shop.cron("* * * * * *", after=external)
def in_steps(run, db):
    db.execute("INSERT INTO effects VALUES (%s)", [f"{run.tick} step {run.step}"])
    if run.attempt == 1:
        raise ValueError
    if run.step == 0:
        run.continue_with(1)

@shop.cron("* * * * * *", after=in_steps, orm=engine)
def on_orm(run, session):
    session.execute(text("INSERT INTO effects VALUES (:row)"), {"row": f"{run.tick} totals"})
"""
    )
    await pipeline.rows("CREATE TABLE effects (event_id text)")
    await pipeline.run("shop")
    pipeline.start("scheduler")
    tick = await eventually(
        lambda: pipeline.value("SELECT left(event_id, -6) FROM effects WHERE event_id ~ 'totals'")
    )
    effects = [row.removeprefix(tick) for row in await shop.effects() if row.startswith(tick)]
    assert effects == ["step 0", "step 1", "totals"]
    assert set(notes(pipeline)) == {"saved True"}
