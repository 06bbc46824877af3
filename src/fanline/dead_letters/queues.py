"""Tells other people's queues from fanline's. It only ever inspects them."""

import re
from contextlib import suppress

from fanline.amqp.connection import Broker
from fanline.amqp.entities import Exchange
from fanline.amqp.transport import Denied
from fanline.dead_letters.clues import MAX_QUEUE_BYTES
from fanline.errors import UsageError
from fanline.event import is_name
from fanline.topology.layout import Layout

_SHARED = re.compile(
    r"(.{0,65})posts\.(?:dlq(?:\.undecodable)?|subscribers|from(?:-exchange)?\..+)"
)
_OF_A_CONSUMER = re.compile(r"(.{1,130})\.(?:vip|worker|retry\.\w+)")


class UnknownQueue(UsageError):
    def __init__(self, queue: str, broker: Broker) -> None:
        super().__init__(
            f"There is no queue {queue!r} in the virtual host {broker.node.virtual_host!r}. Check "
            "its spelling, and FANLINE_AMQP_URL."
        )


async def is_fanlines(broker: Broker, layout: Layout, queue: str) -> bool:
    """Of this installation, or of another on the virtual host."""
    name = queue.removesuffix(".migrating")
    with suppress(Denied):
        if shared := _SHARED.fullmatch(name):
            owner = Layout(shared[1])
            return owner == layout or await broker.inspect(owner.undecodable) is not None
        if lane := _OF_A_CONSUMER.fullmatch(name):
            return await broker.exists(Exchange(f"{lane[1]}.lanes.normal"))
    return False


async def require_foreign(broker: Broker, layout: Layout, queue: str) -> int:
    """Of a queue that a user has named. Returns how many consumers it has."""
    if not is_name(queue, MAX_QUEUE_BYTES):
        raise UsageError(
            f"{queue!r:.60} names no queue. Give 1 to {MAX_QUEUE_BYTES} bytes of text."
        )
    if await is_fanlines(broker, layout, queue):
        raise UsageError(
            f"The queue {queue} is fanline's own. Name another program's: fanline's letters need "
            "neither --queue nor --to."
        )
    if (found := await broker.inspect(queue)) is None:
        raise UnknownQueue(queue, broker)
    return found[1]
