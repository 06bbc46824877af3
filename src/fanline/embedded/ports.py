"""Loopback ports that are free now, and likely to be free at the next start."""

import secrets
import socket
from contextlib import suppress
from pathlib import Path

from fanline.errors import FanlineError

LOOPBACK = "127.0.0.1"
_CANDIDATES = range(12_000, 30_000)  # Above most services, below Kubernetes' node ports.
_OTHERS_DEFAULTS = frozenset({15672, 15692, 16686, 25672, 26379, 27017})


def is_free(port: int) -> bool:
    with suppress(OSError), socket.create_server((LOOPBACK, port)):
        return True
    return False


def free_ports(count: int) -> range:
    """A random block of ports. Blocks are aligned, which makes two of them overlap least often."""
    blocks = [range(first, first + count) for first in _CANDIDATES[::count]]
    secrets.SystemRandom().shuffle(blocks)
    # Ephemeral ports go last: while a server is down, any outgoing connection may be handed one.
    with suppress(OSError):
        low, high = map(int, Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())
        blocks.sort(key=lambda block: low <= block[-1] and block[0] <= high)
    for block in blocks:
        if _OTHERS_DEFAULTS.isdisjoint(block) and all(map(is_free, block)):
            return block
    raise FanlineError(
        f"Cannot listen on {count} ports of {LOOPBACK} between {_CANDIDATES[0]} and "
        f"{_CANDIDATES[-1]}. Check that the loopback interface is up."
    )
