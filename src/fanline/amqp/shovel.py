"""Moves a queue's messages to an exchange as they are: publish, commit, and only then ack."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass

from fanline.amqp.connection import Broker
from fanline.amqp.entities import MIGRATE
from fanline.amqp.pika_internals import verbatim_properties
from fanline.amqp.subscription import Subscription
from fanline.amqp.transport import Channel
from fanline.errors import FanlineError

# AMQP cannot bound a prefetch in bytes, and an event's body can have 1 MB.
_PREFETCH = 64
_COMMIT_BYTES = 4 * 1024 * 1024
# RabbitMQ routes by the first two, and writes the others anew.
_NEVER_CARRIED = (b"CC", b"BCC", b"x-delivery-count", b"x-acquired-count")


@dataclass
class Shovel:
    source: Subscription
    outgoing: Channel
    exchange: str
    lanes: Sequence[str]
    """If given, each message's key is to name one of them: the normal lane, or the vip one."""
    moved: int = 0
    returned: bool = False

    async def move_batch(self) -> None:
        # On 3.13, an x-death that names the lane makes the way back there a cycle.
        dropped = (*_NEVER_CARRIED, b"x-death") if self.lanes else _NEVER_CARRIED
        received, outgoing, room = self.source.received, self.outgoing.raw, _COMMIT_BYTES
        while received and room > 0 and outgoing.is_open:
            last, key, properties, body, _ = received.popleft()
            if self.lanes:
                key = self.lanes[-1 if key.endswith(".vip") else 0]
            carried = properties.for_republishing(dropped)
            outgoing.basic_publish(self.exchange, key, body, carried, mandatory=True)
            room -= len(body)
            self.moved += 1
        await self.outgoing.call(outgoing.tx_commit)
        if self.returned:
            raise FanlineError(f"The queue behind {self.exchange} went missing. {MIGRATE}")
        self.source.ack(last, multiple=True)

    async def delete_queue(self) -> int:
        """Returns how many messages went with it. What slipped in until then is still moved."""
        channel = self.source.channel
        await self.source.end_trial()
        reply = await channel.call(channel.raw.queue_delete, self.source.queue)
        await channel.set_prefetch(_PREFETCH)  # Its reply comes after the last delivery.
        while self.source.received:
            await self.move_batch()
        return int(reply.message_count)


@asynccontextmanager
async def open_shovel(
    broker: Broker, queue: str, exchange: str, lanes: Sequence[str]
) -> AsyncIterator[Shovel]:
    incoming, outgoing = await broker.channel(), await broker.channel()
    shovel = Shovel(Subscription(incoming, queue, prefetch=_PREFETCH), outgoing, exchange, lanes)
    with verbatim_properties(), closing(incoming), closing(outgoing):
        outgoing.raw.add_on_return_callback(lambda *_: setattr(shovel, "returned", True))
        await outgoing.call(outgoing.raw.tx_select)
        await shovel.source.start()
        yield shovel
