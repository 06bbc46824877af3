"""Accounts for every event in every consumer, and resends what has gone missing."""

import asyncio
import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

from fanline.dead_letters import catch_up
from fanline.errors import UsageError
from fanline.lifecycle import task_group
from fanline.logs import log
from fanline.maintenance.accounting.subscribers import tally
from fanline.maintenance.monitoring.consumers import find_consumer, list_consumers
from fanline.outbox_relay.accounting import losses
from fanline.outbox_relay.accounting.locating import LONG_AGO, Unfinished
from fanline.outbox_relay.accounting.observing import observe_twice
from fanline.outbox_relay.accounting.owed import LANES, OwedEvents
from fanline.postgres import database
from fanline.postgres.queries import fetch
from fanline.settings import Settings
from fanline.store import subscribers
from fanline.store.dead_letters import IS_OPEN
from fanline.store.event_log import Position, linear_snapshot

NAMED_IDS = 100
_CONSUMERS_AT_ONCE = 4

_IN_WINDOW = "published_at BETWEEN %(since)s AND %(until)s"
# The inbox has one row for an id, so `withdrawn` has the discarded events that share theirs.
_FINISHED = f"""
    SELECT count(*) FILTER (WHERE NOT discarded), count(*) FILTER (WHERE discarded) + (
        SELECT count(*) FROM fanline.withdrawn WHERE consumer = %(name)s
        AND EXISTS (SELECT FROM fanline.event_log WHERE event_id = withdrawn.event_id
                    AND (event_type = withdrawn.event_type AND {_IN_WINDOW}) IS TRUE OFFSET 0)
        AND NOT EXISTS (
            SELECT FROM fanline.inbox WHERE consumer = %(name)s AND event_id = withdrawn.event_id
            AND event_type = withdrawn.event_type OFFSET 0))
    FROM fanline.inbox
    WHERE consumer = %(name)s
      AND event_id IN (SELECT event_id FROM fanline.event_log WHERE {_IN_WINDOW})
"""
_SUBSCRIBED = "SELECT event_type FROM fanline.subscriptions WHERE consumer = %(name)s"
_DEAD = f"""
    SELECT count(*) FROM fanline.dead_letters letter
    WHERE {IS_OPEN} AND wire IS NULL AND dead_at BETWEEN %(since)s AND %(until)s
      AND (consumer = %(name)s OR consumer IS NULL AND event_type IN ({_SUBSCRIBED}))
"""
_IN_OUTBOX = f"""
    SELECT count(DISTINCT event_id) FROM fanline.outbox
    WHERE coalesce(target, %(name)s) = %(name)s AND event_type IN ({_SUBSCRIBED})
      AND occurred_at <= %(until)s
      AND NOT EXISTS (
          SELECT FROM fanline.inbox WHERE consumer = %(name)s AND event_id = outbox.event_id)
      AND NOT EXISTS (
          SELECT FROM fanline.dead_letters
          WHERE consumer = %(name)s AND event_id = outbox.event_id AND state = 'open')
"""
_OUTSTANDING = f"""
    SELECT count(DISTINCT event_id), min(published_at)
    FROM fanline.outstanding(%(name)s) WHERE {_IN_WINDOW}
"""


@dataclass(frozen=True)
class Account:
    consumer: str
    done: int
    waiting: int
    dead: int
    discarded: int
    unaccounted: int
    unaccounted_ids: list[str] = field(default_factory=list, kw_only=True)
    """The first `NAMED_IDS` of them."""
    checked: bool = field(default=True, kw_only=True)
    """False if the waiting events could not be looked for, so that some may be lost."""


@dataclass(frozen=True)
class RepairedAccount(Account):
    resent: int


async def audit(
    settings: Settings,
    *,
    consumers: Sequence[str] = (),
    since: datetime | None = None,
    until: datetime | None = None,
    repair: bool = False,
    report: Callable[[int, int], None] = lambda done, total: None,
) -> list[Account]:
    """The events published in that time. It opens its own connections, and may take seconds."""
    if since and until and since > until:
        raise UsageError("The time window ends before it begins. Swap --since and --until.")
    async with database.connection(settings) as db:
        chosen = [await find_consumer(db, name) for name in dict.fromkeys(consumers)]
        chosen = chosen or await list_consumers(db)
        # No death can be called lost while the dead-letter queue holds any message.
        await catch_up(settings, db)
    accounts: dict[str, Account] = {}
    window = since or LONG_AGO, until or losses.FAR_AHEAD
    turns = asyncio.Semaphore(_CONSUMERS_AT_ONCE)

    async def account_for(name: str) -> None:
        async with turns, database.connection(settings) as db:
            accounts[name] = await _account(settings, OwedEvents(db, name), *window, repair=repair)
        report(len(accounts), len(chosen))

    async with task_group() as group:
        for consumer in chosen:
            group.create_task(account_for(consumer.name))
    others = [] if consumers else await _of_subscribers(settings, window, repair=repair)
    return [accounts[consumer.name] for consumer in chosen] + others


async def audit_and_repair(
    settings: Settings, window: timedelta = timedelta(days=1)
) -> list[Account]:
    """Mends the recent past at once, and logs what it resent."""
    return await audit(settings, since=datetime.now(UTC) - window, repair=True)


async def _of_subscribers(
    settings: Settings, window: tuple[datetime, datetime], *, repair: bool
) -> list[Account]:
    """Done means stored there. What its consumers made of an event is for its own audit."""
    accounts = []
    async with database.connection(settings) as db:
        for name in sorted(await subscribers.active(db)):
            found = await tally(db, name, *window, named=NAMED_IDS, repair=repair)
            counts = found.stored, found.waiting, 0, 0, found.lost
            each = Account(f"service {name}", *counts, unaccounted_ids=found.lost_ids)
            accounts.append(RepairedAccount(**vars(each), resent=found.resent) if repair else each)
    return accounts


async def _account(
    settings: Settings, owed: OwedEvents, since: datetime, until: datetime, *, repair: bool
) -> Account:
    db, name = owed.db, owed.consumer
    async with linear_snapshot(db):  # An event that moves on meanwhile is counted once.
        [(done, discarded)], [(dead,)], [(in_outbox,)], [(outstanding, oldest)] = [
            await fetch(db, query, {"name": name, "since": since, "until": until})
            for query in (_FINISHED, _DEAD, _IN_OUTBOX, _OUTSTANDING)
        ]
    seen = (await observe_twice(settings, db, [name])).get(name) if outstanding else None
    lost, resent, first, checked = 0, 0, list[Unfinished](), bool(seen or not outstanding)
    if seen:
        # It trusts no watermark, so it is also a check on the running check.
        in_lanes = [losses.in_lane(owed, vip, seen, Position(oldest, 0)) for vip in LANES]
        for search in (losses.in_expected(owed, seen), *in_lanes):
            async for found in search:
                events = [event for event in found if since <= event.published_at <= until]
                lost += len(events)
                first = heapq.nsmallest(NAMED_IDS, first + events, key=losses.just_before)
                resent += await losses.resend(owed, events) if repair else 0
    elif not checked:
        log.warning(
            "Cannot tell whether the waiting events are all there: a worker does not answer, or a "
            "queue is being replaced. Audit again when that has ended.",
            consumer=name,
        )
    waiting, ids = in_outbox + max(outstanding - lost, 0), [event.event_id for event in first]
    account = Account(
        name, done, waiting, dead, discarded, lost, unaccounted_ids=ids, checked=checked
    )
    return RepairedAccount(**vars(account), resent=resent) if repair else account
