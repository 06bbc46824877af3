"""Push notifications: a transactional step plans one per post and device, an external one sends."""

from collections.abc import AsyncIterator

from fanline import Consumer, Event
from fanline.consumers.push import erasure, planning
from fanline.consumers.push.destinations import CONCURRENCY
from fanline.consumers.push.events import PLAN, SEND, Audience, Delivery, ErasedUser
from fanline.consumers.push.sender import Sender, open_sender
from fanline.consumers.push.settings import PushSettings
from fanline.postgres.database import Pool

push = Consumer("push", importance="normal")

push.transactional("post.created", PLAN, data=Audience, batch_size=500)(planning.plan)
push.transactional("user.erased", data=ErasedUser)(erasure.purge)

_sender: Sender


@push.lifespan
async def resources(pool: Pool) -> AsyncIterator[None]:
    global _sender
    async with open_sender(pool, PushSettings.load()) as _sender:
        yield


@push.external(SEND, data=Delivery, concurrency=CONCURRENCY)
async def send(event: Event[Delivery]) -> None:
    await _sender.send(int(event.data.post_id), int(event.data.device_id))
