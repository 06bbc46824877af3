"""Three Redis servers, with a sentinel beside each."""

import os
from contextlib import suppress

import redis.asyncio

from fanline.embedded.install import install
from fanline.embedded.redis import Redis
from tests.support.waiting import eventually

PORTS = _PORT, _SENTINEL_PORT = 16379, 26380
_SERVER = """\
bind {host.own_address}
port {port}
requirepass {password}
masterauth {password}
replica-announce-ip {host.address}
repl-diskless-sync-delay 0
save ""
"""
_SENTINEL = """\
bind {host.own_address}
port {sentinel_port}
requirepass {password}
sentinel announce-ip {host.address}
sentinel monitor leases {first} {port} 2
sentinel auth-pass leases {password}
sentinel down-after-milliseconds leases 3000
sentinel failover-timeout leases 6000
"""


def installed(report):
    return install(Redis.package, list(Redis.specs), report)


class Sentinels:
    def __init__(self, hosts, password):
        self.hosts, self._password, self.servers = hosts, password, {}
        self._program = installed(print) / "bin/redis-server"

    @property
    def url(self):
        hosts = ",".join(f"{host.address}:{_SENTINEL_PORT}" for host in self.hosts)
        return (
            f"redis+sentinel://:{self._password}@{hosts}/leases?sentinel_password={self._password}"
        )

    async def set_up(self):
        first = self.hosts[0].address
        values = {"port": _PORT, "sentinel_port": _SENTINEL_PORT, "password": self._password}
        for host in self.hosts:
            follow = "" if host is self.hosts[0] else f"replicaof {first} {_PORT}\n"
            (host.directory / "redis.conf").write_text(_SERVER.format(host=host, **values) + follow)
            sentinel = _SENTINEL.format(host=host, first=first, **values)
            (host.directory / "sentinel.conf").write_text(sentinel)
            self.start(host)
            command = [self._program, "sentinel.conf", "--sentinel"]
            host.start("sentinel", command, {"PATH": os.defpath})
        await self.primary()

    def start(self, host):
        self.servers[host] = host.start(
            "redis", [self._program, "redis.conf"], {"PATH": os.defpath}
        )

    async def primary(self):
        async def named():
            where = {"host": self.hosts[0].address, "port": _SENTINEL_PORT, "protocol": 2}
            with suppress(redis.RedisError):
                async with redis.asyncio.Redis(**where, password=self._password) as sentinel:
                    return (await sentinel.sentinel_master("leases"))["ip"]

        address = await eventually(named)
        return next(host for host in self.hosts if host.address == address)
