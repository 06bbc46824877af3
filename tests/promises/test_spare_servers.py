"""With several hosts in a URL, one that is silent or cut off from its cluster is passed over."""

import signal
import socket
from urllib.parse import urlsplit

import psutil
import psycopg
import pytest
from psycopg.conninfo import conninfo_to_dict

from fanline import Consumer
from fanline.amqp.connection import connected
from fanline.amqp.transport import open_connection
from fanline.embedded.processes import send
from fanline.errors import ServerAway
from fanline.maintenance.monitoring.servers import ping_broker
from fanline.postgres import database
from fanline.postgres.queries import fetch_value
from fanline.settings import Settings
from tests.support.cluster import running_cluster
from tests.support.waiting import eventually

SHOP = """
    from fanline import Consumer

    shop = Consumer("shop")

    @shop.transactional("order.paid")
    async def book(events, db):
        for event in events:
            await db.execute("INSERT INTO effects VALUES (%s)", [event.event_id])
"""


@pytest.fixture
def silent():
    """It takes connections, and never answers."""
    with socket.create_server(("127.0.0.1", 0), backlog=1000) as server:
        server.setblocking(False)
        yield server


def address_of(server):
    return f"127.0.0.1:{server.getsockname()[1]}"


def put_first(pipeline, silent):
    url = urlsplit(pipeline.settings.database_url)
    login, _, primary = url.netloc.rpartition("@")
    both = url._replace(netloc=f"{login}@{address_of(silent)},{primary}")
    pipeline.configure(database_url=both.geturl())


def assert_was_tried_once(silent):
    silent.accept()[0].close()
    with pytest.raises(BlockingIOError):
        silent.accept()


async def test_a_silent_database_host_that_is_listed_first_is_no_outage(pipeline, silent):
    put_first(pipeline, silent)
    await pipeline.declare()

    concerns = (await pipeline.cli("status", "--json")).json["concerns"]

    assert "database_away" not in {each["kind"] for each in concerns}


async def test_doctor_names_each_database_host_and_a_primary_that_waits_for_none(pipeline, silent):
    put_first(pipeline, silent)

    findings = (await pipeline.cli("doctor", "--json", code=None)).json

    away, primary = [each for each in findings if each["check"] == "postgres.hosts"]
    assert away["status"] == primary["status"] == "warning"
    assert address_of(silent) in away["detail"]
    assert "is a primary. It waits for no standby" in primary["detail"]


@pytest.mark.parametrize(
    ("url", "variables"),
    [
        ("postgresql://app@127.0.0.1:1,misspelt.invalid:2/shop", {"PGHOST": "unused"}),
        ("host=127.0.0.1,misspelt.invalid", {"PGPORT": "1,2"}),
        ("port=1,2", {"PGHOST": "127.0.0.1,misspelt.invalid"}),
    ],
)
def test_doctor_tries_each_database_host_whether_or_not_it_resolves(monkeypatch, url, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)

    hosts = database.each_host(Settings.model_construct(database_url=url))

    given = [conninfo_to_dict(each.database_url) for each in hosts]
    assert [(g["host"], g["port"]) for g in given] == [
        ("127.0.0.1", "1"),
        ("misspelt.invalid", "2"),
    ]


async def test_a_silent_database_host_is_tried_last_also_by_threads(pipeline, silent):
    put_first(pipeline, silent)

    for _ in range(2):
        await pipeline.rows("SELECT")
    async with database.pool(pipeline.settings, size=1, lent_to=Consumer("shop")) as pool:
        database.connect_blocking(pool).close()

    assert_was_tried_once(silent)


async def test_a_silent_database_host_hides_no_other_hosts_refusal(pipeline, silent):
    put_first(pipeline, silent)
    url = urlsplit(pipeline.settings.database_url)._replace(path="/gone", query="connect_timeout=2")
    pipeline.configure(database_url=url.geturl())

    with pytest.raises(ServerAway, match=r'"gone" does not exist; .*timeout expired'):
        await pipeline.rows("SELECT")


async def test_either_side_gives_up_a_connection_whose_host_has_vanished(pipeline, silent):
    put_first(pipeline, silent)

    async with database.connection(pipeline.settings) as db:
        with socket.fromfd(db.fileno(), socket.AF_INET, socket.SOCK_STREAM) as own:
            assert own.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL) == 2
        assert await fetch_value(db, "SHOW tcp_keepalives_idle") == "10"


