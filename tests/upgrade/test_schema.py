import subprocess
from pathlib import Path

import psutil
import pytest

from tests.support import sandbox

pytestmark = [pytest.mark.slow, pytest.mark.embedded]


def schema(servers, url):
    postgres = Path(psutil.Process(servers.status()["postgres"].pid).exe())
    command = [postgres.with_name("pg_dump"), "--schema-only", "--restrict-key=same", url]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


async def test_an_upgraded_database_has_the_schema_of_a_new_one(servers, pipeline, old, new):
    await new.cli("migrate")
    upgraded = schema(servers, pipeline.settings.database_url)
    assert "CREATE TABLE fanline.outbox" in upgraded

    with sandbox.new_database(servers.urls) as url:
        pipeline.configure(database_url=url)
        await new.cli("migrate")
        assert upgraded == schema(servers, url)
