"""Takes a queue's messages into a holding queue, and brings them back."""

import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager, asynccontextmanager
from dataclasses import dataclass

from fanline.amqp.connection import Broker
from fanline.amqp.entities import Binding, Entity, Exchange
from fanline.amqp.management import Management
from fanline.amqp.shovel import Shovel, open_shovel
from fanline.errors import FanlineError, ServerAway
from fanline.postgres.database import Connection
from fanline.topology.layout import Layout

# Above the default time limit of the handler that a pausing worker has to finish.
PATIENCE_SECONDS = 90
# Long enough for what was routed just before an unbind to arrive.
QUIET_SECONDS = 0.15
AGAIN = "run `fanline topology declare --migrate` again"

Progress = Callable[[str], AbstractContextManager[Callable[[int, int], None]]]


@dataclass(frozen=True)
class Migration:
    """The servers that a migration works on, and who is told about its steps."""

    db: Connection
    broker: Broker
    api: Management | None
    layout: Layout
    announce: Callable[[str], None]
    progress: Progress


class Holding:
    def __init__(self, migration: Migration, original: Entity, consumer: str | None) -> None:
        self.original = original
        self.queue = migration.layout.holding(original.name)
        self._migration, self._broker = migration, migration.broker
        # Fanouts, so that a message keeps its routing key: a retry's is its way back.
        self._entrance = Exchange(f"{self.queue.name}.in")
        self._exit = Exchange(f"{self.queue.name}.out")
        self._lanes = []
        if consumer and "x-message-ttl" in original.arguments:
            self._lanes = [migration.layout.lane(consumer, vip=vip) for vip in (False, True)]

    async def open(self) -> None:
        for entity in (self.queue, self._entrance, self._exit):
            if await self._broker.declare(entity):
                raise FanlineError(f"A {entity.noun} {entity.name} is in the way. Remove it.")
        await self._broker.bind(Binding(self._entrance.name, self.queue.name))

    def filling(self) -> AbstractAsyncContextManager[Shovel]:
        """Yields once the original is empty and no other client has any of its messages."""
        return self._emptied(self.original, self._entrance)

    async def give_back(self) -> None:
        await self._broker.bind(Binding(self._exit.name, self.original.name))
        async with self._emptied(self.queue, self._exit):
            pass

    async def tidy(self) -> None:
        """If the holding queue exists, gives back what it has and removes it."""
        if await self._broker.exists(self.queue):
            self._migration.announce(f"{self.queue.name}: removing it")
            await self.open()
            await self.give_back()
            await self.remove()

    async def remove(self) -> None:
        """The queue goes last, since it marks that there is tidying to do."""
        for entity in (self._entrance, self._exit, self.queue):
            await self._broker.delete(entity)

    async def drain(self, shovel: Shovel) -> None:
        source, announced = shovel.source, ""
        expected = shovel.moved + (await source.inspect())[0] + len(source.received)
        deadline = time.monotonic() + PATIENCE_SECONDS
        with self._migration.progress(f"Emptying {source.queue}") as report:
            while True:
                if await source.wait(QUIET_SECONDS):
                    await shovel.move_batch()
                    report(shovel.moved, max(expected, shovel.moved))
                    if shovel.moved <= expected:
                        deadline = time.monotonic() + PATIENCE_SECONDS
                    obstacle = "a client that publishes to it by name"
                elif not (obstacle := await self._obstacle(shovel)):
                    return
                elif obstacle != announced:
                    self._migration.announce(f"{source.queue}: waiting for {obstacle}")
                    announced = obstacle
                if time.monotonic() > deadline:
                    raise FanlineError(
                        f"The queue {source.queue} has waited {PATIENCE_SECONDS} s for {obstacle}. "
                        f"Its messages are safe in {self.queue.name}. Stop the clients that use "
                        f"it, and {AGAIN}."
                    )

    @asynccontextmanager
    async def _emptied(self, queue: Entity, into: Exchange) -> AsyncIterator[Shovel]:
        async with open_shovel(self._broker, queue.name, into.name, self._lanes) as shovel:
            try:
                await self.drain(shovel)
            except ServerAway as error:
                if await self._broker.exists(queue):
                    raise
                gone = f"Somebody deleted the queue {queue.name} meanwhile; {AGAIN}."
                raise FanlineError(gone) from error
            yield shovel

    async def _obstacle(self, shovel: Shovel) -> str:
        ready, consumers = await shovel.source.inspect()
        # A quorum queue counts whoever still holds a message of it, cancelled or not.
        if consumers > 1:
            return "another consumer"
        # A queue without a leader reports zeros, and so not even the shovel.
        if ready or shovel.source.received or not consumers:
            return "the queue's last messages"
        if (api := self._migration.api) and shovel.source.queue == self.original.name:
            described = await api.describe(self.original)
            if described["type"] == "classic" and described.get("messages_unacknowledged"):
                return "a client with unacknowledged messages"
        return ""
