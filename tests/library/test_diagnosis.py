"""What real clients raise against servers that misbehave, and how each error is read."""

import asyncio
import smtplib
import socket
import time
import urllib.request
from email.utils import formatdate
from functools import cache

import aiohttp
import botocore.config
import botocore.exceptions
import botocore.session
import httpx
import psycopg
import psycopg2
import pytest
import redis
import requests
import sqlalchemy
import urllib3

from fanline import Permanent
from fanline.diagnosis import Kind, diagnose
from tests.support.dependency import Dependency, closed_port

AWAY, UNCLEAR, ORDINARY = Kind.AWAY, Kind.UNCLEAR, Kind.ORDINARY
PATIENCE = 0.3
HTTP_FAULTS = {
    **dict.fromkeys(["429", "502", "503"], AWAY),
    **dict.fromkeys(["408", "500", "504", "hang", "drop", "reset", "cut"], UNCLEAR),
    **dict.fromkeys(["400", "404", "501"], ORDINARY),
}


def with_urllib(url):
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=PATIENCE).read()


def with_requests(url, retries=0):
    with requests.Session() as session:
        session.trust_env = False
        session.mount("http://", requests.adapters.HTTPAdapter(max_retries=retries))
        session.get(url, timeout=PATIENCE).raise_for_status()


def with_httpx(url):
    httpx.get(url, timeout=PATIENCE, trust_env=False, verify=False).raise_for_status()


async def with_async_httpx(url):
    async with httpx.AsyncClient(timeout=PATIENCE, trust_env=False, verify=False) as client:
        (await client.get(url)).raise_for_status()


async def with_aiohttp(url):
    timeout = aiohttp.ClientTimeout(PATIENCE)
    async with aiohttp.request("GET", url, timeout=timeout, raise_for_status=True) as response:
        await response.read()


def with_botocore(url):
    config = botocore.config.Config(
        read_timeout=PATIENCE, retries={"total_max_attempts": 1}, proxies={}
    )
    keys = {"aws_access_key_id": "a", "aws_secret_access_key": "b"}
    s3 = aws().create_client("s3", "eu-west-1", endpoint_url=url, config=config, **keys)
    s3.get_object(Bucket="receipts", Key="7")["Body"].read()


aws = cache(botocore.session.get_session)
CLIENTS = [with_urllib, with_requests, with_httpx, with_async_httpx, with_aiohttp, with_botocore]


def failure_of(function, *arguments):
    with pytest.raises(Exception) as raised:
        if asyncio.iscoroutine(result := function(*arguments)):
            with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
                runner.run(result)
    return diagnose(raised.value)


@pytest.fixture
def server():
    with Dependency() as running:
        yield running


@pytest.mark.parametrize("call", CLIENTS)
def test_http_clients(call, server):
    found = {fault: failure_of(call, f"{server.url}/as/{fault}").kind for fault in HTTP_FAULTS}
    assert found == HTTP_FAULTS
    for host in ("127.0.0.1", "localhost"):
        assert failure_of(call, f"http://{host}:{closed_port()}").kind is AWAY
    server.retry_after = "7"
    assert failure_of(call, f"{server.url}/as/429").wait_ms == 7000


@pytest.mark.parametrize("call", CLIENTS)
@pytest.mark.parametrize(("code", "kind"), [(socket.EAI_AGAIN, AWAY), (socket.EAI_NONAME, UNCLEAR)])
def test_a_resolver_that_fails(call, code, kind, monkeypatch):
    def resolve(*_, **__):
        raise socket.gaierror(code, "The resolver says so")

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr(aiohttp.connector, "DefaultResolver", aiohttp.ThreadedResolver)
    assert failure_of(call, "http://localhost:1").kind is kind


