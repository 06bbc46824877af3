"""Erases events: first a plan, which is what a dry run shows, and then exactly that plan."""

import asyncio
import hashlib
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime

from fanline.causes import CAUSE_HEADER
from fanline.dead_letters import catch_up
from fanline.errors import FanlineError, UsageError
from fanline.maintenance.events import scanning
from fanline.maintenance.events.mentions import Mentions
from fanline.maintenance.events.search import Search
from fanline.maintenance.monitoring.servers import plainly
from fanline.maintenance.monitoring.services import whereabouts
from fanline.postgres.database import Connection
from fanline.postgres.queries import clock, fetch, fetch_value
from fanline.sequels import NOTICE_PREFIX
from fanline.settings import Settings
from fanline.sources import plain_names
from fanline.store import dead_letters, erasing, workers
from fanline.text import one_line

MAX_EVENTS = 1_000_000
_AT_ONCE = 5000
_EXAMPLES = 10
_SETTLING_SECONDS = 5
_ARCHIVING_SECONDS = 10
_PLACES = (
    scanning.OUTBOX,
    scanning.LOG,
    scanning.LETTERS,
    scanning.HELD,
    scanning.ORPHANS,
    scanning.TASKS,
)
OUT_OF_REACH = [
    "Backups, replicas that lag, PostgreSQL's WAL, and the files of deleted rows until a VACUUM.",
    "Logs, traces, error reports, alerts that were sent, and exported dead letters.",
    "What handlers did with the events, and what they forwarded or other queues received.",
    "Copies in RabbitMQ, until a worker or the archiver takes them. They are dropped then.",
    "Another event's copy in RabbitMQ. If its retry history quotes the value, that comes back.",
    "Messages that were published straight to RabbitMQ, and are neither held nor dead.",
    "The events' ids and types, names in JSON, and the checkpoint of a job that is under way.",
]
_TEXTS_STAY = "Other events' errors, results and notes. For those, give one key or field alone."
_RESULTS_STAY = "Other tasks' results and jobs' checkpoints. For those, give no type and no time."

# A notice's payload is never parsed in SQL, since it has the dead event's.
_ABOUT = r"""^\{"event_id" ?: ?("(?:[^"\\]|\\.)*")"""
_NOTICES = f"""
    SELECT event_id, substring(left(payload::text, 3000) FROM '{_ABOUT}')::json #>> '{{}}'
    FROM (SELECT event_id, event_type, payload FROM fanline.outbox UNION ALL
          SELECT event_id, event_type, payload FROM fanline.event_log
          WHERE published_at >= coalesce(%s::timestamptz - interval '5 minutes', '-infinity')
    ) copies
    WHERE starts_with(event_type, '{NOTICE_PREFIX}')
"""
_CAUSED = f"""
    SELECT event_id FROM fanline.event_log
    WHERE headers ? '{CAUSE_HEADER}' AND (headers ->> '{CAUSE_HEADER}') COLLATE "C" = ANY(%s)
"""
_OVERRIDES = "SELECT count(*) FROM fanline.limit_overrides WHERE value = ANY(%s)"
_STILL_WRITING = f"""
    SELECT EXISTS (
        SELECT FROM pg_locks JOIN pg_stat_activity USING (pid)
        WHERE relation = ANY('{{fanline.outbox, fanline.held, fanline.attempts,
                                fanline.dead_letters}}'::regclass[])
          AND datname = current_database() AND mode = 'RowExclusiveLock' AND xact_start < %(at)s
        UNION ALL
        SELECT FROM fanline.workers
        WHERE consumer = ANY(%(names)s) AND {workers.LIVE} AND seen_at < %(at)s)
"""

Progress = Callable[[int, int], object]


@dataclass(frozen=True)
class Erasure:
    dry_run: bool
    events: int
    by_type: dict[str, int]
    example_ids: list[str]
    notices: int
    """For `on_dead` handlers. Each has a copy of a dead event."""
    other_messages: int
    """Dead letters and orphans that are no events of this installation, and whose body matches."""
    mentions: dict[str, int]
    """Other texts that have the key or a field's value, which is taken out of them."""
    services: dict[str, int]
    """The other services that have received any of the events, and how many. Erase there too."""
    sources: dict[str, int]
    """Where events came from, and how many. Erase there too."""
    follow_ups: int
    """Events that these caused, that do not match, and that stay."""
    keys_kept: int | None
    """Their keys that stay, since other events have them. None in a dry run."""
    resumed: int
    """Events of an earlier erasure that did not finish. This one finishes it."""
    incomplete: list[str]
    """Why something may be left. Unless it is empty, run the erasure again."""
    out_of_reach: list[str]
    digest: str
    """Of what was counted. Pass it as `shown`, to erase only if that is still the same."""


