"""A RabbitMQ cluster on loopback, from the embedded broker's install."""

import secrets
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from fanline.embedded.ports import LOOPBACK, free_ports
from fanline.embedded.rabbitmq import Epmd, NodePorts, RabbitNode
from fanline.embedded.state import USER


@dataclass(frozen=True)
class Cluster:
    nodes: list[RabbitNode]

    @property
    def amqp_url(self) -> str:
        """Lists every node, as FANLINE_AMQP_URL takes them."""
        return ",".join(f"amqp://{_login(node)}:{node.node_ports.amqp}/" for node in self.nodes)

    @property
    def management_url(self) -> str:
        return f"http://{_login(self.nodes[0])}:{self.nodes[0].node_ports.management}"


@contextmanager
def running_cluster(home: Path, size: int = 3, extra_config: str = "") -> Iterator[Cluster]:
    """The nodes keep their files under `home`, and are killed at the end."""
    ports = iter(free_ports(1 + 3 * size))
    epmd = Epmd(home / "epmd", next(ports))
    password, cookie = secrets.token_hex(16), secrets.token_hex(16)
    nodes = [
        RabbitNode(
            home / f"node{number}",
            ports=NodePorts(next(ports), next(ports), next(ports)),
            epmd=epmd,
            password=password,
            cookie=cookie,
            name=f"node{number}",
            extra_config=extra_config,
        )
        for number in range(1, size + 1)
    ]
    try:
        with ThreadPoolExecutor() as threads:
            list(threads.map(RabbitNode.start, nodes))
        for node in nodes[1:]:
            node.ctl("join_cluster", nodes[0].node_name)
        yield Cluster(nodes)
    finally:
        for node in nodes:
            node.kill()
        epmd.stop()


def _login(node: RabbitNode) -> str:
    return f"{USER}:{node.password}@{LOOPBACK}"
