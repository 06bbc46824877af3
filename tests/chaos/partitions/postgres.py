"""A PostgreSQL primary with a synchronous standby."""

import os
import shutil
from contextlib import contextmanager, suppress

import psycopg

from fanline.embedded.install import install
from fanline.embedded.postgres import Postgres, identity_for
from tests.support.waiting import eventually

PORT = 15432
_DISK_MEGABYTES = 1500
_SETTINGS = f"""
port = {PORT}
unix_socket_directories = ''
dynamic_shared_memory_type = mmap
max_connections = 400
max_wal_size = 128MB
wal_keep_size = 128MB
jit = off
search_path = public
synchronous_standby_names = '*'
wal_sender_timeout = 10s
wal_receiver_timeout = 10s
wal_retrieve_retry_interval = 500ms
"""
_IN_STEP = "SELECT FROM pg_stat_replication WHERE sync_state = 'sync' AND state = 'streaming'"


def installed(report):
    return install(Postgres.package, list(Postgres.specs), report)


class Databases:
    def __init__(self, network, hosts, password):
        self.hosts, self._password, self.servers = hosts, password, {}
        self.primary, self.standby = hosts
        self._bin = installed(print) / "bin"
        self._identity = identity_for(self._bin / "postgres", hosts[0].directory)
        self._environment = {"PATH": f"{self._bin}:{os.defpath}", "PGPASSWORD": password}
        for host in hosts:
            network.add_disk(host.directory / "disk", _DISK_MEGABYTES)
            self._identity.take_over(host.directory)

    def url(self, database, hosts=None):
        addresses = ",".join(f"{host.address}:{PORT}" for host in hosts or self.hosts)
        return f"postgresql://chaos:{self._password}@{addresses}/{database}"

    def connect(self, database, host=None):
        """For the run itself, whose links are never cut."""
        url = self.url(database, [host or self.primary])
        return psycopg.AsyncConnection.connect(url, autocommit=True)

    async def rows(self, database, query, parameters=None, *, host=None):
        async with await self.connect(database, host) as db:
            cursor = await db.execute(query, parameters)
            return await cursor.fetchall() if cursor.description is not None else []

    async def set_up(self):
        host = self.primary
        (password_file := host.directory / "password").write_text(self._password)
        options = ["-U", "chaos", "--auth=scram-sha-256", "--encoding=UTF8", "--locale=C"]
        await self._run(host, "initdb", *options, f"--pwfile={password_file}")
        with (host.directory / "disk/data/postgresql.conf").open("a") as settings:
            settings.write(_SETTINGS)
        access = "host all,replication all all scram-sha-256\n"
        (host.directory / "disk/data/pg_hba.conf").write_text(access)
        await self.start(host)
        await self.rebuild_standby()

    async def start(self, host):
        """Returns when it answers. One that gives up, as on a full disk, is started again."""

        async def answers():
            if host not in self.servers or not self.servers[host].running:
                (host.directory / "disk/data/postmaster.pid").unlink(missing_ok=True)
                command = ["postgres", "-D", "disk/data", "-h", host.own_address]
                command = [*self._identity.wrapper, *command]
                self.servers[host] = host.start("postgres", command, self._environment)
            with suppress(psycopg.OperationalError):
                return await self.rows("postgres", "SELECT 1", host=host)

        await eventually(answers, timeout=120)

    async def promote(self):
        """The old primary must be dead or cut off. Commits wait until there is a new standby."""
        await self.rows("postgres", "SELECT pg_promote()", host=self.standby)
        self.primary, self.standby = self.standby, self.primary

    async def rebuild_standby(self):
        if old := self.servers.get(self.standby):
            old.kill()
        shutil.rmtree(self.standby.directory / "disk/data", ignore_errors=True)
        source = ["-h", self.primary.address, "-p", PORT, "-U", "chaos"]
        options = ["--checkpoint=fast", "--wal-method=fetch", "--write-recovery-conf"]
        await self._run(self.standby, "pg_basebackup", *source, *options, "--no-manifest")
        await self.start(self.standby)
        await self.until_in_step()

    async def until_in_step(self):
        await eventually(lambda: self.rows("postgres", _IN_STEP), timeout=120)

    async def dump(self, databases):
        for name in databases:
            command = ["pg_dump", "--file", f"{name}.sql", self.url(name, [self.primary])]
            await self.primary.run(command, self._environment, check=False)

    @contextmanager
    def full_disk(self):
        ballast = self.primary.directory / "disk/ballast"
        with ballast.open("wb", buffering=0) as file, suppress(OSError):
            room = shutil.disk_usage(ballast).free
            os.posix_fallocate(file.fileno(), 0, file.seek(room - 20 * 2**20))
            while True:
                file.write(bytes(4096))
        try:
            yield
        finally:
            ballast.unlink()

    async def _run(self, host, program, *arguments):
        command = [*self._identity.wrapper, program, "-D", "disk/data", *arguments]
        await host.run(command, self._environment)