@dataclass
class Plan:
    search: Search
    made_at: datetime
    mentions: Mentions
    ids: set[str] = field(default_factory=set)
    notices: set[str] = field(default_factory=set)
    resumed: set[str] = field(default_factory=set)
    keys: dict[str, set[str]] = field(default_factory=dict)
    """By event id."""
    letters: set[int] = field(default_factory=set)
    orphans: set[int] = field(default_factory=set)
    shown: Erasure = field(init=False)

    @property
    def values(self) -> list[str]:
        return [*filter(None, [self.search.identifying_value])]

    @property
    def overridden(self) -> list[str]:
        """An operator's limit for a value goes only if all the events of that value do."""
        return [] if self.search.is_bounded else self.values

    @property
    def out_of_reach(self) -> list[str]:
        if self.search.values and not self.values:
            return [_TEXTS_STAY, *OUT_OF_REACH]
        return [_RESULTS_STAY] * (self.values != self.overridden) + OUT_OF_REACH


async def plan_erasure(
    settings: Settings, db: Connection, search: Search, report: Progress
) -> Plan:
    """Changes nothing. A search by field reads all of the log since `since`."""
    if search == Search():
        raise UsageError("Say which events to erase: give an id, a key, a type, a field or a time.")
    incomplete = await _archive(settings, db)
    plan = Plan(search, await clock(db), Mentions(search))
    await _search(db, plan, report)
    unfinished = await erasing.unfinished(db)
    plan.notices = await _notices_of(db, plan.ids | unfinished, None) - plan.ids
    plan.resumed = unfinished - plan.ids - plan.notices
    named, follow_ups, received = set[tuple[str, str]](), set[str](), set[tuple[str, str]]()
    for ids in _parts(plan.ids | plan.resumed):
        sent, _ = await _abroad(db, ids)
        received |= sent | await erasing.received(db, ids)
        for event_id, event_type, key in await erasing.names(db, ids):
            if event_id in plan.ids:
                named.add((event_id, event_type))
            if key:
                plan.keys.setdefault(event_id, set()).add(key)
        follow_ups |= {each for (each,) in await fetch(db, _CAUSED, [ids], prepare=False)}
    plain = [plain_names(*each) for each in named]
    mentions = await plan.mentions.count(db, plan.ids | plan.notices | plan.resumed)
    if overrides := await fetch_value(db, _OVERRIDES, [plan.overridden]):
        mentions["limit overrides"] = overrides
    everything = repr([sorted(plan.ids), sorted(plan.letters), sorted(plan.orphans), mentions])
    plan.shown = Erasure(
        dry_run=True,
        events=len(named) + len(plan.ids - {event_id for event_id, _ in named}),
        by_type=dict(Counter(each.event_type or "" for each in plain).most_common()),
        example_ids=sorted(plan.ids)[:_EXAMPLES],
        notices=len(plan.notices),
        other_messages=len(plan.letters) + len(plan.orphans),
        mentions=mentions,
        services=_by_service(received),
        sources=dict(Counter(each.source for each in plain if each.source)),
        follow_ups=len(follow_ups - plan.ids),
        keys_kept=None,
        resumed=len(plan.resumed),
        incomplete=incomplete,
        out_of_reach=plan.out_of_reach,
        digest=hashlib.sha256(everything.encode()).hexdigest()[:16],
    )
    return plan


async def _archive(settings: Settings, db: Connection) -> list[str]:
    """Only a letter that is archived can be found. Erasing does all else without the broker."""
    try:
        async with asyncio.timeout(_ARCHIVING_SECONDS):
            await catch_up(settings, db)
    except FanlineError as error:
        cause = plainly(error)
    except TimeoutError:
        cause = f"Archiving them took over {_ARCHIVING_SECONDS} s."
    else:
        return []
    return [f"Dead letters that are still in RabbitMQ were not searched. {cause}"]


async def _abroad(
    db: Connection, ids: list[str]
) -> tuple[set[tuple[str, str]], set[tuple[str, str]]]:
    """Ids with their services: those that were sent, and those that have yet to be."""
    found = [each for each in await whereabouts(db, ids) if each.state != "removed"]
    owed = {(each.event_id, each.service) for each in found if each.state == "waiting"}
    return {(each.event_id, each.service) for each in found} - owed, owed


