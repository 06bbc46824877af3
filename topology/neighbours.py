"""The exchanges and queues between this installation and other services or plain exchanges.

A service writes only to exchanges of its own, and reads another's by binding its own queue to the
one that is meant for it. So permissions can keep them apart. The knock is the one exception, and
tells nothing but a name.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from fanline.amqp.connection import Broker
from fanline.amqp.entities import Binding, Exchange, Queue
from fanline.amqp.transport import Denied, Refused
from fanline.errors import UsageError
from fanline.logs import log
from fanline.postgres.database import Connection
from fanline.postgres.queries import read_committed
from fanline.settings import Settings
from fanline.sources import NAMESPACE, Source, prefix_of, service_name
from fanline.store import sources
from fanline.topology.layout import QUORUM, Layout, Part

# The next reader waits for what the last one holds, which keeps the order.
_IN_ORDER = {**QUORUM, "x-single-active-consumer": True}
# A subscriber repeats all that it says, so nothing need wait for a source that is down.
_FLEETING = {**QUORUM, "x-message-ttl": 30_000, "x-max-length": 10_000}


@dataclass(frozen=True)
class Neighbours:
    layout: Layout

    @property
    def knock(self) -> str:
        return f"{self.layout.events}.knock"

    @property
    def subscribers_queue(self) -> str:
        return f"{self.layout.events}.subscribers"

    def to(self, service: str) -> str:
        return f"{self.layout.events}.to.{service}"

    def intake(self, source: Source) -> str:
        kind = "from-exchange" if source.is_exchange else "from"
        return f"{self.layout.events}.{kind}.{source.name}"

    def knock_at(self, service: str) -> str:
        return _of(service).knock

    def owner_of(self, exchange: str) -> str | None:
        """The service that speaks to this one through that exchange."""
        name = service_name(exchange.removesuffix(_of("").to(self._name)))
        is_one = name and re.fullmatch(NAMESPACE, name) and self._from(name) == exchange
        return name if is_one else None

    def exchange_to(self, service: str) -> Exchange:
        return Exchange(self.to(service), kind="direct")

    def receipts_from(self, service: str) -> Binding:
        return Binding(self._from(service), self.subscribers_queue, key="receipt")

    def parcels_from(self, service: str) -> list[Binding]:
        queue = self.intake(Source(service))
        return [Binding(self._from(service), queue, key=key) for key in ("parcel", "answer")]

    def for_subscribers(self) -> Part:
        queue = self.subscribers_queue
        return Part([Exchange(self.knock)], [Queue(queue, _FLEETING)], [Binding(self.knock, queue)])

    def for_source(self, source: Source) -> Part:
        name = self.intake(source)
        if source.is_exchange:  # By this one a mended dead letter comes in again.
            return Part([Exchange(name)], [Queue(name, _IN_ORDER)], [Binding(name, name)])
        return Part([self.exchange_to(source.name)], [Queue(name, QUORUM)], [])

    @property
    def _name(self) -> str:
        return service_name(self.layout.prefix)

    def _from(self, service: str) -> str:
        return _of(service).to(self._name)


def _of(service: str) -> Neighbours:
    return Neighbours(Layout(prefix_of(service)))


def require_name(settings: Settings, wanted: Iterable[Source]) -> None:
    for name in (source.name for source in wanted if not source.is_exchange):
        if not settings.service:
            raise UsageError(
                f"To subscribe to {name}, this service needs a name of its own. Set "
                "FANLINE_NAMESPACE, as in FANLINE_NAMESPACE=billing."
            )
        if name == settings.service:
            raise UsageError(
                f'source="{name}" is this service itself. Leave source= out for its own events.'
            )


async def declare_part(broker: Broker, part: Part) -> None:
    for entity in part.entities:
        if mismatch := await broker.declare(entity):
            log.warning("The topology differs", error=mismatch.problem)
    await broker.bind(*part.bindings)


async def declare_exchange_sources(db: Connection, broker: Broker, layout: Layout) -> None:
    """From now on their messages are kept, whether or not a relay runs."""
    names = Neighbours(layout)
    for each in await sources.wanted(db):
        if each.source.is_exchange and each.types:
            await declare_part(broker, names.for_source(each.source))
            if not await bind_exchange(db, broker, names, each.source):
                log.warning(
                    "An exchange cannot be read yet",
                    exchange=each.source.name,
                    remedy="`fanline services list` says why. The relay keeps trying.",
                )


async def bind_exchange(db: Connection, broker: Broker, names: Neighbours, source: Source) -> bool:
    """Binds our queue by the subscribed types and by no others. Returns whether it could."""
    queue = names.intake(source)
    # In this order, so that a key which is subscribed and bound meanwhile stays bound.
    bound = await sources.bound_keys(db, source)
    own = [each for each in await sources.wanted(db) if each.source == source]
    keys = sorted({key for each in own for key in each.keys + each.types})
    try:
        await broker.bind(*(Binding(source.name, queue, key=key) for key in keys))
        await broker.unbind(*(Binding(source.name, queue, key=k) for k in bound if k not in keys))
    except (Refused, Denied) as error:
        absent = f"There is no exchange {source.name} in this virtual host."
        await sources.note_problem(
            db, source, absent if "no exchange" in str(error) else str(error)
        )
        return False
    await sources.note_bound(db, source, keys)
    return True


async def forget_source(db: Connection, broker: Broker, names: Neighbours, source: Source) -> None:
    """Removes one that nobody subscribes to. The exchange to a service may be in use, and stays."""
    async with read_committed(db):
        if await sources.forget(db, source):
            part = names.for_source(source)
            for entity in part.entities if source.is_exchange else part.queues:
                await broker.delete(entity)
