from pathlib import Path
from urllib.parse import urlsplit

import psycopg
import pytest

from fanline.embedded.ports import LOOPBACK, free_ports
from fanline.embedded.postgres import identity_for
from fanline.embedded.server import Server
from fanline.migrations.runner import shipped
from fanline.postgres import database
from tests.compatibility import story
from tests.support import sandbox

pytestmark = pytest.mark.compatibility

# Few server connections, taken in turn, so that whatever a client leaves on one is soon met.
CONFIGURATION = """
[databases]
{database} = host={url.hostname} port={url.port}
[pgbouncer]
listen_addr = {host}
listen_port = {port}
unix_socket_dir =
auth_type = scram-sha-256
auth_file = users.txt
pool_mode = transaction
default_pool_size = 6
server_round_robin = 1
"""


class PgBouncer(Server):
    title = "PgBouncer"
    program = "pgbouncer"

    def __init__(self, directory, database_url):
        super().__init__(directory, free_ports(1)[0])
        self._behind = url = urlsplit(database_url)
        self.url = url._replace(netloc=f"{url.username}:{url.password}@{LOOPBACK}:{self.port}")

    def install(self, report=None):
        return Path(story.program("pgbouncer", "Run `apt-get install pgbouncer`.")).parents[1]

    def prepare(self):
        url, file = self._behind, self.directory / f"{self.tag}.ini"
        settings = {"database": url.path[1:], "url": url, "host": LOOPBACK, "port": self.port}
        file.write_text(CONFIGURATION.format(**settings))
        (self.directory / "users.txt").write_text(f'"{url.username}" "{url.password}"\n')
        pgbouncer = Path(story.program("pgbouncer", ""))
        return [*identity_for(pgbouncer, self.directory).wrapper, pgbouncer, file]

    def answers(self):
        return "process up" in self.log.read_text()


@pytest.fixture
def pgbouncer(pipeline, servers, tmp_path):
    """Before an empty database, for a role whose only right is to create in it."""
    with story.new_role(servers.urls) as login, sandbox.new_database(servers.urls) as url:
        role = login.partition(":")[0]
        with psycopg.connect(url, autocommit=True) as admin:
            admin.execute(f"GRANT CREATE ON DATABASE {admin.info.dbname} TO {role}")
            admin.execute(f"{story.LEDGER}; GRANT ALL ON ledger TO {role}")
        pooler = PgBouncer(tmp_path / "pgbouncer", story.with_login(url, login))
        try:
            pooler.start()
            pipeline.configure(database_url=pooler.url.geturl())
            yield pooler
        finally:
            pooler.stop(abort=True)


async def test_everything_works_in_transaction_mode_with_no_setting(pipeline, pgbouncer):
    assert await pipeline.value("SHOW is_superuser") == "off"
    applied = (await pipeline.cli("migrate", "--json")).json["applied"]
    assert applied == [migration.name for migration in shipped()]

    up = await story.tell(pipeline)

    assert "Polling only" in up.log
    left_behind = """
        SELECT pg_backend_pid(), (SELECT count(*) FROM pg_prepared_statements)
            + (SELECT count(*) FROM pg_listening_channels())
            + (SELECT count(*) FROM pg_cursors WHERE is_holdable)
            + (SELECT count(*) FROM pg_settings
               WHERE source = 'session' AND name NOT LIKE 'transaction%' AND name NOT IN
                   ('application_name', 'client_encoding', 'DateStyle', 'TimeZone'))
    """
    async with database.connection(pipeline.settings) as db:
        backends = dict([await (await db.execute(left_behind)).fetchone() for _ in range(12)])
    assert len(backends) > 1
    assert set(backends.values()) == {0}
