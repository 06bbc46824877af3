"""Real servers for every test.

They are throwaway embedded ones. FANLINE_TEST_HOME names a home to use and leave running instead,
which saves their start when you run a few tests often. With FANLINE_TEST_SERVERS=containers they
come from testcontainers, except for a test that asks for `faults` or is marked `embedded`.
"""

import os
import shutil
import sys
from contextlib import ExitStack, closing
from functools import cache
from pathlib import Path

import hypothesis
import pytest

from fanline import Consumer
from fanline.embedded import Embedded
from fanline.postgres import database
from fanline.settings import Settings
from tests.support import containers, sandbox
from tests.support.pipeline import Pipeline

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

SERVERS = os.environ.get("FANLINE_TEST_SERVERS") or "embedded"


def pytest_configure(config):
    if SERVERS not in ("embedded", "containers"):
        raise pytest.UsageError(f"FANLINE_TEST_SERVERS is {SERVERS!r}. Use embedded or containers.")
    config.addinivalue_line("markers", "embedded: needs more of `servers` than their URLs")


def pytest_report_header():
    if SERVERS == "containers":
        return f"servers: {', '.join(map(containers.image, containers.IMAGES))}"
    return "servers: embedded"


@pytest.fixture(autouse=True)
def _own_import_path(monkeypatch):
    """Loading a test's app puts its directory on the path, where the next test would find it."""
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture(scope="session")
def at_exit():
    """One stack, so that what lives on a server goes before the server does."""
    with ExitStack() as stack:
        yield stack


@pytest.fixture(scope="session")
def throwaway_servers(at_exit):
    servers = at_exit.enter_context(Embedded.throwaway())
    sandbox.make_logins_cheap(servers.urls)
    return servers


@pytest.fixture(scope="session")
def embedded_servers(request):
    if home := os.environ.get("FANLINE_TEST_HOME"):
        servers = Embedded(Path(home))
        servers.start()
        return servers
    return request.getfixturevalue("throwaway_servers")


@pytest.fixture(scope="session")
def shared_servers(request, at_exit):
    if SERVERS == "containers":
        return at_exit.enter_context(containers.started())
    return request.getfixturevalue("embedded_servers")


@pytest.fixture
def servers(request):
    if "faults" in request.fixturenames:
        return request.getfixturevalue("throwaway_servers")
    marked = request.node.get_closest_marker("embedded")
    return request.getfixturevalue("embedded_servers" if marked else "shared_servers")


@pytest.fixture
def faults(servers, pipeline):
    """The pipeline's servers, for a test that stops or kills them. They are brought back after."""
    yield servers
    if servers.rabbitmq.pid is None:
        # RabbitMQ 4.2.5 can declare no quorum queue once it has deleted one that was still waking.
        shutil.rmtree(servers.rabbitmq.data_dir)
    servers.start()


@pytest.fixture(scope="session")
def template_for(at_exit):
    return cache(lambda urls: at_exit.enter_context(sandbox.migrated_template(urls)))


@pytest.fixture(scope="session")
def databases_on(at_exit, template_for):
    return cache(
        lambda urls: at_exit.enter_context(closing(sandbox.Databases(urls, template_for(urls))))
    )


@pytest.fixture
def database_settings(servers, databases_on):
    """Settings with a migrated database and nothing else, for tests that need no broker."""
    with databases_on(servers.urls).lend() as url:
        yield Settings.model_construct(database_url=url)


@pytest.fixture
async def db(database_settings):
    async with database.connection(database_settings) as connection:
        yield connection


@pytest.fixture
async def pool(database_settings):
    async with database.pool(database_settings, size=4) as connections:
        yield connections


@pytest.fixture
async def lent_pool(database_settings):
    """As a worker has it for its handlers."""
    async with database.pool(database_settings, size=4, lent_to=Consumer("shop")) as connections:
        yield connections


@pytest.fixture
def pipeline(servers, database_settings, tmp_path):
    """On the same database as `db` and `pool`. It has three short retry delays."""
    urls = servers.urls
    with sandbox.new_vhost(urls) as amqp_url, sandbox.new_redis_database(urls) as redis_url:
        driven = Pipeline(database_settings, tmp_path)
        driven.configure(
            app=("timeline", "push", "analytics"),
            amqp_url=amqp_url,
            redis_url=redis_url,
            management_url=urls.management,
            retry_delays=("100ms", "100ms", "200ms"),
        )
        yield driven
        driven.close()
