import os
import socket

import pytest

from fanline.errors import UsageError
from fanline.postgres import database
from fanline.settings import Settings

URLS = {"DATABASE_URL": "postgresql://h/d", "AMQP_URL": "amqp://u:p@h", "REDIS_URL": "none"}


@pytest.fixture
def load(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("FANLINE_")]:
        monkeypatch.delenv(name)

    def load(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(f"FANLINE_{name}", value)
        return Settings.load()

    return load


def test_the_environment_wins_over_the_env_file(load, tmp_path):
    (tmp_path / ".env").write_text("FANLINE_APP=a, b.py\nFANLINE_RETRY_DELAYS=9s\nOTHER=1\n")
    settings = load(RETRY_DELAYS="50ms, 2m")
    assert (settings.app, settings.default_retry.delays_ms) == (("a", "b.py"), (50, 120_000))


def test_several_nodes_are_split_and_no_secret_is_shown(load):
    settings = load(**URLS | {"AMQP_URL": "amqp://u:s3cret@a, amqp://u:s3cret@b/v"})
    assert settings.amqp_urls == ["amqp://u:s3cret@a", "amqp://u:s3cret@b/v"]
    assert "s3cret" not in repr(settings)


@pytest.mark.parametrize(
    ("variables", "said"),
    [
        ({"DATABASE_URL": "postgresql://u:s3cret@h/d"}, "FANLINE_AMQP_URL and FANLINE_REDIS_URL"),
        (URLS | {"AMQP_URL": "amqp://u:s3cret@h:port"}, "FANLINE_AMQP_URL must look like"),
        (URLS | {"AMQP_URL": "amqp://u:s3cret@mq..svc"}, "FANLINE_AMQP_URL has a host name with"),
        (URLS | {"REDIS_URL": f"redis://{'r' * 64}"}, "FANLINE_REDIS_URL has a host name with"),
        (URLS | {"REDIS_URL": "redis+sentinel://a,.b/m"}, "FANLINE_REDIS_URL has a host name with"),
        ({"RETRY_DELAYS": "1s,soon"}, "FANLINE_RETRY_DELAYS: 'soon' is no duration"),
        ({"RETRY_DELAYS": "0s"}, "FANLINE_RETRY_DELAYS: A retry delay is out of range"),
        ({"NAMESPACE": "amq"}, "FANLINE_NAMESPACE"),
    ],
)
def test_a_wrong_setting_is_named(load, variables, said):
    with pytest.raises(UsageError, match=said) as refused:
        load(**variables)
    assert "s3cret" not in str(refused.value)


@pytest.mark.parametrize(
    ("setting", "url", "server"),
    [
        ("FANLINE_DATABASE_URL", "postgresql://u:s3cret@127.0.0.1:{}/d", "PostgreSQL"),
        ("FANLINE_AMQP_URL", "amqp://u:s3cret@127.0.0.1:{}", "RabbitMQ"),
        ("FANLINE_REDIS_URL", "redis://:s3cret@127.0.0.1:{}", "Redis"),
    ],
)
async def test_a_server_that_cannot_be_reached_is_one_line(pipeline, setting, url, server):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        wrong = {setting: url.format(closed.getsockname()[1])}
        (line,) = (await pipeline.cli("consume", "push", code=1, **wrong)).err.splitlines()
    assert f"Cannot reach {server}" in line
    assert "`fanline embedded start`" in line
    assert "s3cret" not in line


@pytest.mark.parametrize("password", ["s3cret/part", "part@s3cret", "123/s3cret"])
async def test_a_password_that_is_not_percent_encoded_is_not_shown(password):
    url = f"postgresql://app:{password}@127.0.0.1/d"
    with pytest.raises(UsageError, match="percent-encoded") as refused:
        await database.connect(Settings.model_construct(database_url=url))
    assert "s3cret" not in str(refused.value)


@pytest.mark.parametrize("hosts", ["db..svc", "127.0.0.1,.svc"])
async def test_a_database_host_with_an_empty_part_is_named(hosts):
    with pytest.raises(UsageError, match="FANLINE_DATABASE_URL has a host name with an empty"):
        await database.connect(Settings.model_construct(database_url=f"postgresql://{hosts}/d"))
