"""Servers whose certificate, for 127.0.0.1, comes from a private authority."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlencode

import psycopg
import pytest
import trustme

from fanline.amqp.connection import connected
from fanline.amqp.management import Management
from fanline.embedded.ports import LOOPBACK, free_ports
from fanline.embedded.postgres import Postgres
from fanline.embedded.rabbitmq import Epmd, NodePorts, RabbitNode
from fanline.embedded.redis import Redis
from fanline.embedded.state import new_secret
from fanline.errors import FanlineError
from fanline.maintenance.doctor.redis import check_redis
from fanline.postgres import database
from fanline.settings import Settings
from tests.compatibility import story
from tests.support.pipeline import Pipeline

pytestmark = pytest.mark.compatibility

RABBITMQ_TLS = """
listeners.ssl.1 = {host}:{amqps}
ssl_options.certfile = {pem}
ssl_options.keyfile = {pem}
ssl_options.verify = verify_none
management.ssl.ip = {host}
management.ssl.port = {https}
management.ssl.certfile = {pem}
management.ssl.keyfile = {pem}
"""
# The same address, under a name that the certificate lacks.
OTHER_NAME = "127.1"


class TlsPostgres(Postgres):
    def prepare(self):
        command = super().prepare()
        pem = self.data_dir / "server.pem"
        shutil.copy(self.directory.parent / "server.pem", pem)
        shutil.chown(pem, self.data_dir.stat().st_uid)
        pem.chmod(0o600)
        (self.data_dir / "pg_hba.conf").write_text(f"hostssl all all {LOOPBACK}/32 scram-sha-256")
        return [*command, "--ssl=on", "--ssl_cert_file=server.pem", "--ssl_key_file=server.pem"]


class TlsRedis(Redis):
    def prepare(self):
        pem = self.directory.parent / "server.pem"
        files = ["--tls-cert-file", pem, "--tls-key-file", pem, "--tls-auth-clients", "no"]
        return [*super().prepare(), "--tls-port", str(self.port + 1), *files]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    authority.cert_pem.write_to_path(home / "our ca.pem")
    authority.issue_cert(LOOPBACK).private_key_and_cert_chain_pem.write_to_path(home / "server.pem")
    trustme.CA().cert_pem.write_to_path(home / "other.pem")
    return home


@pytest.fixture(scope="module")
def urls(home):
    postgres, amqp, http, distribution, mapper, amqps, https, redis, rediss = free_ports(9)
    secret, epmd = new_secret(), Epmd(home / "epmd", mapper)
    listeners = {"host": LOOPBACK, "amqps": amqps, "https": https, "pem": home / "server.pem"}
    servers = [
        TlsPostgres(home / "postgres", postgres, secret),
        TlsRedis(home / "redis", redis, secret),
        RabbitNode(
            home / "rabbitmq",
            ports=NodePorts(amqp, http, distribution),
            epmd=epmd,
            password=secret,
            cookie=secret,
            extra_config=RABBITMQ_TLS.format(**listeners),
        ),
    ]
    login = f"fanline:{secret}@{LOOPBACK}"
    try:
        with ThreadPoolExecutor() as threads:
            list(threads.map(lambda server: server.start(), servers))
        yield {
            "database_url": f"postgresql://{login}:{postgres}/fanline?sslmode=require",
            "amqp_url": f"amqps://{login}:{amqps}/%2F",
            "management_url": f"https://{login}:{https}",
            "redis_url": f"rediss://:{secret}@{LOOPBACK}:{rediss}/0",
        }
    finally:
        for server in (*servers, epmd):
            server.stop(abort=True)


async def to_postgres(settings):
    async with database.connection(settings) as db:
        assert db.pgconn.ssl_in_use


async def to_rabbitmq(settings):
    async with connected(settings) as broker:
        assert await broker.inspect("absent") is None


async def to_management(settings):
    assert (await Management(settings).get("whoami"))["name"] == "fanline"


async def to_redis(settings):
    first, *_ = [finding async for finding in check_redis(settings, ())]
    if first.status != "ok":
        raise FanlineError(first.detail)


CLIENTS = {
    "database_url": to_postgres,
    "amqp_url": to_rabbitmq,
    "management_url": to_management,
    "redis_url": to_redis,
}


async def test_everything_works_with_one_setting(urls, home, tmp_path):
    pipeline = Pipeline(Settings.model_construct(**urls, ca_file=home / "our ca.pem"), tmp_path)
    pipeline.configure(retry_delays=("100ms",))
    try:
        await pipeline.rows(story.LEDGER)
        await story.tell(pipeline)
    finally:
        pipeline.close()


@pytest.mark.parametrize("setting", CLIENTS)
@pytest.mark.parametrize("fault", ["no authority", "another authority", "another name"])
async def test_a_certificate_that_does_not_hold_is_refused_in_one_line(urls, home, setting, fault):
    authorities = {"another authority": home / "other.pem", "another name": home / "our ca.pem"}
    if fault == "another name" and setting == "database_url":  # libpq sees through OTHER_NAME.
        renamed = urls[setting].replace(LOOPBACK, "db.invalid") + f"&hostaddr={LOOPBACK}"
        urls = urls | {setting: renamed}
    elif fault == "another name":
        urls = urls | {setting: urls[setting].replace(LOOPBACK, OTHER_NAME)}
    with pytest.raises(FanlineError) as refusal:
        await CLIENTS[setting](Settings.model_construct(**urls, ca_file=authorities.get(fault)))
    [line] = str(refusal.value).splitlines()
    assert (
        f"FANLINE_CA_FILE, and that the certificate names the host in FANLINE_{setting.upper()}"
        in line
    )
    assert ("match" in line) == (fault == "another name")


@pytest.mark.parametrize("setting", CLIENTS)
async def test_each_url_can_name_the_authority_in_its_own_way(urls, home, setting):
    file = str(home / "our ca.pem")
    own = {
        "database_url": "&" + urlencode({"sslrootcert": file}).replace("+", "%20"),
        "amqp_url": "?" + urlencode({"ssl_options": {"cafile": file}}),
        "redis_url": "?" + urlencode({"ssl_ca_certs": file}),
    }
    urls = {name: url + own.get(name, "") for name, url in urls.items()}
    for ca_file in (None, home / "other.pem"):
        await CLIENTS[setting](Settings.model_construct(**urls, ca_file=ca_file))


async def test_require_is_stricter_than_in_libpq_and_prefer_is_the_way_out(urls, tmp_path):
    with psycopg.connect(urls["database_url"]) as db:
        assert db.pgconn.ssl_in_use
    pipeline = Pipeline(Settings.model_construct(**urls), tmp_path)
    [line] = (await pipeline.cli("migrate", code=1)).err.splitlines()
    assert "certificate verify failed" in line

    unverified = urls["database_url"].replace("require", "prefer")
    await to_postgres(Settings.model_construct(database_url=unverified))
