"""Accounts for every event in every consumer, and resends what has gone missing."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import structlog

from fanline import database
from fanline.errors import UsageError
from fanline.lifecycle import task_group
from fanline.settings import Settings
from operations.accounting.outstanding import linear_snapshot
from operations.accounting.search import Search
from operations.dead_letters import catch_up
from operations.dead_letters.selection import IS_OPEN
from operations.monitoring.consumers import ConsumerState, find_consumer, list_consumers
from outbox_relay.repair import resend_outstanding
from topology.broker import connected
from topology.layout import Layout

log = structlog.get_logger()

_CONSUMERS_AT_ONCE = 4
_LONG_AGO = datetime(1, 1, 2, tzinfo=UTC)
_FAR_AHEAD = datetime(9999, 12, 30, tzinfo=UTC)

_FINISHED = """
    SELECT count(*) FILTER (WHERE NOT discarded), count(*) FILTER (WHERE discarded)
    FROM fanline.inbox
    WHERE consumer = %(name)s AND event_id IN (
        SELECT event_id FROM fanline.event_log WHERE published_at BETWEEN %(since)s AND %(until)s)
"""
_SUBSCRIBED = "SELECT event_type FROM fanline.subscriptions WHERE consumer = %(name)s"
_DEAD = f"""
    SELECT count(*) FROM fanline.dead_letters letter
    WHERE {IS_OPEN} AND dead_at BETWEEN %(since)s AND %(until)s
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
_OUTSTANDING = """
    SELECT count(DISTINCT event_id), min(published_at), max(published_at)
    FROM fanline.outstanding(%(name)s) WHERE published_at BETWEEN %(since)s AND %(until)s
"""


@dataclass(frozen=True)
class Account:
    consumer: str
    done: int
    waiting: int
    dead: int
    discarded: int
    unaccounted: int


@dataclass(frozen=True)
class RepairedAccount(Account):
    resent: int
    """All that was outstanding: nothing tells the lost events from those that wait beside them."""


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
        # All consumers share the broker's dead-letter queue, so its depth could hide any loss.
        await catch_up(settings, db)
    accounts: dict[str, Account] = {}
    turns = asyncio.Semaphore(_CONSUMERS_AT_ONCE)

    async def account_for(consumer: ConsumerState) -> None:
        async with turns:
            accounts[consumer.name] = await _account(
                settings, consumer, since or _LONG_AGO, until or _FAR_AHEAD, repair=repair
            )
        report(len(accounts), len(chosen))

    async with task_group() as group:
        for consumer in chosen:
            group.create_task(account_for(consumer))
    return [accounts[consumer.name] for consumer in chosen]


async def audit_and_repair(
    settings: Settings, window: timedelta = timedelta(days=1)
) -> list[Account]:
    """For a periodic job: mends the recent past, and logs what it found."""
    accounts = await audit(settings, since=datetime.now(UTC) - window, repair=True)
    for account in accounts:
        if account.unaccounted:
            log.warning("Resent events that had gone missing", **vars(account))
    return accounts


async def _account(
    settings: Settings, consumer: ConsumerState, since: datetime, until: datetime, *, repair: bool
) -> Account:
    where = {"name": consumer.name, "since": since, "until": until}
    async with database.connection(settings) as db:
        async with linear_snapshot(db):  # An event that moves on meanwhile is counted once.
            [(done, discarded)], [(dead,)], [(in_outbox,)], [(outstanding, oldest, newest)] = [
                await (await db.execute(query, where)).fetchall()
                for query in (_FINISHED, _DEAD, _IN_OUTBOX, _OUTSTANDING)
            ]
        lost = 0
        if outstanding:
            async with connected(settings) as broker:
                search = Search(db, broker, Layout(settings.prefix), consumer)
                lost = min(await search.count_lost(outstanding, oldest, until), outstanding)
        account = Account(
            consumer.name, done, in_outbox + outstanding - lost, dead, discarded, lost
        )
        if not repair:
            return account
        resent = 0
        if lost:
            async with linear_snapshot(db):
                resent = await resend_outstanding(db, consumer.name, newest)
            await database.hint_relay(db)
        return RepairedAccount(**vars(account), resent=resent)
