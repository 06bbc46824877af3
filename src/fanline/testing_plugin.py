"""The pytest plugin. Every pytest run loads it, so it imports and starts nothing until asked."""

from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from psycopg import Connection

    from fanline.testing.flow import Flow, Stage


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("fanline_app", "FANLINE_APP for the fixture fanline_flow.")


@pytest.fixture(scope="session")
def fanline_stage(pytestconfig: pytest.Config) -> Iterator["Stage"]:
    """What the other fixtures of the session share. Not for tests."""
    from fanline.testing.flow import Stage

    with closing(Stage(pytestconfig.rootpath)) as stage:
        yield stage


@pytest.fixture(scope="session")
def fanline_database(fanline_stage: "Stage") -> Iterator[str]:
    """The URL of a new, migrated database. From here on the FANLINE_ URLs name test servers."""
    environment = fanline_stage.call("open_database")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, value)
        yield environment["FANLINE_DATABASE_URL"]


@pytest.fixture(scope="session")
def fanline_migrate(fanline_stage: "Stage") -> Callable[..., object]:
    """`fanline_migrate(url=...)` adds the schema to a test database that something else made."""
    return partial(fanline_stage.call, "migrate")


@pytest.fixture
def fanline_connection(fanline_database: str) -> Iterator["Connection[Any]"]:
    """A psycopg connection to `fanline_database`, in a transaction that is rolled back."""
    import psycopg

    with psycopg.connect(fanline_database) as db, db.transaction(force_rollback=True):
        yield db


@pytest.fixture
def fanline_flow(
    fanline_database: str,
    pytestconfig: pytest.Config,
    tmp_path_factory: pytest.TempPathFactory,
    monkeypatch: pytest.MonkeyPatch,
) -> Iterator["Flow"]:
    """The app's consumers as real processes, on `fanline_database` with no events in it yet."""
    from fanline.testing.flow import Flow, Stage

    if app := pytestconfig.getini("fanline_app"):
        monkeypatch.setenv("FANLINE_APP", app)
    with closing(Stage(pytestconfig.rootpath)) as stage:
        logs = str(tmp_path_factory.mktemp("fanline"))
        for name, value in stage.call("open_flow", logs=logs).items():
            monkeypatch.setenv(name, value)
        yield Flow(stage)