def _by_service(received: set[tuple[str, str]]) -> dict[str, int]:
    return dict(Counter(sorted(service for _, service in received)))


async def _search(db: Connection, plan: Plan, report: Progress) -> None:
    scans = [scanning.Scan(place, plan.search, thorough=True) for place in _PLACES]
    searched, total = 0, sum([await scan.size(db) for scan in scans])
    for scan in scans:
        strays, after = plan.letters if scan.place is scanning.LETTERS else plan.orphans, None
        while True:
            hits, after, rows = await scan.step(db, after)
            plan.ids |= {hit.event_id for hit in hits if hit.stray is None}
            strays |= {hit.stray for hit in hits if hit.stray is not None}
            for hit in hits:
                if hit.key and hit.stray is None:
                    plan.keys.setdefault(hit.event_id, set()).add(hit.key)
            if len(plan.ids) + len(strays) > MAX_EVENTS:
                raise FanlineError(
                    f"Over {MAX_EVENTS:,} events match. Erase them in spans of time."
                )
            report(searched := searched + rows, max(total, searched))
            if after is None:
                break


async def erase(db: Connection, plan: Plan, *, actor: str, report: Progress) -> Erasure:
    """The record of it has the events' ids and the actor, and nothing of the search."""
    actor, failed_in = one_line(actor, 200), set[str]()
    incomplete, has_settled = [*plan.shown.incomplete], True
    parts = [*_parts(plan.notices), *_parts(plan.ids), *_parts(plan.resumed)]
    total, done = 2 * sum(map(len, parts)), 0

    async def sweep(ids: list[str]) -> None:
        nonlocal done
        keys = {key for event_id in ids for key in plan.keys.get(event_id, ())}
        failed_in.update(await erasing.remove_from_consumers(db, ids))
        await erasing.remove_from_log(db, ids, sorted(keys), *await _abroad(db, ids))
        report(done := done + len(ids), max(total, done))

    for ids in parts:
        await erasing.mark(db, [each for each in ids if each not in plan.resumed], actor)
        await sweep(ids)
    if parts:
        # A worker, a resend or the archiver may have read an event before it was marked.
        if not (has_settled := await _wait_for_writers(db, failed_in)):
            incomplete.append(
                f"A transaction or a worker that may still write a copy has not answered for "
                f"{_SETTLING_SECONDS} s. Look for an open transaction or a frozen worker."
            )
        late = await _notices_of(db, plan.ids | plan.resumed, plan.made_at)
        for ids in _parts(late - plan.notices):
            await erasing.mark(db, ids, actor)
            parts.append(ids)
    for ids in parts:
        await sweep(ids)
    await erasing.forget_errors(db, failed_in)
    await dead_letters.erase_letters(db, sorted(plan.letters))
    await erasing.delete_rows(db, "orphans", "id", sorted(plan.orphans))
    await erasing.delete_rows(db, "limit_overrides", "value", plan.overridden)
    await erasing.remove_idle_gates(db, plan.values)
    keys = {key for its in plan.keys.values() for key in its}
    keys.update(await erasing.stored_keys(db, plan.search.key) if plan.search.key else ())
    kept = sum([await erasing.remove_keys(db, part) for part in _parts(keys)])
    if others := await plan.mentions.remove(db):
        incomplete.append(f"Texts that were not counted have the value by now: {others:,}.")
    received = {each for ids in parts for each in await erasing.received(db, ids)}
    for ids in parts if has_settled else ():
        await erasing.finish(db, ids)
    services = _by_service(received)
    return replace(
        plan.shown, dry_run=False, services=services, keys_kept=kept, incomplete=incomplete
    )


async def _notices_of(db: Connection, ids: set[str], since: datetime | None) -> set[str]:
    rows = await fetch(db, _NOTICES, [since], prepare=False) if ids else []
    return {notice for notice, about in rows if about in ids}


async def _wait_for_writers(db: Connection, consumers: set[str]) -> bool:
    """For the transactions that are open, and for workers to share their breakers' errors.

    False if it gave up.
    """
    where = {"at": await clock(db), "names": list(consumers)}
    give_up_at = time.monotonic() + _SETTLING_SECONDS
    while await fetch_value(db, _STILL_WRITING, where):
        if time.monotonic() > give_up_at:
            return False
        await asyncio.sleep(0.05)
    return True


def _parts(names: Iterable[str]) -> Iterator[list[str]]:
    ordered = sorted(names)
    return (ordered[start : start + _AT_ONCE] for start in range(0, len(ordered), _AT_ONCE))
