"""Push notifications: a transactional step plans one per post and device, an external one sends."""

from collections.abc import AsyncIterator

from fanline import Consumer, Event
from fanline.consumers.push import deliveries
from fanline.consumers.push.deliveries import Audience, PlannedPush
from fanline.consumers.push.destinations import CONCURRENCY
from fanline.consumers.push.sender import Sender, open_sender
from fanline.consumers.push.settings import PushSettings
from fanline.postgres.database import Pool
from fanline.producers.ids import ErasedUser

push = Consumer("push", importance="normal", database_defaults=False)
push.transactional("post.created", "push.plan", data=Audience, batch_size=500)(deliveries.plan)
push.transactional("user.erased", data=ErasedUser)(deliveries.purge)

_sender: Sender


@push.lifespan
async def resources(pool: Pool) -> AsyncIterator[None]:
    global _sender
    async with open_sender(pool, PushSettings.load()) as _sender:
        yield


@push.external("push.send", data=PlannedPush, concurrency=CONCURRENCY)
async def send(event: Event[PlannedPush]) -> None:
    await _sender.send(int(event.data.post_id), int(event.data.device_id))
