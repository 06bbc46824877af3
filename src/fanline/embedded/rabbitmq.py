"""A RabbitMQ node, and the port mapper through which Erlang nodes find each other."""

import os
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fanline.embedded.install import Report, quietly
from fanline.embedded.ports import LOOPBACK
from fanline.embedded.server import Command, Server
from fanline.embedded.state import USER, write_private
from fanline.errors import FanlineError

_SPECS = ("rabbitmq-server=4.2",)
_CTL_SECONDS = 120
_SETTINGS = """\
listeners.tcp.1 = {host}:{ports.amqp}
management.tcp.ip = {host}
management.tcp.port = {ports.management}
distribution.listener.interface = {host}
default_user = {user}
default_pass = {password}
default_user_tags.administrator = true
raft.wal_max_size_bytes = 64000000
# Counting for the management page's rates takes a tenth of the CPU. fanline has its own.
management.rates_mode = none
log.console = true
log.console.use_colors = off
log.file = false
log.connection.level = warning
"""
# For every Erlang VM, rabbitmqctl and the node's own helpers included: stay on loopback,
# start no second port mapper, and don't spin while idle.
_EVERY_VM = (
    "-kernel inet_dist_use_interface {127,0,0,1} -start_epmd false +fnu "
    "+sbwt none +sbwtdcpu none +sbwtdio none"
)
# As the rabbitmq-server script, which can't run from a path with spaces. Schedulers are not
# pinned to cores, because several nodes may share them.
_NODE_VM = (
    "-noinput -s rabbit boot -boot start_sasl +B i +W w +pc unicode +P 1048576 +t 5000000 "
    "+zdbbl 128000 +MBas ageffcbf +MHas ageffcbf +MBlmbcs 512 +MMmcs 30 "
    "-syslog logger [] -syslog syslog_error_logger false "
    "-kernel prevent_overlapping_partitions false "
    # At 32, the default, a batch reaches the disk in small pieces. 3.13 has no setting for it.
    "-rabbit quorum_commands_soft_limit 256 "
    # Room for a batch in each quorum queue's heap saves a tenth of the CPU, in collections.
    "-ra server_min_heap_size 500000 -ra server_min_bin_vheap_size 2000000 "
    "-ra wal_min_heap_size 500000 -ra wal_min_bin_vheap_size 2000000 "
    # Such heaps share large blocks of memory. Mapped one by one, they fault in at each collection.
    "+MHsbct 32768 +MHsmbcs 65536 +MHlmbcs 65536"
)
# A quorum queue that was declared just before a crash comes back empty, and never elects a leader.
_REMADE_A_QUEUE = b"Starting member as a new one"
_ELECT_LEADERS = (
    "[catch ra:trigger_election({Name, node()}) || Q <- rabbit_amqqueue:list_by_type(quorum), "
    "{Name, _} <- [amqqueue:get_pid(Q)], ra_leaderboard:lookup_leader(Name) =:= undefined]."
)


