from pathlib import Path

import pytest

from fanline.errors import UsageError
from fanline.postgres import database
from fanline.postgres.database import tls_options
from fanline.settings import Settings

OURS = Path("/ours.pem")


@pytest.mark.parametrize(
    ("url", "environment", "ca_file", "expected"),
    [
        ({}, {}, None, ()),
        ({}, {}, OURS, ("verify-full", "/ours.pem")),
        ({"sslrootcert": "/url.pem"}, {}, None, ("verify-full", "/url.pem")),
        ({"sslmode": "require"}, {}, OURS, ("verify-full", "/ours.pem")),
        ({"sslmode": "verify-ca", "sslrootcert": "/url.pem"}, {}, OURS, ("verify-ca", "/url.pem")),
        ({"sslmode": "disable"}, {"PGSSLMODE": "require"}, OURS, ()),
        ({}, {"PGSSLMODE": "require", "PGSSLROOTCERT": "/e.pem"}, None, ("verify-full", "/e.pem")),
    ],
)
def test_what_is_asked_of_postgres(monkeypatch, url, environment, ca_file, expected):
    for name in ("PGSSLMODE", "PGSSLROOTCERT"):
        monkeypatch.setenv(name, environment.get(name, ""))
    assert tuple(tls_options(url, ca_file).values()) == expected


@pytest.mark.parametrize(
    ("name", "cause"), [("absent", "No such file"), ("text", "no certificate")]
)
def test_a_wrong_ca_file_is_named_at_the_start(monkeypatch, tmp_path, name, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text").write_text("hello")
    monkeypatch.setenv("FANLINE_CA_FILE", name)
    with pytest.raises(UsageError, match=f"FANLINE_CA_FILE: .*{cause}.*PEM"):
        Settings.load()


async def test_a_direct_connection_keeps_its_prepared_statements(db, lent_pool):
    assert not await database.is_pooled(db)
    async with lent_pool.connection() as pooled:
        with database.connect_blocking(lent_pool) as blocking:
            assert [each.prepare_threshold for each in (db, pooled, blocking)] == [5, 5, 5]
