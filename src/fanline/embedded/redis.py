"""Redis, with an append-only file and a bound on its memory."""

import socket
from pathlib import Path

from fanline.embedded.ports import LOOPBACK
from fanline.embedded.processes import Command
from fanline.embedded.server import Server
from fanline.embedded.state import write_private

_SETTINGS = """\
bind {host}
port {port}
requirepass {password}
proc-title-template "{{title}} {{listen-addr}} {tag}"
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
    package = "redis"
    specs = ("redis-server=8",)

    def __init__(self, directory: Path, port: int, password: str) -> None:
        super().__init__(directory, port)
        self._password = password

    def prepare(self) -> Command:
        self.data_dir.mkdir(exist_ok=True)
        configuration = self.directory / "redis.conf"
        write_private(
            configuration,
            _SETTINGS.format(host=LOOPBACK, port=self.port, password=self._password, tag=self.tag),
        )
        return [self.prefix / "bin/redis-server", configuration]

    def answers(self) -> bool:
        try:
            with socket.create_connection((LOOPBACK, self.port), timeout=2) as connection:
                connection.sendall(f"AUTH {self._password}\r\nPING\r\n".encode())
                with connection.makefile("rb") as replies:
                    return (replies.readline(), replies.readline()) == (b"+OK\r\n", b"+PONG\r\n")
        except OSError:
            return False

    def is_main(self, command_line: str) -> bool:
        return not command_line.startswith(("redis-aof-rewrite", "redis-rdb-"))
