"""Ties a virtual host and namespace to one database.

The broker keeps each value in an exchange's `alternate-exchange`, which it compares on every
declare. So a claim is atomic, lasts through a restart, and needs no management API.
"""

from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime

from fanline.amqp.connection import Broker, connected
from fanline.amqp.entities import Binding, Exchange
from fanline.errors import FanlineError, ServerAway
from fanline.lifecycle import repeat
from fanline.postgres.database import Connection, connection
from fanline.settings import Settings
from fanline.sources import service_name
from fanline.store import installation
from fanline.store.installation import Identity
from fanline.topology.layout import Layout

WATCH_SECONDS = 5

_TAKE_OVER = "`fanline topology take-over`"
_RUNBOOK = 'See "Restoring or moving the database" in docs/how-to/runbook.md.'
_ANOTHER = (
    "Another installation, with a database of its own, uses this virtual host and namespace. Set "
    "FANLINE_NAMESPACE, or name another virtual host in FANLINE_AMQP_URL. If that installation is "
    f"gone for good and this database replaces it, run {_TAKE_OVER}."
)
_COPY = (
    "This database is a copy or a restored dump of the one that owns this virtual host and "
    "namespace. To use it beside the original, give it a broker of its own in FANLINE_AMQP_URL, or "
    f"set FANLINE_NAMESPACE. If it replaces the original, run {_TAKE_OVER}. {_RUNBOOK}"
)
_SUPERSEDED = (
    "This virtual host and namespace belong to another copy of this database. Point "
    "FANLINE_DATABASE_URL at that one, or give this one a broker of its own in FANLINE_AMQP_URL. "
    f"If this one replaces it, run {_TAKE_OVER}. {_RUNBOOK}"
)
_REWOUND = (
    "This database is an older state of the one that owns this virtual host and namespace, such as "
    "a restored backup or a snapshot: it lacks what happened at {at:%Y-%m-%d %H:%M}Z. To use it "
    "beside the original, give it a broker of its own in FANLINE_AMQP_URL. If it replaces the "
    f"original, run {_TAKE_OVER}. {_RUNBOOK}"
)
_RENAMED = (
    "This database runs as {name}, so set FANLINE_NAMESPACE={name}. To give it another name or "
    f"none, stop its processes and run {_TAKE_OVER} with that. Other services then take it for a "
    "new one."
)
_UNFINISHED = f"A take-over of the broker has not finished. Wait for it, or run {_TAKE_OVER} again."


class NotTheOwner(FanlineError):
    """The broker is not this database's to use."""


async def check(db: Connection, broker: Broker, layout: Layout) -> bool:
    """Raises `NotTheOwner`, or returns whether the broker is claimed. It changes nothing."""
    return await _compare(db, broker, layout) is not None


async def check_unless_away(settings: Settings, db: Connection) -> None:
    """For the start of any process, also one that can do without the broker."""
    with suppress(ServerAway):
        async with connected(settings) as broker:
            await check(db, broker, Layout(settings.prefix))


async def claim(db: Connection, broker: Broker, layout: Layout) -> None:
    """`check`, and claims a broker that nobody has. Call it before changing anything there."""
    if (own := await _compare(db, broker, layout)) is None:
        own = await installation.read_or_create(db)
        for marker in _markers(layout, own):
            await _require(broker, layout, own, marker)
        await broker.bind(_proof(layout, own))
    if own.prefix != layout.prefix:
        await installation.set_prefix(db, layout.prefix)
    if own.copied:
        await installation.adopt(db)
    # The broker gets a stamp only when it is old enough to have reached any healthy standby.
    if own.stamp_is_old and await installation.restamp(db, own.stamp):
        stamp = layout.marker("stamp", own.stamp)
        await broker.delete(stamp)
        await broker.declare(stamp)
        await broker.bind(_proof(layout, own))


async def watch(settings: Settings, in_doubt: Callable[[], bool]) -> None:
    """For a process that waits for its database, which may be refusing because it is a copy."""

    async def claim_if_in_doubt() -> None:
        if in_doubt():
            with suppress(ServerAway):
                async with connection(settings) as db, connected(settings) as broker:
                    await claim(db, broker, Layout(settings.prefix))

    await repeat(claim_if_in_doubt, WATCH_SECONDS)


async def proof(db: Connection, layout: Layout) -> Binding | None:
    """A binding that is there only while this database owns the broker, if it can own one."""
    own = await installation.read(db)
    return _proof(layout, own) if own and not own.taking_over else None


async def lacks_history(db: Connection, broker: Broker, layout: Layout) -> bool:
    """Whether the broker shows that its owner had got further than this database."""
    seen, own = await _stamp(broker, layout), await installation.read(db)
    return own is not None and own.stamp < seen


async def begin_take_over(db: Connection, broker: Broker, layout: Layout) -> None:
    """From now on the former owner is refused, and so is this one until the take-over ends."""
    own = await installation.read_or_create(db)
    await installation.set_taking_over(db, True)
    await installation.set_prefix(db, layout.prefix)
    for marker in (layout.marker("stamp", 0), *_markers(layout, own)):
        # The former owner may claim the broker again between these two steps.
        while await broker.declare(marker):
            await broker.delete(marker)
    await broker.bind(_proof(layout, own))


async def _compare(db: Connection, broker: Broker, layout: Layout) -> Identity | None:
    """None while the broker is not claimed in full."""
    claimed = [await broker.exists(layout.marker(name)) for name in ("installation", "database")]
    # The broker first, so that whoever claimed or stamped it has committed what is read next.
    seen, own = await _stamp(broker, layout), await installation.read(db)
    if own is None:
        if any(claimed):
            raise NotTheOwner(_ANOTHER)
        return None
    if own.taking_over:
        raise NotTheOwner(_UNFINISHED)
    if own.prefix not in ("", layout.prefix) and not own.copied:
        raise NotTheOwner(_RENAMED.format(name=service_name(own.prefix)))
    for marker, there in zip(_markers(layout, own), claimed, strict=True):
        if there:
            await _require(broker, layout, own, marker)
    if own.stamp < seen:
        raise NotTheOwner(_REWOUND.format(at=datetime.fromtimestamp(seen, UTC)))
    return own if all(claimed) else None


async def _require(broker: Broker, layout: Layout, own: Identity, marker: Exchange) -> None:
    if await broker.declare(marker):
        if marker.name == layout.marker("installation").name:
            raise NotTheOwner(_ANOTHER)
        raise NotTheOwner(_COPY if own.copied else _SUPERSEDED)


async def _stamp(broker: Broker, layout: Layout) -> int:
    """0 if there is none, or if long names have pushed it out of the broker's refusal."""
    probe = layout.marker("stamp", 0)
    mismatch = await broker.declare(probe) if await broker.exists(probe) else None
    digits = mismatch.found.rpartition(".")[2] if mismatch else ""
    return int(digits) if digits.isdecimal() and len(digits) <= 10 else 0


def _markers(layout: Layout, own: Identity) -> list[Exchange]:
    return [
        layout.marker("installation", own.installation),
        layout.marker("database", own.database),
    ]


def _proof(layout: Layout, own: Identity) -> Binding:
    source, destination = (marker.name for marker in _markers(layout, own))
    return Binding(source, destination, to_exchange=True, key=f"{own.installation} {own.database}")
