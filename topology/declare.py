"""Makes the broker match the layout, and starts a repair wherever something had gone missing."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace

import structlog

from fanline import Consumer
from fanline.amqp.connection import Broker, connected
from fanline.amqp.management import Management, NoAnswer
from fanline.errors import FanlineError
from fanline.postgres import database
from fanline.settings import Settings
from fanline.store import consumers as registry
from fanline.store import replacements
from fanline.topology import identity
from fanline.topology.entities import (
    MIGRATE,
    Mismatch,
    bind,
    declare_one,
    exists,
    mismatches,
    unbind,
)
from fanline.topology.layout import Binding, Layout, Part

log = structlog.get_logger()


async def declare_app(
    settings: Settings,
    consumers: Collection[Consumer],
    *,
    only: str | None = None,
    revive: bool = True,
) -> None:
    """Subscribes the consumers and declares their topology, or only that of one of them."""
    async with database.connection(settings) as db, connected(settings) as broker:
        if found := await subscribe(settings, db, broker, consumers, only=only, revive=revive):
            raise FanlineError("\n".join(map(str, await _in_full(settings, db, found))))
        for noun, name in await replacements.unfinished(db):
            log.warning("A replacement has not finished", **{noun: name}, remedy=MIGRATE)


async def subscribe(
    settings: Settings,
    db: database.Connection,
    broker: Broker,
    consumers: Collection[Consumer],
    *,
    only: str | None = None,
    revive: bool = True,
) -> list[Mismatch]:
    """`declare` for an app's consumers. It also removes the bindings that bypass their lanes."""
    layout, api = Layout(settings.prefix), Management(settings)
    tiers = {each.name: each.retry_tiers_ms(settings.default_retry) for each in consumers}
    await identity.claim(db, broker, layout)
    await registry.register(db, consumers, revive=revive)
    found = await declare(db, broker, layout, tiers, only=only, api=api)
    async with replacements.none_beginning(db) as unfinished:
        # Until every exchange is right, such a binding may be an event's only way.
        if not unfinished and all(mismatch.kind != "exchange" for mismatch in found):
            names = [each.name for each in await registry.active(db) if only in (None, each.name)]
            for binding in await _shortcuts(api, layout, names):
                await unbind(broker, binding)
    return found


async def declare(
    db: database.Connection,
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
        known = await registry.active(db)
        wanted = [consumer for consumer in known if only in (None, consumer.name)]
        parts = layout.parts(wanted)
        losses, bound = await _losses(broker, api, [part.without(unfinished) for part in parts])
        damaged = {consumer.name for consumer in known} if losses[0] else set()
        # The queue of a delay that is new never held anything, so its absence lost nothing.
        for consumer, gone in zip(wanted, losses[1:], strict=True):
            if gone:
                damaged.add(consumer.name)
            if gone and consumer.tiers_ms:
                log.warning("Declaring again what is missing", consumer=consumer.name, missing=gone)
        for name in sorted(damaged):
            await registry.begin_repair(db, name)

    added = new_tiers or {}
    grown = [replace(c, tiers_ms=c.tiers_ms.union(added.get(c.name, ()))) for c in wanted]
    async with replacements.none_beginning(db) as unfinished:
        found = []
        for part in layout.parts(grown):
            found += await _declare_part(broker, part.without(unfinished), bound)
        for before, consumer in zip(wanted, grown, strict=True):
            if consumer != before:
                await registry.add_tiers(db, consumer.name, consumer.tiers_ms)
            await registry.request_repair(
                db, consumer.name, only_if_begun=consumer.name not in damaged
            )
    return found


async def is_whole(db: database.Connection, layout: Layout, api: Management) -> bool:
    """Whether one request shows that `declare`, which makes hundreds, has nothing to do.

    A queue or an exchange that is deleted takes its bindings with it.
    """
    parts = layout.parts(await registry.active(db))
    wanted = [await identity.proof(db, layout)]
    wanted += [binding for part in parts for binding in part.bindings]
    wanted += [Binding("", queue.name, key=queue.name) for part in parts for queue in part.queues]
    try:
        bound = await api.all_bindings()
    except NoAnswer:
        return False
    return all(binding in bound for binding in wanted) and not await registry.is_declaring(db)


async def missing(broker: Broker, part: Part) -> list[str]:
    """The names of its exchanges and queues that do not exist. AMQP cannot ask for a binding."""
    return [thing.name for thing in part.things if not await exists(broker, thing)]


async def _losses(
    broker: Broker, api: Management | None, parts: list[Part]
) -> tuple[list[list[str]], list[Binding]]:
    """What each part lacks, and the bindings that are known to be there."""
    losses = [await missing(broker, part) for part in parts]
    if api is None:
        return losses, []
    gone = {name for names in losses for name in names}
    sources = {binding.source for part in parts for binding in part.bindings} - gone
    try:
        bound = await api.bindings_from(sorted(sources))
    except NoAnswer:
        return losses, []
    for names, part in zip(losses, parts, strict=True):
        if not names:
            names += [str(binding) for binding in part.bindings if binding not in bound]
    return losses, bound


async def _declare_part(broker: Broker, part: Part, bound: list[Binding]) -> list[Mismatch]:
    found = [mismatch for thing in part.things if (mismatch := await declare_one(broker, thing))]
    # One that went since it was seen stays away until the next pass, which starts its repair.
    for binding in part.bindings:
        if binding not in bound:
            await bind(broker, binding)
    return found


async def _shortcuts(api: Management, layout: Layout, consumers: list[str]) -> list[Binding]:
    try:
        bound = await api.bindings_from([layout.events])
    except NoAnswer:
        return [binding for name in consumers for binding in layout.usual_shortcuts(name)]
    return [each for each in bound if any(layout.is_shortcut(each, name) for name in consumers)]


async def _in_full(
    settings: Settings, db: database.Connection, found: list[Mismatch]
) -> list[Mismatch]:
    """Every argument that differs, where the API can tell, and not only each one's first."""
    layout, api = Layout(settings.prefix), Management(settings)
    parts = layout.parts(await registry.active(db))
    things = {(thing.noun, thing.name): thing for part in parts for thing in part.things}
    full = []
    for first in found:
        listed = []
        with suppress(NoAnswer):
            thing = things[first.kind, first.name]
            listed = mismatches(thing, await api.describe(thing))
        full += listed or [first]
    return full