class Epmd(Server):
    """The nodes of a cluster share one. They start it; whoever made it stops it."""

    title = "Erlang port mapper"
    program = "epmd"
    package = "rabbitmq"
    specs = _SPECS

    def prepare(self) -> Command:
        # It takes no argument that could carry the tag, so the tag goes in its path.
        link = self.directory / self.tag / "epmd"
        link.parent.mkdir(exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(self.prefix / "bin/epmd")
        return [link, "-address", LOOPBACK, "-port", str(self.port)]

    def answers(self) -> bool:
        return bool(self.reply_to(b"\x00\x01n"))  # It asks for the nodes' names.


class NodePorts(NamedTuple):
    amqp: int
    management: int
    distribution: int


class RabbitNode(Server):
    """With an empty `data_dir` it comes up with the same user, password and virtual host."""

    title = "RabbitMQ"
    program = "beam.smp"
    package = "rabbitmq"
    specs = _SPECS

    def __init__(
        self,
        directory: Path,
        *,
        ports: NodePorts,
        epmd: Epmd,
        password: str,
        cookie: str,
        name: str = "fanline",
        extra_config: str = "",
    ) -> None:
        super().__init__(directory, ports.amqp, password)
        self.node_name = f"{name}@localhost"
        self.node_ports, self.ports = ports, list(ports)
        self.epmd = epmd
        self.extra_config = extra_config
        self._cookie = cookie

    @property
    def environment(self) -> dict[str, str]:
        rabbitmq = self.prefix / "lib/rabbitmq"
        # Its disk monitor puts this path between single quotes for a shell, and hangs on another.
        data_dir = "/proc/self/cwd/data" if "'" in str(self.data_dir) else str(self.data_dir)
        return super().environment | {
            "ERL_AFLAGS": _EVERY_VM,
            "ERL_CRASH_DUMP_SECONDS": "0",  # A dump would hold passwords and messages.
            "ERL_EPMD_ADDRESS": LOOPBACK,
            "ERL_EPMD_PORT": str(self.epmd.port),
            "ERL_LIBS": str(rabbitmq / "plugins"),
            "ERL_MAX_PORTS": "65536",
            "SYS_PREFIX": str(self.directory),  # Keeps it from reading /etc/rabbitmq.
            "RABBITMQ_HOME": str(rabbitmq),
            "RABBITMQ_NODENAME": self.node_name,
            "RABBITMQ_DIST_PORT": str(self.node_ports.distribution),
            "RABBITMQ_CONFIG_FILE": str(self.directory / "rabbitmq.conf"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(self.directory / "enabled_plugins"),
            "RABBITMQ_MNESIA_BASE": data_dir,
            "RABBITMQ_LOG_BASE": str(self.directory),
        }

    def start(self, report: Report = quietly) -> None:
        self.install(report)
        # Before the port mapper, whose directory may lie inside this one.
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.epmd.start()
        super().start(report)

    def _boot(self, report: Report) -> None:
        super()._boot(report)
        if _REMADE_A_QUEUE in self.log.read_bytes().rpartition(b"Starting RabbitMQ")[2]:
            self.ctl("eval", _ELECT_LEADERS)

    def prepare(self) -> Command:
        self.data_dir.mkdir(exist_ok=True)
        settings = _SETTINGS.format(
            host=LOOPBACK, ports=self.node_ports, user=USER, password=self.password
        )
        write_private(self.directory / "rabbitmq.conf", f"{settings}{self.extra_config}\n")
        write_private(self.directory / ".erlang.cookie", self._cookie)
        plugins = self.directory / "enabled_plugins"
        if not plugins.exists():
            write_private(plugins, "[rabbitmq_management].\n")
        return [self.prefix / "bin/erl", *_NODE_VM.split(), "-extra", self.tag]

    def answers(self) -> bool:
        import httpx  # Every command imports this module, and few of them start a server.

        if not self.reply_to(b"AMQP\x00\x00\x09\x01").startswith(b"\x01"):  # A method frame.
            return False
        url = f"http://{LOOPBACK}:{self.node_ports.management}/api/whoami"
        try:
            answer = httpx.get(url, auth=(USER, self.password), trust_env=False)
        except httpx.HTTPError:
            return False
        if answer.status_code == httpx.codes.UNAUTHORIZED:
            raise self.failure(
                f"refuses the saved password of its user {USER!r}. Set that password again, or "
                "set FANLINE_HOME to a new directory"
            )
        return answer.is_success

    def resume(self) -> None:
        super().resume()
        with suppress(FanlineError):  # A node that is booting or exiting refuses, rightly.
            self.ctl("start_app")

    def ctl(self, *arguments: str) -> str:
        """Runs rabbitmqctl against this node, and returns what it printed."""
        if self.pid is None:
            raise self.failure("is not running. Run `fanline embedded start`")
        script = self.prefix / "lib/rabbitmq/escript/rabbitmqctl"
        command = " ".join(["rabbitmqctl", *arguments[:1]])  # The rest may hold a password.
        try:
            finished = subprocess.run(
                [self.prefix / "bin/escript", script, *arguments],
                env=self.environment | {"ERL_FLAGS": "-noinput -boot start_clean"},
                cwd=self.directory,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_CTL_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise self.failure(f"did not finish `{command}` in {_CTL_SECONDS} s") from None
        if finished.returncode:
            cause = " ".join(os.fsdecode(finished.stderr or finished.stdout).split())[:300]
            raise self.failure(f"failed `{command}`: {cause}")
        return finished.stdout.decode(errors="replace")
