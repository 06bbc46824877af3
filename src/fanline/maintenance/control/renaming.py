"""Gives a consumer another name, with all that it has done and is still owed."""

from collections.abc import AsyncIterator, Callable

from fanline.amqp.connection import Broker, connected
from fanline.amqp.entities import Binding
from fanline.amqp.shovel import open_shovel
from fanline.dead_letters import catch_up
from fanline.errors import FanlineError, UsageError
from fanline.event import check_consumer_name
from fanline.maintenance.control.consumers import workers_stopped
from fanline.maintenance.control.retirement import remove_from_broker
from fanline.maintenance.housekeeping import HOUSEKEEPING
from fanline.maintenance.monitoring.consumers import find_consumer
from fanline.postgres.database import Connection
from fanline.postgres.queries import fetch_value
from fanline.settings import Settings
from fanline.store import consumers
from fanline.store.renaming import move_rows
from fanline.topology import identity
from fanline.topology.declare import declare
from fanline.topology.layout import VIP_KEY, Layout

_QUIET_SECONDS = 0.15
_HAS_WORKED = "SELECT EXISTS (SELECT FROM fanline.inbox WHERE consumer = %s)"


async def rename(
    settings: Settings,
    db: Connection,
    old: str,
    new: str,
    report: Callable[[int], None] = lambda moved: None,
) -> int:
    """Returns how many messages it moved. If it was interrupted, call it again."""
    check_consumer_name(new)
    if old == new or HOUSEKEEPING in (old, new):
        raise UsageError(f"Give two different names, neither of them {HOUSEKEEPING}.")
    layout, renames = Layout(settings.prefix), await consumers.renames(db)
    if renames.get(old, new) != new:
        raise consumers.renamed_error(old, renames[old])
    paused_by = f"fanline consumers rename {old} {new}"
    before = await find_consumer(db, old, retired=old in renames)
    async with connected(settings) as broker:
        await identity.check(db, broker, layout)
        if old not in renames:
            await consumers.prepare_rename(db, old, new, paused_by)
            await _stop_workers(settings, db, old, new)
            await declare(db, broker, layout, only=new)  # From here on, both get each event.
            await catch_up(settings, db)  # Its last deaths still name it.
            await move_rows(db, old, new)
        await broker.unbind(Binding(layout.events, layout.lanes(old), to_exchange=True))
        lanes = [layout.lane(new, vip=vip) for vip in (False, True)]
        # In the direction of the flow, so that a retry that comes due meanwhile is not missed.
        routes = [
            (layout.retry_queue(old, ms), layout.retry(new), lanes) for ms in before.retry_tiers_ms
        ]
        routes += [
            (layout.lane(old, vip=vip), layout.lanes(new), [VIP_KEY * vip]) for vip in (True, False)
        ]
        moved = 0
        for route in routes:
            async for count in _move(broker, *route):
                report(moved := moved + count)
        await remove_from_broker(db, broker, layout, old)
    await consumers.resume_paused_by(db, paused_by)
    return moved


async def would_merge(db: Connection, old: str, new: str) -> bool:
    """Whether the new name has been at work: by an early deploy, or as quite another consumer."""
    has_worked = await fetch_value(db, _HAS_WORKED, [new])
    return bool(has_worked) and (await consumers.renames(db)).get(old) != new


async def _stop_workers(settings: Settings, db: Connection, *names: str) -> None:
    for name in names:
        if not await workers_stopped(settings, db, name):
            raise FanlineError(
                f"A worker of {name} is still finishing an event, or is frozen. Both names stay "
                "paused: run the same command again."
            )


async def _move(broker: Broker, queue: str, exchange: str, keys: list[str]) -> AsyncIterator[int]:
    """Empties the queue, and yields the size of each batch."""
    if await broker.inspect(queue) is None:
        return
    async with open_shovel(broker, queue, exchange, keys) as shovel:
        while True:
            if await shovel.source.wait(_QUIET_SECONDS):
                before = shovel.moved
                await shovel.move_batch()
                yield shovel.moved - before
            elif await shovel.source.inspect() == (0, 1) and not shovel.source.received:
                return
