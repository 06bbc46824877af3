"""Whatever one call does, and whatever defaults the database has, the next call starts clean."""

import json

import pytest

from fanline.postgres.sessions import changes_the_session
from tests.support.waiting import eventually

SQLALCHEMY = """
        from sqlalchemy import create_engine, text
        from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
        from sqlalchemy.orm import scoped_session, sessionmaker
        URL = os.environ["URL"]
"""


@pytest.fixture(autouse=True)
def _url(pipeline, monkeypatch):
    monkeypatch.setenv("URL", pipeline.settings.database_url.replace(":", "+psycopg:", 1))


@pytest.mark.slow
async def test_logs_go_where_the_app_sends_them_and_a_failure_has_its_traceback(app, pipeline):
    await app.declare("""
        @shop.external("order.paid", retry=Retry.never())
        def tell(event):
            logging.getLogger("shop").error("Order %s is late", event.data)
            1 / event.data
    """)
    own = {"class": "logging.FileHandler", "filename": "own.log"}
    config = {"version": 1, "handlers": {"own": own}, "root": {"handlers": ["own"]}}
    source = pipeline.directory / "app.py"
    source.write_text(
        f"{source.read_text()}\nimport logging.config\nlogging.config.dictConfig({config})"
    )
    bad, *good = await app.queue_up("order.paid", *range(20))
    worker = app.work()
    await app.dead(1)
    await app.until_done(good)
    await worker.terminate()
    logged = (pipeline.directory / "own.log").read_text()
    assert logged.count("\nOrder ") == 20
    assert bad in logged and "in tell\n    1 / event.data" in logged
    assert worker.log == ""


@pytest.mark.slow
async def test_a_handler_may_fork_and_replace_signal_handlers(app):
    await app.declare("""
        import multiprocessing, signal

        @shop.external("a", concurrency=1)
        def square(event):
            with multiprocessing.get_context("fork").Pool(2) as pool:
                assert pool.map(abs, [-1, -2]) == [1, 2]

        @shop.external("b")
        async def deafen(event):
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            while signal.getsignal(signal.SIGTERM) is signal.SIG_IGN:
                await asyncio.sleep(0.05)
    """)
    worker = app.work()
    for kind in "aba":
        await app.until_done(await app.queue_up(kind, 1, 2, 3))
    assert "Stopped" not in worker.log
    assert await worker.terminate() == 0


@pytest.mark.slow
async def test_a_failed_scoped_session_spoils_no_other_event(app, pipeline):
    await pipeline.rows("CREATE TABLE users (id int PRIMARY KEY); INSERT INTO users VALUES (0)")
    await app.declare(f"""{SQLALCHEMY}
        from sqlalchemy import Column, Integer
        from sqlalchemy.orm import declarative_base
        Session = scoped_session(sessionmaker(create_engine(URL)))

        class User(declarative_base()):
            __tablename__ = "users"
            id = Column(Integer, primary_key=True)

        @shop.external("user.joined", concurrency=1, retry=Retry.never())
        def enrol(event):
            Session.add(User(id=abs(event.data)))
            Session.flush() if event.data < 0 else Session.commit()
    """)
    bad, *good = await app.queue_up("user.joined", 0, 1, -9, 2, 3)
    app.work()
    await app.until_done(good)
    assert await app.dead(1) == {bad: ("exhausted", 1)}
    assert await pipeline.value("SELECT array_agg(id ORDER BY id) FROM users") == [0, 1, 2, 3]


