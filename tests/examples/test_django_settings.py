"""The Django settings that users copy must also lead `manage.py dbshell` to their database."""

import re
from pathlib import Path

import pytest
from django.db.backends.postgresql.client import DatabaseClient

ROOT = Path(__file__).parents[2]
MANUAL = (ROOT / "docs/how-to/frameworks.md").read_text()
SOURCES = {
    "manual": re.search(r"settings\.py <<'END'\n(.*?)\nEND", MANUAL, re.DOTALL)[1],
    "example": (ROOT / "examples/django_orders/shop/settings.py").read_text(),
}


@pytest.mark.parametrize("source", SOURCES)
def test_dbshell_is_given_the_whole_url(source, monkeypatch):
    url = "postgresql://ada:secret@127.0.0.1:6543/shop?sslmode=require"
    monkeypatch.setenv("FANLINE_DATABASE_URL", url)
    settings = {"DATABASES": {}}
    exec(SOURCES[source], settings)
    assert DatabaseClient.settings_to_cmd_args_env(settings["DATABASES"]["default"], []) == (
        ["psql", "-U", "ada", "-h", "127.0.0.1", "-p", "6543", "shop"],
        {"PGPASSWORD": "secret", "PGSSLMODE": "require"},
    )
