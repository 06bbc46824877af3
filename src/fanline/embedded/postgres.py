"""PostgreSQL, with durability on. It refuses root, so under root it runs as another user."""

import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from fanline.embedded.ports import LOOPBACK
from fanline.embedded.server import Command, Server
from fanline.embedded.state import DATABASE, USER
from fanline.errors import FanlineError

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
_INITDB = f"initdb -U {USER} --auth=reject --encoding=UTF8 --locale=C --lc-ctype=C.UTF-8"
# A failed statement must not be logged: it holds the password.
_SINGLE_USER = "postgres --single --exit_on_error=on --log_min_error_statement=panic"
NOBODY = 65_534
# Without no_setuid_fixup, access(2) ignores the capability.
_SETPRIV = f"setpriv --reuid={NOBODY} --regid={NOBODY} --clear-groups --securebits=+no_setuid_fixup"


@dataclass(frozen=True)
class Identity:
    wrapper: tuple[str, ...] = ()
    """What to put before a command to run it under this identity."""
    owner: int | None = None
    """The user and group that its files must belong to, unless that is the caller."""

    def take_over(self, directory: Path) -> None:
        if self.owner is not None and directory.stat().st_uid != self.owner:
            # The directory goes last, so an interrupted run is taken up again.
            for path in (*directory.rglob("*"), directory):
                os.chown(path, self.owner, self.owner, follow_symlinks=False)


def _nobody_with(capability: str) -> Identity:
    options = (f"--inh-caps=+{capability}", f"--ambient-caps=+{capability}")
    return Identity((*_SETPRIV.split(), *options), owner=NOBODY)


# The least powerful comes first. Docker's defaults allow only the last.
IDENTITIES_FOR_ROOT = (
    _nobody_with("dac_read_search"),
    Identity(("unshare", f"--map-user={NOBODY}", f"--map-group={NOBODY}"), owner=0),
    _nobody_with("dac_override"),
)


def identity_for(program: Path, directory: Path) -> Identity:
    """One other than root that can run `program` and reach `directory`, even in root's home."""
    if os.geteuid() != 0:
        return Identity()
    for identity in IDENTITIES_FOR_ROOT:
        probe = [*identity.wrapper, "test", "-x", str(program), "-a", "-x", str(directory)]
        with suppress(FileNotFoundError, subprocess.CalledProcessError):
            subprocess.run(probe, env={"PATH": os.defpath}, capture_output=True, check=True)
            return identity
    raise FanlineError(
        f"{program.name} refuses to run as root, and neither setpriv nor unshare could give "
        f"another user a way to {directory}. Install util-linux, or run fanline as an ordinary "
        "user."
    )


class Postgres(Server):
    title = "PostgreSQL"
    program = package = "postgres"
    helpers = ("postgres: ",)
    specs = ("postgresql=18",)
    stop_signal = signal.SIGINT  # SIGTERM would wait for every client to leave.
    abort_signal = signal.SIGQUIT  # SIGKILL would leave its shared memory behind.

    def prepare(self) -> Command:
        postgres = self.prefix / "bin/postgres"
        identity = identity_for(postgres, self.directory)
        if not any(self.data_dir.glob("*")):
            self._create_cluster(identity)
        identity.take_over(self.data_dir)
        # None of its processes is left, but it refuses to start if that pid is in use again.
        (self.data_dir / "postmaster.pid").unlink(missing_ok=True)
        # The cluster's name shows in every backend's title, so orphans can be found too.
        options = ["-p", str(self.port), "-c", f"cluster_name={self.tag}"]
        return [*identity.wrapper, postgres, "-D", self.data_dir, *options]

    def answers(self) -> bool:
        probe = f"pg_isready --quiet -h {LOOPBACK} -p {self.port} -U {USER} -d postgres"
        return subprocess.call(probe.split(), env=self.environment) == 0

    def _create_cluster(self, identity: Identity) -> None:
        """Builds it aside, so that an interrupted first start leaves no half-made cluster."""
        for abandoned in self.directory.glob("draft-*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        draft = Path(tempfile.mkdtemp(prefix="draft-", dir=self.directory))
        identity.take_over(draft)
        self.run("create its data directory", [*identity.wrapper, *_INITDB.split(), "-D", draft])
        with (draft / "postgresql.conf").open("a") as configuration:
            configuration.write(_SETTINGS)
        (draft / "pg_hba.conf").write_text(_ACCESS)
        self.run(
            "create its database",
            [*identity.wrapper, *_SINGLE_USER.split(), "-D", draft, "postgres"],
            stdin=f"ALTER ROLE {USER} PASSWORD '{self.password}'\nCREATE DATABASE {DATABASE}\n",
        )
        draft.replace(self.data_dir)
