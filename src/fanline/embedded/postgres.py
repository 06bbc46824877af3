"""PostgreSQL, with durability on."""

import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psutil

from fanline.embedded.ports import LOOPBACK
from fanline.embedded.processes import Command
from fanline.embedded.server import Server
from fanline.embedded.state import DATABASE, USER
from fanline.embedded.unprivileged import Identity, identity_for

# An eighth of the memory, taken only as it fills. A large import slows once its indexes outgrow it.
_SHARED_BUFFERS_MB = max(128, min(psutil.virtual_memory().total // 8 // 2**20, 2048))
_SETTINGS = f"""
listen_addresses = '{LOOPBACK}'
unix_socket_directories = ''  # A socket's path holds about 100 bytes, and a home's may be longer.
max_connections = 200
fsync = on
synchronous_commit = on
shared_buffers = {_SHARED_BUFFERS_MB}MB
max_wal_size = 4GB
random_page_cost = 1.1
jit = off
search_path = public  # With "$user" first, the role fanline would put your tables in our schema.
"""
_ACCESS = f"host all,replication all {LOOPBACK}/32 scram-sha-256\n"


class Postgres(Server):
    title = "PostgreSQL"
    program = "postgres"
    package = "postgres"
    specs = ("postgresql=18",)
    stop_signal = signal.SIGINT  # SIGTERM would wait for every client to leave.
    abort_signal = signal.SIGQUIT  # SIGKILL would leave its shared memory behind.

    def __init__(self, directory: Path, port: int, password: str) -> None:
        super().__init__(directory, port)
        self._password = password

    def prepare(self) -> Command:
        postgres = self.prefix / "bin/postgres"
        identity = identity_for(postgres, self.directory)
        if not (self.data_dir.exists() and any(self.data_dir.iterdir())):
            self._create_cluster(identity)
        identity.take_over(self.data_dir)
        # None of its processes is left, but it refuses to start if that pid is in use again.
        (self.data_dir / "postmaster.pid").unlink(missing_ok=True)
        # The cluster's name shows in every backend's title, so orphans can be found too.
        options = ["-p", str(self.port), "-c", f"cluster_name={self.tag}"]
        return [*identity.wrapper, postgres, "-D", self.data_dir, *options]

    def answers(self) -> bool:
        target = f"host={LOOPBACK} port={self.port} user={USER} dbname=postgres"
        probe = subprocess.run(
            [self.prefix / "bin/pg_isready", "--dbname", target],
            env=self.environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
        return probe.returncode == 0

    def is_main(self, command_line: str) -> bool:
        return not command_line.startswith("postgres: ")

    def _create_cluster(self, identity: Identity) -> None:
        """Builds it aside, so that an interrupted first start leaves no half-made cluster."""
        for abandoned in self.directory.glob("draft-*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        draft = Path(tempfile.mkdtemp(prefix="draft-", dir=self.directory))
        identity.take_over(draft)
        initdb: Command = [*identity.wrapper, self.prefix / "bin/initdb", "-D", draft]
        locale = ["--encoding=UTF8", "--locale=C", "--lc-ctype=C.UTF-8"]
        self.run_step(
            "create its data directory",
            [*initdb, f"--username={USER}", "--auth=reject", "--no-instructions", *locale],
        )
        with (draft / "postgresql.conf").open("a") as configuration:
            configuration.write(_SETTINGS)
        (draft / "pg_hba.conf").write_text(_ACCESS)
        postgres: Command = [*identity.wrapper, self.prefix / "bin/postgres"]
        # A failed statement must not be logged: it holds the password.
        options = ["--exit_on_error=on", "--log_min_error_statement=panic"]
        self.run_step(
            "create its database",
            [*postgres, "--single", "-D", draft, *options, "postgres"],
            stdin=f"ALTER ROLE {USER} PASSWORD '{self._password}'\nCREATE DATABASE {DATABASE}\n",
        )
        draft.replace(self.data_dir)