@pytest.mark.parametrize(
    ("header", "seconds"),
    [("1.5", 1.5), ("-3", 0), ("soon", 0), ("nan", 0), ("1e99", 86_400), ("date", 600)],
)
def test_retry_after_in_any_form(server, header, seconds):
    server.retry_after = formatdate(time.time() + 600, usegmt=True) if header == "date" else header
    found = failure_of(with_urllib, f"{server.url}/as/503")
    assert (found.kind, found.wait_ms / 1000) == (AWAY, pytest.approx(seconds, rel=0.1))


def test_a_client_whose_own_retries_are_spent(server):
    retries = urllib3.Retry(1, status_forcelist=[503])
    assert failure_of(with_requests, f"{server.url}/as/503", retries).kind is AWAY


def test_aws_throttles_with_a_400():
    reply = {"Error": {"Code": "ThrottlingException"}, "ResponseMetadata": {"HTTPStatusCode": 400}}
    assert diagnose(botocore.exceptions.ClientError(reply, "PutItem")).kind is AWAY


def test_smtplib():
    def send(port):
        with smtplib.SMTP("127.0.0.1", port, "shop", timeout=PATIENCE) as smtp:
            smtp.sendmail("shop@example.com", "ada@example.com", "Shipped")

    expected = {421: AWAY, 450: UNCLEAR, 550: ORDINARY, "hang": UNCLEAR, "drop": UNCLEAR}
    with Dependency("smtp") as server:
        send(server.port)
        for server.fault, kind in expected.items():
            assert failure_of(send, server.port).kind is kind, server.fault
    assert failure_of(send, closed_port()).kind is AWAY


def test_database_drivers(database_settings):
    url = database_settings.database_url

    def with_psycopg(url, statement):
        with psycopg.connect(url) as db:
            db.execute(statement)

    def with_psycopg2(url, statement):
        psycopg2.connect(url).cursor().execute(statement)

    def with_sqlalchemy(url, statement):
        engine = sqlalchemy.create_engine(url.replace("postgresql:", "postgresql+psycopg:"))
        with engine.connect() as db:
            db.exec_driver_sql(statement)

    expected = {
        "SET lock_timeout = 1; SELECT pg_advisory_lock(1)": UNCLEAR,
        "SET statement_timeout = 1; SELECT pg_sleep(9)": UNCLEAR,
        "SET TRANSACTION READ ONLY; CREATE TABLE t ()": AWAY,
        "SELECT pg_terminate_backend(pg_backend_pid())": AWAY,
        "SELECT 1 / 0": ORDINARY,
    }
    with psycopg.connect(url) as holder:
        holder.execute("SELECT pg_advisory_lock(1)")
        for call in (with_psycopg, with_psycopg2, with_sqlalchemy):
            assert {sql: failure_of(call, url, sql).kind for sql in expected} == expected
            assert failure_of(call, f"postgresql://127.0.0.1:{closed_port()}/a", "").kind is AWAY


def test_other_clients_that_are_refused():
    port = closed_port()
    assert failure_of(redis.Redis.from_url(f"redis://127.0.0.1:{port}").ping).kind is AWAY
    assert failure_of(asyncio.open_connection, "localhost", port).kind is AWAY


@pytest.mark.parametrize("call", [with_urllib, with_requests, with_httpx])
def test_an_error_that_happened_while_another_was_handled_has_its_own_meaning(call, server):
    def fall_back(fallback):
        try:
            call(f"http://127.0.0.1:{closed_port()}")
        except Exception as refusal:
            fallback(refusal)

    def quietly(_):
        raise KeyError from None

    def because(refusal):
        raise RuntimeError("No rates") from refusal

    def for_good(refusal):
        raise Permanent("No rates") from refusal

    assert failure_of(fall_back, lambda _: {}["rates"]).kind is ORDINARY
    assert failure_of(fall_back, quietly).kind is ORDINARY
    assert failure_of(fall_back, lambda _: call(f"{server.url}/as/404")).kind is ORDINARY
    assert failure_of(fall_back, lambda _: call(f"{server.url}/as/drop")).kind is UNCLEAR
    assert failure_of(fall_back, because).kind is AWAY
    assert failure_of(fall_back, for_good).kind is Kind.HOPELESS
