"""Takes a queue's messages into a holding queue, and brings them back."""

import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, asynccontextmanager
from dataclasses import dataclass
from typing import Protocol

from fanline.amqp.connection import Broker
from fanline.amqp.management import Management
from fanline.errors import FanlineError
from fanline.topology.entities import bind, declare_one, exists
from fanline.topology.layout import Binding, Exchange, Layout, Queue
from fanline.topology.shovel import Shovel

# Above the default time limit of the handler that a pausing worker has to finish.
PATIENCE_SECONDS = 90
AGAIN = "run `fanline topology declare --migrate` again"


class Report(Protocol):
    def __call__(self, done: int, total: int | None = None, /) -> None: ...


@dataclass(frozen=True)
class Site:
    """Where a replacement takes place, and who is told about it."""

    broker: Broker
    api: Management | None
    layout: Layout
    announce: Callable[[str], None]
    progress: Callable[[str], AbstractContextManager[Report]]


class Holding:
    def __init__(self, site: Site, original: Queue, consumer: str | None) -> None:
        self._site = site
        self._original = original
        self.queue = site.layout.holding(original.name)
        # Fanouts, so that a message keeps its routing key: a retry's is its way back.
        self._entrance = Exchange(f"{self.queue.name}.in", "fanout")
        self._exit = Exchange(f"{self.queue.name}.out", "fanout")
        self._lanes = []
        if consumer and "x-message-ttl" in original.arguments:
            self._lanes = [site.layout.lane(consumer, vip=vip) for vip in (False, True)]

    async def is_open(self) -> bool:
        return await exists(self._site.broker, self.queue)

    async def open(self) -> None:
        broker = self._site.broker
        for thing in (self.queue, self._entrance, self._exit):
            if await declare_one(broker, thing):
                raise FanlineError(f"A {thing.noun} {thing.name} is in the way. Remove it.")
        await bind(broker, Binding(self._entrance.name, self.queue.name))

    @asynccontextmanager
    async def filling(self) -> AsyncIterator[Shovel]:
        """Yields once the original is empty and no other client has any of its messages."""
        site, name = self._site, self._original.name
        async with Shovel.open(site.broker, name, self._entrance.name, self._lanes) as shovel:
            await self.drain(shovel)
            yield shovel

    async def give_back(self) -> None:
        broker = self._site.broker
        await bind(broker, Binding(self._exit.name, self._original.name))
        async with Shovel.open(broker, self.queue.name, self._exit.name, self._lanes) as shovel:
            await self.drain(shovel)

    async def close(self) -> None:
        """After `give_back`. The queue goes last, since it marks that there is tidying to do."""
        for exchange in (self._entrance, self._exit):
            await self._site.broker.call("exchange_delete", exchange.name)
        await self._site.broker.call("queue_delete", self.queue.name)

    async def drain(self, shovel: Shovel) -> None:
        ready, _ = await self._counts(shovel.queue)
        expected = shovel.moved + shovel.in_hand + ready
        waiting_for, deadline = "", time.monotonic() + PATIENCE_SECONDS

        def after_each_batch() -> None:
            nonlocal deadline
            report(shovel.moved, max(expected, shovel.moved))
            if shovel.moved <= expected:
                deadline = time.monotonic() + PATIENCE_SECONDS
            elif time.monotonic() > deadline:
                raise self._stuck(shovel, "a client that publishes to it by name")

        with self._site.progress(f"Emptying {shovel.queue}") as report:
            while True:
                await shovel.run_until_quiet(after_each_batch)
                if not (obstacle := await self._obstacle(shovel.queue)):
                    return
                if time.monotonic() > deadline:
                    raise self._stuck(shovel, obstacle)
                if obstacle != waiting_for:
                    waiting_for = obstacle
                    self._site.announce(f"{shovel.queue}: waiting for {obstacle}")

    async def _obstacle(self, queue: str) -> str:
        ready, consumers = await self._counts(queue)
        # A quorum queue counts whoever still holds a message of it, cancelled or not.
        if consumers > 1:
            return "another consumer"
        # A queue without a leader reports zeros, and so not even the shovel.
        if ready or not consumers:
            return "the queue's last messages"
        if self._site.api and queue == self._original.name:
            described = await self._site.api.describe(self._original)
            if described["type"] == "classic" and described.get("messages_unacknowledged"):
                return "a client with unacknowledged messages"
        return ""

    async def _counts(self, queue: str) -> tuple[int, int]:
        if (counts := await self._site.broker.inspect(queue)) is None:
            raise FanlineError(f"Somebody deleted the queue {queue} meanwhile; {AGAIN}.")
        return counts

    def _stuck(self, shovel: Shovel, obstacle: str) -> FanlineError:
        return FanlineError(
            f"The queue {shovel.queue} has waited {PATIENCE_SECONDS} s for {obstacle}. Its "
            f"messages are safe in {self.queue.name}. Stop the clients that use it, and {AGAIN}."
        )
