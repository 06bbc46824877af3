"""The pytest plugin. Every pytest run loads it, so it imports and starts nothing until asked."""

import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import pytest

if TYPE_CHECKING:
    from psycopg import Connection

    from fanline.testing import Flow

_SHORT_WAITS = {"FANLINE_RETRY_DELAYS": ",".join(["20ms"] * 6), "FANLINE_RELAY_POLL": "20ms"}


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("fanline_app", "FANLINE_APP for fanline's fixtures.")


@pytest.fixture(scope="session")
def fanline_migrate(pytestconfig: pytest.Config) -> Callable[..., None]:
    """`fanline_migrate(url=...)` adds the schema to a test database that something else made."""
    from fanline.testing.flow import run_command

    with pytest.MonkeyPatch.context() as patch:
        _name_the_app(pytestconfig, patch)
        script = run_command(pytestconfig.rootpath, "migrate", "--sql")

    def migrate(url: str) -> None:
        with _connect(url) as db:
            db.execute(script.encode())

    return migrate


@pytest.fixture(scope="session")
def fanline_database(fanline_migrate: Callable[..., None]) -> Iterator[str]:
    """The URL of a new, migrated database. From here on the FANLINE_ URLs name test servers."""
    from fanline.embedded import Embedded

    with ExitStack() as at_end, pytest.MonkeyPatch.context() as patch:
        if home := os.environ.get("FANLINE_TEST_HOME"):
            (servers := Embedded(home)).start()
        else:
            servers = at_end.enter_context(Embedded.throwaway())
        urls, name = servers.urls, f"test_{secrets.token_hex(6)}"
        admin = at_end.enter_context(_connect(urls.database))
        admin.execute(f"CREATE DATABASE {name} TEMPLATE template0")
        at_end.callback(admin.execute, f"DROP DATABASE {name} WITH (FORCE)")
        # The role has the name of the schema, where the project's tables would otherwise go.
        admin.execute(f"ALTER DATABASE {name} SET search_path = public")
        fanline_migrate(url := _with_path(urls.database, name))
        patch.setenv("FANLINE_DATABASE_URL", url)
        patch.setenv("FANLINE_AMQP_URL", urls.amqp)
        patch.setenv("FANLINE_REDIS_URL", urls.redis)
        patch.setenv("FANLINE_MANAGEMENT_URL", urls.management)
        yield url


@pytest.fixture
def fanline_connection(fanline_database: str) -> Iterator["Connection"]:
    """A psycopg connection to `fanline_database`, in a transaction that is rolled back."""
    with _connect(fanline_database, autocommit=False) as db, db.transaction(force_rollback=True):
        yield db


@pytest.fixture
def fanline_flow(
    fanline_database: str,
    fanline_migrate: Callable[..., None],
    pytestconfig: pytest.Config,
    tmp_path_factory: pytest.TempPathFactory,
    monkeypatch: pytest.MonkeyPatch,
) -> Iterator["Flow"]:
    """The app's consumers as real processes, on `fanline_database` with no events in it yet."""
    import httpx
    from psycopg.errors import LockNotAvailable

    from fanline.testing import Flow

    name = f"test_{secrets.token_hex(6)}"
    _name_the_app(pytestconfig, monkeypatch)
    for key, value in _SHORT_WAITS.items():
        monkeypatch.setenv(key, os.environ.get(key) or value)
    monkeypatch.setenv("FANLINE_AMQP_URL", _with_path(os.environ["FANLINE_AMQP_URL"], name))
    # The namespace keeps an earlier test's Redis keys from hiding an event with the same id.
    monkeypatch.setenv("FANLINE_NAMESPACE", name)
    vhost = _with_path(os.environ["FANLINE_MANAGEMENT_URL"], f"api/vhosts/{name}")
    with _connect(fanline_database) as db, ExitStack() as at_end:
        try:
            db.execute("SET LOCAL lock_timeout = '10s'; DROP SCHEMA fanline CASCADE")
        except LockNotAvailable:
            pytest.fail(
                "An open transaction has used the outbox, so it cannot be emptied. End it first."
            )
        fanline_migrate(fanline_database)
        api = at_end.enter_context(httpx.Client(timeout=60, trust_env=False))
        api.put(vhost, json={}).raise_for_status()
        at_end.callback(api.delete, vhost)
        with closing(Flow(db, pytestconfig.rootpath, tmp_path_factory.mktemp("fanline"))) as flow:
            yield flow


def _name_the_app(config: pytest.Config, patch: pytest.MonkeyPatch) -> None:
    if app := config.getini("fanline_app"):
        patch.setenv("FANLINE_APP", app)


def _connect(url: str, *, autocommit: bool = True) -> "Connection":
    import psycopg

    return psycopg.connect(url, autocommit=autocommit)


def _with_path(url: str, path: str) -> str:
    return urlsplit(url)._replace(path=f"/{path}").geturl()
