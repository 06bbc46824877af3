"""Accounts for every event in every consumer, and resends what has gone missing."""

import asyncio
import heapq
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

import structlog

from fanline.dead_letters import catch_up
from fanline.dead_letters.selection import IS_OPEN
from fanline.errors import UsageError
from fanline.lifecycle import task_group
from fanline.maintenance.accounting.outstanding import linear_snapshot
from fanline.maintenance.monitoring.consumers import ConsumerState, find_consumer, list_consumers
from fanline.outbox_relay.accounting.ledger import Ledger
from fanline.outbox_relay.accounting.looking import look_twice
from fanline.outbox_relay.accounting.resending import resend
from fanline.outbox_relay.accounting.search import lost_from_expected, lost_from_lane
from fanline.outbox_relay.accounting.verdict import Candidate, Look, Position
from fanline.postgres import database
from fanline.settings import Settings

log = structlog.get_logger()

NAMED_IDS = 100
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
    SELECT count(DISTINCT event_id), min(published_at)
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
    turns = asyncio.Semaphore(_CONSUMERS_AT_ONCE)

    async def account_for(consumer: ConsumerState) -> None:
        async with turns, database.connection(settings) as db:
            ledger = Ledger(db, consumer.name)
            accounts[consumer.name] = await _account(
                settings, ledger, since or _LONG_AGO, until or _FAR_AHEAD, repair=repair
            )
        report(len(accounts), len(chosen))

    async with task_group() as group:
        for consumer in chosen:
            group.create_task(account_for(consumer))
    return [accounts[consumer.name] for consumer in chosen]


async def audit_and_repair(
    settings: Settings, window: timedelta = timedelta(days=1)
) -> list[Account]:
    """Mends the recent past at once, and logs what it resent."""
    return await audit(settings, since=datetime.now(UTC) - window, repair=True)


async def _account(
    settings: Settings, ledger: Ledger, since: datetime, until: datetime, *, repair: bool
) -> Account:
    db, where = ledger.db, {"name": ledger.consumer, "since": since, "until": until}
    async with linear_snapshot(db):  # An event that moves on meanwhile is counted once.
        [(done, discarded)], [(dead,)], [(in_outbox,)], [(outstanding, oldest)] = [
            await (await db.execute(query, where)).fetchall()
            for query in (_FINISHED, _DEAD, _IN_OUTBOX, _OUTSTANDING)
        ]
    lost, resent, first = 0, 0, list[Candidate]()
    looks = outstanding and (await look_twice(settings, db, [ledger.consumer])).get(ledger.consumer)
    if not (checked := bool(looks or not outstanding)):
        log.warning(
            "Cannot tell whether the waiting events are all there: a worker does not answer, or a "
            "queue is being replaced. Audit again when that has ended.",
            consumer=ledger.consumer,
        )
    if looks:
        async for found in _search(ledger, looks, Position(oldest, 0)):
            chosen = [each for each in found if since <= each.published_at <= until]
            lost += len(chosen)
            first = heapq.nsmallest(NAMED_IDS, first + chosen, key=lambda each: each.position)
            if repair:
                resent += await resend(ledger, chosen)
    waiting, ids = in_outbox + max(outstanding - lost, 0), [each.event_id for each in first]
    account = Account(
        ledger.consumer, done, waiting, dead, discarded, lost, unaccounted_ids=ids, checked=checked
    )
    return RepairedAccount(**vars(account), resent=resent) if repair else account


async def _search(
    ledger: Ledger, looks: Sequence[Look], after: Position
) -> AsyncIterator[list[Candidate]]:
    """It trusts no watermark, so it is also a check on the running check."""
    async for lost in lost_from_expected(ledger, looks):
        yield lost
    for vip in (True, False):
        async for lost in lost_from_lane(ledger, vip, looks, after):
            yield lost
