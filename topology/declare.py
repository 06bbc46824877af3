"""Makes the broker match the layout, and starts a repair wherever something had gone missing."""

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace

from fanline import Consumer
from fanline.amqp.connection import Broker, connected
from fanline.amqp.entities import MIGRATE, Binding, Exchange, Mismatch
from fanline.amqp.management import Management, NoAnswer
from fanline.errors import FanlineError
from fanline.logs import log
from fanline.postgres.database import Connection, connection
from fanline.settings import Settings
from fanline.store import consumers, replacements
from fanline.topology import identity
from fanline.topology.layout import COPY_KEY, Layout, Part
from fanline.topology.neighbours import declare_exchange_sources, require_name


async def declare_app(
    settings: Settings, app: Collection[Consumer], *, only: str | None = None, revive: bool = True
) -> None:
    """Subscribes the consumers and declares their topology, or only that of one of them."""
    async with connection(settings) as db, connected(settings) as broker:
        differing = []
        for first in await subscribe(settings, db, broker, app, only=only, revive=revive):
            every = []  # AMQP names only the first argument that differs.
            with suppress(NoAnswer):
                described = await Management(settings).describe(first.entity)
                every = Mismatch.from_api(first.entity, described)
            differing += every or [first]
        if differing:
            raise FanlineError("\n".join(map(str, differing)))
        for noun, name in await replacements.unfinished(db):
            log.warning("A replacement has not finished", **{noun: name}, remedy=MIGRATE)


async def subscribe(
    settings: Settings,
    db: Connection,
    broker: Broker,
    app: Collection[Consumer],
    *,
    only: str | None = None,
    revive: bool = True,
) -> list[Mismatch]:
    """`declare` for an app's consumers. It also removes the bindings that bypass their lanes."""
    layout, api = Layout(settings.prefix), Management(settings)
    tiers = {each.name: each.retry_tiers_ms(settings.default_retry) for each in app}
    require_name(settings, [source for each in app for source in each.sources])
    await identity.claim(db, broker, layout)
    await consumers.register(db, app, revive=revive)
    found = await declare(db, broker, layout, tiers, only=only, api=api)
    await declare_exchange_sources(db, broker, layout)
    async with replacements.none_beginning(db) as unfinished:
        # Until every exchange is right, such a binding may be an event's only way.
        if not unfinished and not any(isinstance(each.entity, Exchange) for each in found):
            names = [each.name for each in await consumers.active(db) if only in (None, each.name)]
            await broker.unbind(*layout.shortcuts(names, await _bindings(api, [layout.events])))
    return found


async def declare(
    db: Connection,
    broker: Broker,
    layout: Layout,
    new_tiers: Mapping[str, set[int]] | None = None,
    *,
    only: str | None = None,
    api: Management | None = None,
) -> list[Mismatch]:
    """Declares all that the registered consumers need. What differs is left and returned.

    Without `api` a missing binding is made again, but nobody can tell that it was missing.
    """
    await identity.claim(db, broker, layout)
    # A transaction of its own, so that a crash further down cannot hide what was missing.
    async with replacements.none_beginning(db) as unfinished:
        known = await consumers.active(db)
        wanted = [consumer for consumer in known if only in (None, consumer.name)]
        # The queue of a delay that is new never held anything, so its absence lost nothing.
        parts = [part.without(unfinished) for part in layout.parts(wanted)]
        (shared, *losses), bound = await _losses(broker, api, parts)
        damaged = {consumer.name for consumer in known} if shared else set()
        for consumer, gone in zip(wanted, losses, strict=True):
            if gone:
                damaged.add(consumer.name)
            if gone and consumer.tiers_ms:
                log.warning("Declaring again what is missing", consumer=consumer.name, missing=gone)
        for name in sorted(damaged):
            await consumers.begin_repair(db, name)

    added, found = new_tiers or {}, []
    grown = [replace(c, tiers_ms=c.tiers_ms.union(added.get(c.name, ()))) for c in wanted]
    async with replacements.none_beginning(db) as unfinished:
        for part in [part.without(unfinished) for part in layout.parts(grown)]:
            found += [
                mismatch for each in part.entities if (mismatch := await broker.declare(each))
            ]
            # One that went since it was seen stays away until the next pass, which repairs it.
            await broker.bind(*(binding for binding in part.bindings if binding not in bound))
        for before, after in zip(wanted, grown, strict=True):
            if after != before:
                await consumers.add_tiers(db, after.name, after.tiers_ms)
            await consumers.request_repair(db, after.name, only_if_begun=after.name not in damaged)
    return found


async def is_whole(db: Connection, layout: Layout, api: Management) -> bool:
    """Whether one request shows that `declare`, which makes hundreds, has nothing to do.

    A queue or an exchange that is deleted takes its bindings with it.
    """
    wanted = [await identity.proof(db, layout)]
    for part in layout.parts(await consumers.active(db)):
        wanted += [*part.bindings, *(Binding("", each.name, key=each.name) for each in part.queues)]
    try:
        bound = await api.all_bindings()
    except NoAnswer:
        return False
    return all(binding in bound for binding in wanted) and not await consumers.is_declaring(db)


async def missing(broker: Broker, part: Part) -> list[str]:
    """The names of its exchanges and queues that do not exist. AMQP cannot ask for a binding."""
    return [entity.name for entity in part.entities if not await broker.exists(entity)]


async def _losses(
    broker: Broker, api: Management | None, parts: list[Part]
) -> tuple[list[list[str]], list[Binding]]:
    """What each part lacks, and the bindings that are known to be there."""
    losses = [await missing(broker, part) for part in parts]
    sources = {binding.source for part in parts for binding in part.bindings}.difference(*losses)
    if (bound := await _bindings(api, sorted(sources))) is None:
        return losses, []
    # Without the binding that swallows copies, nothing is lost.
    vital = [[each for each in part.bindings if each.key != COPY_KEY] for part in parts]
    unbound = [[str(each) for each in bindings if each not in bound] for bindings in vital]
    return [entities or bindings for entities, bindings in zip(losses, unbound, strict=True)], bound


async def _bindings(api: Management | None, sources: Iterable[str]) -> list[Binding] | None:
    try:
        return await api.bindings_from(sources) if api else None
    except NoAnswer:
        return None
