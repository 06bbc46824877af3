"""A network namespace for each host. The run's own routes between them, and has no way out."""

import asyncio
import fcntl
import os
import random
import struct
import subprocess
import sys
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from tests.chaos.partitions.hosts import Host

_INSIDE = "CHAOS_IN_NAMESPACES"
# With its own process ids, nothing outlives the run, however that ends.
_UNSHARE = [
    *"unshare --net --mount --ipc --pid --mount-proc --kill-child".split(),  # noqa: SIM905
    *(["--map-root-user"] if os.geteuid() else []),
]
_PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"
_TRIAL = "ip link add type veth && ip tuntap add mode tun && mount -t tmpfs tmpfs /run"
_TUNSETIFF, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001
_SLOW_TABLE = 100


def is_inside():
    return _INSIDE in os.environ


def enter_if_allowed():
    """Starts this program anew in namespaces of its own. Returns only if it cannot."""
    environment = os.environ | {"PATH": _PATH, _INSIDE: "1"}
    with suppress(FileNotFoundError, subprocess.CalledProcessError):
        trial = [*_UNSHARE, "sh", "-c", _TRIAL]
        subprocess.run(trial, env=environment, capture_output=True, check=True)
        os.execvpe("unshare", [*_UNSHARE, sys.executable, *sys.orig_argv[1:]], environment)


def _ip(*lines, namespace=None):
    command = ["ip", *(["-n", namespace] if namespace else []), "-batch", "-"]
    subprocess.run(command, input="\n".join(lines), text=True, check=True)


class Namespaces:
    """Routing rules drop packets, or send them through a tunnel in which they wait."""

    address = "10.77.0.1"
    has_disks = True

    def __init__(self, directory):
        self._directory, self._hosts, self._disks = directory, [], []
        self._numbers, self._slow = count(), []

    def __enter__(self):
        subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "/run"], check=True)
        for name, value in (
            ("ip_forward", 1),
            *((f"conf/{c}/rp_filter", 0) for c in ("all", "default")),
        ):
            Path("/proc/sys/net/ipv4", name).write_text(str(value))
        self._tunnel = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
        fcntl.ioctl(self._tunnel, _TUNSETIFF, struct.pack("16sH", b"slow", _TUN_WITHOUT_HEADER))
        _ip(
            "link set lo up",
            f"address replace {self.address}/32 dev lo",
            "link set slow up txqueuelen 10000",
            f"route add default dev slow table {_SLOW_TABLE}",
        )
        asyncio.get_running_loop().add_reader(self._tunnel, self._hold_packet)
        return self

    def __exit__(self, *_):
        asyncio.get_running_loop().remove_reader(self._tunnel)
        os.close(self._tunnel)
        _ip(*(f"link delete {host.name}" for host in self._hosts))
        subprocess.run(["umount", "--lazy", "/run", *self._disks], check=True)

    async def add_host(self, name, ports=()):
        address = f"10.77.0.{len(self._hosts) + 10}"
        _ip(
            f"netns add {name}",
            f"link add {name} up type veth peer name eth0 netns {name}",
            f"route add {address}/32 dev {name} src {self.address}",
        )
        _ip(
            "link set lo up",
            "link set eth0 up",
            f"address add {address}/32 dev eth0",
            f"route add 10.77.0.0/24 via {self.address} dev eth0 onlink",
            namespace=name,
        )
        (directory := self._directory / name).mkdir()
        entrance = ("nsenter", f"--net=/run/netns/{name}")
        self._hosts.append(Host(name, directory, address, address, entrance))
        return self._hosts[-1]

    def add_disk(self, directory, megabytes):
        directory.mkdir()
        options = ["-t", "tmpfs", "-o", f"size={megabytes}m"]
        subprocess.run(["mount", *options, "tmpfs", directory], check=True)
        self._disks.append(directory)

    def dropping(self, links):
        """A link is a sender and a receiver."""
        return self._rules(1, [f"from {a.address} to {b.address} blackhole" for a, b in links])

    @contextmanager
    def slowing(self, links, seconds=0.0, loss=0.0):
        ends = [(a.address, b.address) for a, b in links]
        self._slow.append(slow := (ends, seconds, loss))
        rules = [f"iif {a.name} to {b.address} lookup {_SLOW_TABLE}" for a, b in links]
        with self._rules(16_000, rules):
            yield
        self._slow.remove(slow)

    @contextmanager
    def _rules(self, first_priority, rules):
        priority = first_priority + next(self._numbers)
        _ip(*(f"rule add priority {priority} {rule}" for rule in rules))
        try:
            yield
        finally:
            _ip(*(f"rule delete priority {priority}" for _ in rules))

    def _hold_packet(self):
        packet = os.read(self._tunnel, 65_536)
        ends = tuple(".".join(map(str, packet[at : at + 4])) for at in (12, 16))
        met = [(seconds, loss) for links, seconds, loss in self._slow if ends in links]
        if all(random.random() >= loss for _, loss in met):
            seconds = sum(seconds for seconds, _ in met)
            asyncio.get_running_loop().call_later(seconds, self._pass_on, packet)

    def _pass_on(self, packet):
        with suppress(OSError):  # The run has ended.
            os.write(self._tunnel, packet)