FORMS = {
    "async": ("async ", "await db.execute", ""),
    "plain": ("", "db.execute", ""),
    "orm": ("", "db.connection().exec_driver_sql", "orm=create_engine(URL)"),
    "async orm": (
        "async ",
        "await (await db.connection()).exec_driver_sql",
        "orm=create_async_engine(URL)",
    ),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.slow
async def test_no_session_state_passes_between_calls(app, pipeline, form):
    kind, execute, orm = FORMS[form]
    await app.declare(f"""{SQLALCHEMY if orm else ""}
        @shop.transactional("order.paid", batch_size=1, retry=Retry.never(), {orm})
        {kind}def record(events, db):
            {execute}("INSERT INTO effects VALUES (%s)", (events[0].event_id,))
            {execute}("CREATE TEMP TABLE effects (event_id text)")
            {execute}("SET search_path = nowhere")
            {execute}("SELECT pg_advisory_lock(7)")
            assert events[0].data
    """)
    one, bad, *rest = await app.queue_up("order.paid", 1, 0, 1, 1)
    app.work()
    await app.until_done([one, *rest])
    assert await app.dead(1) == {bad: ("exhausted", 1)}
    assert await pipeline.value("SELECT count(*) FROM effects") == 3
    await pipeline.until("SELECT pg_try_advisory_lock(7)", True)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.slow
async def test_a_handler_or_job_may_take_a_role_without_rights(app, pipeline, form):
    kind, execute, orm = FORMS[form]
    await pipeline.rows("""
        CREATE TABLE checked (n int);
        GRANT INSERT ON effects, checked TO pg_monitor;
        CREATE FUNCTION peek() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN PERFORM FROM effects; RETURN NULL; END';
        CREATE CONSTRAINT TRIGGER peek AFTER INSERT ON checked INITIALLY DEFERRED
            FOR EACH ROW EXECUTE FUNCTION peek()
    """)
    await app.declare(f"""{SQLALCHEMY if orm else ""}
        @shop.cron("0 0 1 1 *", {orm})
        @shop.transactional("order.paid", batch_size=1, retry=Retry.never(), {orm})
        {kind}def record(events, db):
            {execute}("SET LOCAL ROLE pg_monitor")
            {execute}("INSERT INTO effects VALUES (current_user)")
            if isinstance(events, list) and not events[0].data:
                {execute}("INSERT INTO checked VALUES (1)")
    """)
    bad, good = await app.queue_up("order.paid", 0, 1)
    worker = app.work()
    await app.until_done([good])
    assert await app.dead(1) == {bad: ("exhausted", 1)} and worker.running
    pipeline.start("relay")
    await pipeline.cli("jobs", "run", "record", "--wait")
    assert await pipeline.rows("SELECT * FROM effects") == [("pg_monitor",)] * 2


@pytest.mark.parametrize(
    ("statement", "changes"),
    [
        ("-- why\n/* a\nb */ set role x", True),
        (b"SELECT 1; SET a = 1", True),
        ("SELECT 1 a INTO TEMP t", True),
        ("CREATE LOCAL TEMP TABLE t ()", True),
        ("SELECT set_config('a', '1', false), set_config('b', '1', true)", True),
        ("SELECT set_config('a', lower('B'), true), pg_advisory_xact_lock(1)", False),
        ("UPDATE t\nSET a = 1", False),
        ("SET  LOCAL a = 1", False),
    ],
)
def test_which_statements_outlast_their_transaction(statement, changes):
    assert changes_the_session(statement) is changes


@pytest.mark.slow
async def test_async_calls_on_djangos_shared_connection_keep_their_sessions_apart(app, pipeline):
    await app.declare("""
        from asgiref.sync import sync_to_async
        from psycopg import conninfo, sql

        if "FANLINE_AMQP_URL" in os.environ:  # In the worker, and not in the test.
            import django, django.conf
            from django.db import connection
            given = conninfo.conninfo_to_dict(os.environ["FANLINE_DATABASE_URL"])
            default = {"ENGINE": "django.db.backends.postgresql", "NAME": given.pop("dbname")}
            django.conf.settings.configure(DATABASES={"default": default | {"OPTIONS": given}})
            django.setup()
        all_have_set = asyncio.Barrier(3)

        @sync_to_async
        def run(statement):
            with connection.cursor() as cursor:
                cursor.execute(statement)

        @shop.external("order.paid", retry=Retry.never())
        async def tell(event):
            if event.data:
                await run(sql.SQL("SET app.tenant = {}").format(event.data))
            await all_have_set.wait()
            await run("INSERT INTO effects VALUES (concat(current_setting('app.tenant', true)))")
    """)
    app.work()
    for tenants in (["a", "", "b"], ["", "", ""]):
        await app.until_done(await app.queue_up("order.paid", *tenants))
    assert (
        await pipeline.value("SELECT string_agg(event_id, '' ORDER BY event_id) FROM effects")
        == "ab"
    )


@pytest.mark.parametrize("isolation", ["repeatable read", "serializable"])
@pytest.mark.slow
async def test_it_works_whatever_defaults_the_database_has(app, pipeline, isolation):
    name = await pipeline.value("SELECT current_database()")
    defaults = {
        "default_transaction_isolation": isolation,
        "DateStyle": "German",
        "IntervalStyle": "sql_standard",
        "bytea_output": "escape",
        "standard_conforming_strings": "off",
        "idle_session_timeout": "700ms",
        "timezone": "Asia/Kathmandu",
    }
    for setting, value in defaults.items():
        await pipeline.rows(f"ALTER DATABASE {name} SET {setting} = '{value}'")
    await app.declare("""
        RECORD = "INSERT INTO effects VALUES (current_setting('transaction_isolation'))"

        @shop.transactional("order.paid", retry=["50ms"])
        async def record(events, db):
            assert all(event.data for event in events) or os.path.exists("mended")

        @shop.cron("0 0 1 1 *")
        def count(run, db):
            db.execute(RECORD)
    """)
    bad, *good = await pipeline.emit("order.paid", 0, *[1] * 50)
    processes = [*await pipeline.run("shop"), pipeline.start("scheduler")]
    for job in ("count", "housekeeping.expire"):
        await pipeline.cli("jobs", "run", job, "--wait")
    await pipeline.until("SELECT count(*) FROM fanline.dead_letters", 1)
    (pipeline.directory / "mended").touch()
    await pipeline.cli("dlq", "replay", "--all")
    await app.until_done([bad, *good])
    await pipeline.cli("audit")
    assert await pipeline.rows("SELECT * FROM effects") == [(isolation,)]
    assert all(process.running for process in processes)


@pytest.mark.slow
async def test_an_old_worker_leaves_a_new_shape_to_the_new_one(app, pipeline):
    source = """
        @shop.transactional("order.paid", data=SHAPE, batch_size=1)
        def record(events, db):
            time.sleep(0.01)
    """
    await app.declare(source.replace("SHAPE", "int"))
    old = app.work()
    await old.logged("Consuming")
    await app.declare(source.replace("SHAPE", "int | list[int]"))
    await app.work().logged("Consuming")
    await app.until_done(await app.queue_up("order.paid", *[[1]] * 40))
    assert "An event is parked" in old.log

    [junk] = await app.queue_up("order.paid", "fits neither")
    assert await app.dead(1) == {junk: ("invalid_data", 1)}


@pytest.mark.slow
async def test_a_worker_with_no_room_on_disk_takes_fewer_and_goes_on(app, pipeline):
    await app.declare("""
        import tempfile

        @shop.external("order.paid", concurrency=50)
        async def tell(event):
            note(event)
            while not os.path.exists("go"):
                await asyncio.sleep(0.05)

        if "FANLINE_AMQP_URL" in os.environ:
            tempfile.tempdir = "/dev/null/missing"
    """)
    ids = await app.queue_up("order.paid", *[json.dumps("x" * 500_000)] * 200)
    worker = app.work()
    await worker.logged("fewer are taken at once")
    (pipeline.directory / "go").touch()
    await app.until_done(ids)
    await eventually(lambda: app.calls(), dict.fromkeys(ids, 1))
    assert worker.log.count("Consuming") == 1
