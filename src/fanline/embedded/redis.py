"""Redis, with an append-only file and a bound on its memory."""

from fanline.embedded.ports import LOOPBACK
from fanline.embedded.server import Command, Server
from fanline.embedded.state import write_private

_SETTINGS = """\
bind {host}
port {server.port}
requirepass {server.password}
proc-title-template "{{title}} {{listen-addr}} {server.tag}"
dir data
databases 256
maxmemory 256mb
maxmemory-policy volatile-lru
appendonly yes
appendfsync everysec
# At the default of 64 MB, rewrites double its CPU under load.
auto-aof-rewrite-min-size 256mb
save ""
"""


class Redis(Server):
    title = "Redis"
    program = "redis-server"
    helpers = ("redis-aof-rewrite", "redis-rdb-")
    package = "redis"
    specs = ("redis-server=8",)

    def prepare(self) -> Command:
        self.data_dir.mkdir(exist_ok=True)
        write_private(self.directory / "redis.conf", _SETTINGS.format(host=LOOPBACK, server=self))
        return [self.prefix / "bin/redis-server", self.directory / "redis.conf"]

    def answers(self) -> bool:
        return self.reply_to(f"AUTH {self.password}\r\nPING\r\n".encode()) == b"+OK\r\n+PONG\r\n"