@pytest.mark.slow
async def test_a_handler_that_is_cut_off_loses_its_locks_long_before_its_time_limit(app, pipeline):
    await app.declare("""
        import ctypes, socket, struct

        @shop.transactional("order.paid", timeout="10m")
        def record(events, db):
            db.execute("SELECT pg_advisory_xact_lock(7)")
            # A socket filter that drops every packet, so the server's probes get no answer.
            drop = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0))
            own = socket.fromfd(db.fileno(), socket.AF_INET, socket.SOCK_STREAM)
            own.setsockopt(socket.SOL_SOCKET, 26, struct.pack("HP", 1, ctypes.addressof(drop)))
            own.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 0)  # Nor does it say goodbye.
            time.sleep(600)
    """)
    await app.queue_up("order.paid", {})
    worker = app.work()
    locks = """
        SELECT count(*) FROM pg_locks JOIN pg_database ON pg_database.oid = database
        WHERE locktype = 'advisory' AND objid = 7 AND datname = current_database()
    """
    await pipeline.until(locks, 1)

    await eventually(lambda: pipeline.value(locks), 0, timeout=45)
    assert worker.running
    worker.kill()


@pytest.mark.parametrize("lent_to", [None, Consumer("shop")])
async def test_one_broken_connection_of_a_pool_fails_one_call_for_all(pipeline, lent_to):
    async with database.pool(pipeline.settings, size=2, lent_to=lent_to) as pool:
        async with pool.connection() as one, pool.connection() as another:
            pids = [one.info.backend_pid, another.info.backend_pid]
        await pipeline.rows("SELECT pg_terminate_backend(unnest(%s::int[]), 5000)", [pids])

        with pytest.raises(psycopg.OperationalError):
            async with pool.connection() as db:
                await db.execute("SELECT")
        async with pool.connection() as db:
            assert await fetch_value(db, "SELECT pg_backend_pid()") not in pids


async def test_a_silent_broker_node_is_tried_last_from_then_on(pipeline, silent):
    pipeline.configure(amqp_url=f"amqp://{address_of(silent)}/,{pipeline.settings.amqp_url}")

    for _ in range(2):
        async with open_connection(pipeline.settings):
            pass

    assert_was_tried_once(silent)


async def test_a_silent_broker_node_is_a_concern_but_no_outage(pipeline, silent):
    await pipeline.declare()
    pipeline.configure(amqp_url=f"{pipeline.settings.amqp_url},amqp://{address_of(silent)}/")

    concerns = (await pipeline.cli("status", "--json")).json["concerns"]

    errors = {each["kind"]: each["error"] for each in concerns}
    assert address_of(silent) in errors["node_away"]
    assert "broker_away" not in errors


@pytest.mark.slow
async def test_a_broker_node_in_the_minority_is_left_and_not_used_again(tmp_path):
    with running_cluster(tmp_path) as cluster:
        first = cluster.amqp_url.split(",")[0]
        settings = Settings.model_construct(amqp_url=f"{first},{first}")
        async with open_connection(settings) as connection:
            send(signal.SIGSTOP, [psutil.Process(node.pid) for node in cluster.nodes[1:]])
            await eventually(lambda: not connection.raw.is_open)
        for connect in (open_connection, connected):
            with pytest.raises(ServerAway, match="cut off from most of its cluster"):
                async with connect(settings):
                    pass
        with pytest.raises(ServerAway):
            await ping_broker(settings)


@pytest.mark.slow
async def test_a_worker_leaves_a_node_that_lacks_its_copy_of_the_lane(pipeline, tmp_path):
    """So it is after the lane was declared while that node was cut off."""
    pipeline.write_app(SHOP)
    await pipeline.rows("CREATE TABLE effects (event_id text)")
    with running_cluster(tmp_path / "cluster") as cluster:
        # The leaders are on the node that declares.
        pipeline.configure(amqp_url=cluster.amqp_url.split(",")[1], management_url="")
        await pipeline.declare()
        copy = "{'%2F_shop.worker', node()}"
        cluster.nodes[0].ctl("eval", f"ok = ra:force_delete_server(quorum_queues, {copy}).")
        pipeline.configure(amqp_url=cluster.amqp_url)
        pipeline.start("relay")
        worker = pipeline.start("consume", "shop")
        await worker.logged("Consuming")

        await pipeline.emit("order.paid", {}, {}, {})

        await pipeline.until("SELECT count(*) FROM effects", 3, timeout=25)
        assert "it delivers nothing from shop.worker" in worker.log
