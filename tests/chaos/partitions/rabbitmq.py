"""Three RabbitMQ nodes, and what their administrator does to them."""

import asyncio
import os
import re
import shutil

from fanline.embedded.install import install
from fanline.embedded.rabbitmq import _NODE_VM, RabbitNode
from fanline.embedded.state import write_private
from tests.support.waiting import eventually

PORTS = AMQP_PORT, _DISTRIBUTION_PORT = 15673, 25673
_GROWING_SECONDS = 90
_SETTINGS = """\
listeners.tcp.1 = {address}:{port}
default_user = chaos
default_pass = {password}
raft.wal_max_size_bytes = 64000000
log.console = true
log.console.use_colors = off
log.file = false
log.connection.level = warning
"""
_LEADER = """
    {ok, Q} = rabbit_amqqueue:lookup(rabbit_misc:r(<<"/">>, queue, <<"%s">>)),
    element(2, amqqueue:get_pid(Q))
"""
_FORGET = """
    rabbit_quorum_queue:shrink_all('{0}'), ok = rabbit_db_cluster:forget_member('{0}', false)
"""
_JOIN = """
    rabbit_db_cluster:join('{0}', disc), true = lists:member('{0}', rabbit_nodes:list_running())
"""
_GROW = """
    [rabbit_quorum_queue:grow(N, <<".*">>, <<".*">>, all) || N <- rabbit_nodes:list_members()],
    [] = [Q || Q <- rabbit_amqqueue:list_by_type(quorum),
               length(maps:get(nodes, amqqueue:get_type_state(Q))) < 3]
"""


def installed(report):
    return install(RabbitNode.package, list(RabbitNode.specs), report)


def _name(host):
    return f"rabbit@{host.address}"


class Brokers:
    def __init__(self, hosts, desk, password):
        self.hosts, self._desk, self._password, self.nodes = hosts, desk, password, {}
        self._prefix = installed(print)
        for host in hosts:
            settings = _SETTINGS.format(address=host.own_address, port=AMQP_PORT, password=password)
            write_private(host.directory / "rabbitmq.conf", settings)
            write_private(host.directory / "enabled_plugins", "[].\n")
        for host in (*hosts, desk):
            write_private(host.directory / ".erlang.cookie", password)

    @property
    def url(self):
        return ",".join(
            f"amqp://chaos:{self._password}@{h.address}:{AMQP_PORT}/" for h in self.hosts
        )

    async def start(self, *hosts):
        """Returns when they serve."""

        async def serves(host):
            if host not in self.nodes or not self.nodes[host].running:
                self.nodes[host] = self._boot(host)
            # A node that is told to join before its boot script has ended exits.
            booted = "true = rabbit:is_booted(), {started, _} = init:get_status()"
            return await self.evaluate(host, booted)

        await asyncio.gather(*(self._until(lambda host=host: serves(host)) for host in hosts))

    async def stop(self, host):
        """In good order. After that, Erlang itself may take half a minute to end."""
        await self.insist(host, "ok = rabbit:stop()")
        self.nodes[host].kill()

    async def replace(self, *hosts):
        """Starts these nodes with empty disks, and gives each queue its three members."""
        seed = next((host for host in self.hosts if host not in hosts), hosts[0])
        for host in hosts:
            shutil.rmtree(host.directory / "data", ignore_errors=True)
            if seed not in hosts:
                await self.insist(seed, _FORGET.format(_name(host)))
        await self.start(*hosts)
        for host in hosts:
            if host is not seed:
                await self.insist(host, _JOIN.format(_name(seed)))
        try:
            await asyncio.wait_for(self.insist(seed, _GROW), _GROWING_SECONDS)
        except TimeoutError:
            # RabbitMQ 4.2.5 can leave a queue refusing every new member.
            for host in self.hosts:
                await self.stop(host)
                await self.start(host)
            await self.insist(seed, _GROW)

    async def leader_of(self, queue):
        answer = await self.insist(self.hosts[0], _LEADER % queue)
        return next(host for host in self.hosts if f"{_name(host)}'" in answer)

    async def insist(self, host, expression):
        return await self._until(lambda: self.evaluate(host, expression))

    async def evaluate(self, host, expression):
        """Its value as text, or nothing if it failed. This starts far sooner than rabbitmqctl."""
        address = f"{host.address}:{_DISTRIBUTION_PORT}"
        command = [self._prefix / "lib/erlang/bin/erl_call", "-address", address, "-r", "-e"]
        environment = {"HOME": str(self._desk.directory), "PATH": os.defpath}
        done = await self._desk.run(command, environment, f"{expression}.\n", check=False)
        with (self._desk.directory / "erl_call.log").open("a") as log:
            print(host.name, " ".join(expression.split()), done.stdout, done.stderr, file=log)
        return done.stdout if re.match(r"\{ok,", done.stdout) else ""

    async def _until(self, probe):
        async def slowly():
            return await probe() or await asyncio.sleep(0.5)

        return await eventually(slowly, timeout=240)

    def _boot(self, host):
        rabbitmq = self._prefix / "lib/rabbitmq"
        environment = {
            "PATH": f"{self._prefix}/bin:{os.defpath}",
            "HOME": str(host.directory),
            "LANG": "C.UTF-8",
            "ERL_AFLAGS": "-start_epmd false +fnu +sbwt none +sbwtdcpu none +sbwtdio none",
            "ERL_CRASH_DUMP_SECONDS": "0",
            "ERL_LIBS": str(rabbitmq / "plugins"),
            "SYS_PREFIX": str(host.directory),
            "RABBITMQ_HOME": str(rabbitmq),
            "RABBITMQ_NODENAME": _name(host),
            "RABBITMQ_USE_LONGNAME": "true",
            "RABBITMQ_CONFIG_FILE": str(host.directory / "rabbitmq.conf"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(host.directory / "enabled_plugins"),
            "RABBITMQ_MNESIA_BASE": str(host.directory / "data"),
            "RABBITMQ_LOG_BASE": str(host.directory),
        }
        # All nodes listen on one port, so they need no port mapper.
        distribution = (
            f"-name {_name(host)} -erl_epmd_port {_DISTRIBUTION_PORT} "
            f"-kernel inet_dist_use_interface {{{host.own_address.replace('.', ',')}}}"
        )
        command = [self._prefix / "bin/erl", *_NODE_VM.split(), *distribution.split()]
        return host.start("rabbitmq", command, environment)
