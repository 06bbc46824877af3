"""Judges a run by the services' own tables, the outside service's calls and the writers' record.

It reads nothing of fanline's.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import pairwise

from tests.chaos.partitions.workload import (
    MAX_RUNNING,
    OTHER,
    RATE,
    RIGHTLY_DEAD,
    TICK_SECONDS,
    UNTIL_REPLAYED,
)
from tests.chaos.partitions.writer import RECORD_FILE

KINDS = (
    "lost",
    "doubled",
    "invented",
    "wrongly dead",
    "out of order",
    "over a limit",
    "fired though cancelled",
    "ticked twice",
    "falsely calm",
    "stalled",
    "gave up",
)
_PATHS = {
    "entry.booked": ("ledger", "copier"),
    "timer.fired": ("ledger",),
    "mail.wanted": ("mailer",),
    "step.booked": ("orders", "neighbour"),
    "step.sent": ("orders", "neighbour"),
}
_CAUSES = {"poison": RIGHTLY_DEAD, "doomed": UNTIL_REPLAYED}
_WINDOW_SECONDS = 2
_WAKING_SECONDS = 2


@dataclass
class Books:
    """What one service wrote, and what came of it in either service."""

    commits: set
    written: list
    cancelled: set
    effects: list
    deaths: list
    ticks: list

    @classmethod
    async def read(cls, databases, service):
        """Effects first, so that none is newer than the last commit that is read."""
        effects = "SELECT path, id, key, n FROM effects WHERE (path = 'neighbour') = %s ORDER BY at"
        own = await databases.rows(service, effects, [False])
        abroad = await databases.rows(OTHER[service], effects, [True])
        deaths = [row for each in OTHER for row in await databases.rows(each, "TABLE deaths")]

        async def column(table):
            return [value for (value,) in await databases.rows(service, f"TABLE {table}")]

        return cls(
            commits=set(await column("commits")),
            written=await databases.rows(service, "TABLE written"),
            cancelled=set(await column("cancelled")),
            effects=own + abroad,
            deaths=[(id_, error) for id_, error in deaths if id_.startswith(service)],
            ticks=sorted(await column("ticks")),
        )


def due_effects(written):
    """Each as its path and its id."""
    for event_id, event_type, kind, *_ in written:
        for path in _PATHS[event_type]:
            if (path, kind) != ("ledger", "poison"):
                yield path, event_id
        if kind == "parent":
            yield "ledger", f"{event_id}+"


def told(stage):
    """What the writers were told of each commit: confirmed, refused or unknown."""
    files = [host.directory / RECORD_FILE for host in stage.hosts]
    return dict(line.split() for f in files if f.exists() for line in f.read_text().splitlines())


async def check(stage, last_tick):
    """The violations, each in words, by kind. The jobs owe every tick up to `last_tick`."""
    found, outcomes = defaultdict(list), told(stage)
    for service in OTHER:
        books = await Books.read(stage.databases, service)
        calls = [call for call in stage.outside.calls if call.service == service]
        erased = {person: at for own, person, at in stage.erasures if own == service}
        erased_anywhere = {person: at for _, person, at in stage.erasures}
        timely = [call for call in calls if not _is_of_a_woken_process(call, stage.thaws)]
        for kind, what in (
            *_of_commits(books, {n: o for n, o in outcomes.items() if n.startswith(service)}),
            *_of_effects(books, calls, erased, erased_anywhere),
            *_of_order(books, timely),
            *_of_limits(timely),
            *_of_ticks(books.ticks, last_tick),
        ):
            found[kind].append(f"{service}: {what}")
    return found


def _is_of_a_woken_process(call, thaws):
    """The one exception: it may make a call whose lease has run out meanwhile."""
    return any(name == call.caller and 0 <= call.began - at < _WAKING_SECONDS for name, at in thaws)


def _of_commits(books, outcomes):
    for name, outcome in outcomes.items():
        if outcome == "confirmed" and name not in books.commits:
            yield "lost", f"the confirmed commit {name}"
        if outcome == "refused" and name in books.commits:
            yield "invented", f"the refused commit {name}"


def _of_effects(books, calls, erased, erased_anywhere):
    """An erased event need not run. `erased` says when each person last was, at the source."""
    kept = [row for row in books.written if row[0] not in books.cancelled]
    owed = [row for row in kept if row[4] > erased.get(row[3], 0)]
    done, allowed = Counter(effect[:2] for effect in books.effects), set(due_effects(kept))
    kinds, deaths = {row[0]: row[2] for row in kept}, Counter(id_ for id_, _ in books.deaths)
    called = {call.id for call in calls}
    owed_abroad = {row[0] for row in owed if row[4] > erased_anywhere.get(row[3], 0)}
    for path, event_id in due_effects(owed):
        if (path, event_id) not in done and (path != "neighbour" or event_id in owed_abroad):
            yield "lost", (path, event_id)
    for effect, times in done.items():
        if effect[1] in books.cancelled:
            yield "fired though cancelled", effect
        elif effect not in allowed:
            yield "invented", effect
        if times > 1:
            yield "doubled", effect
    yield from (("invented", f"the call {event_id}") for event_id in called - kinds.keys())
    for event_id, event_type, kind, *_ in owed:
        if event_type in ("mail.wanted", "step.sent") and event_id not in called:
            yield "lost", f"the call {event_id}"
        if kind == "poison" and deaths[event_id] != 1:
            yield "doubled" if deaths[event_id] else "lost", f"the death of {event_id}"
    for event_id, error in books.deaths:
        if (cause := _CAUSES.get(kinds.get(event_id))) is None or cause not in error:
            yield "wrongly dead", f"{event_id} of {error}"


def _of_order(books, calls):
    """A call may be repeated, but never after the key's next one has begun."""
    lines = defaultdict(list)
    for path, event_id, key, n in (*books.effects, *(("call", c.id, c.key, c.n) for c in calls)):
        if key:
            lines[path, key].append((n, event_id))
    for (path, key), line in lines.items():
        for earlier, later in pairwise(line):
            if later < earlier:
                yield "out of order", f"{path} had {later} after {earlier} on {key}"


def _of_limits(calls):
    by_tenant = defaultdict(list)
    for call in calls:
        if call.tenant:
            by_tenant[call.tenant].append(call)
    for tenant, own in by_tenant.items():
        starts, ends = [call.began for call in own], sorted(call.ended for call in own)
        for number, call in enumerate(own, 1):
            if (running := number - bisect_left(ends, call.began)) > MAX_RUNNING:
                together = [each for each in own[:number] if each.ended >= call.began]
                yield "over a limit", f"{running} calls ran at once: {together}"
            # A call that started before the window may arrive in it, but it holds a place.
            lately = number - bisect_left(starts, call.began - _WINDOW_SECONDS)
            if lately > RATE * _WINDOW_SECONDS + 1 + MAX_RUNNING:
                yield "over a limit", f"{lately} calls for {tenant} in 2 s, up to {call.id}"


def _of_ticks(ticks, last_tick):
    yield from (("ticked twice", tick) for tick, times in Counter(ticks).items() if times > 1)
    due = range(int(min(ticks, default=last_tick - 1)), int(last_tick), TICK_SECONDS)
    yield from (("lost", f"the tick {tick}") for tick in set(due) - set(ticks))
