"""Lists the events that match a search, one row for each, in calls of a bounded length."""

import base64
import time
from dataclasses import dataclass, replace
from datetime import datetime

import msgspec
import psycopg

from fanline.errors import UsageError
from fanline.maintenance.events import scanning
from fanline.maintenance.events.scanning import HELD, LETTERS, LOG, OUTBOX, Hit, Place, Scan
from fanline.maintenance.events.search import Search, plain_key
from fanline.postgres.database import Connection
from fanline.sources import plain_names

MAX_PAGE = 1000
CALL_SECONDS = 1
_BAD_CURSOR = "The cursor is not of this search. Pass the last answer's, with the same filters."


@dataclass(frozen=True)
class FoundEvent:
    event_id: str
    event_type: str
    key: str | None
    occurred_at: datetime
    source: str | None
    """The service or exchange that it came from. None for this installation's own."""
    stored_id: str
    """With its source, and so of no other event. `trace` takes either id."""
    found_in: str
    """outbox, log, dead letter or held."""


@dataclass(frozen=True)
class Page:
    events: list[FoundEvent]
    """Those that are still in the outbox, then the published ones, each the newest first."""
    cursor: str | None
    """Pass it to go on, even after an empty page. None once the search is finished."""
    searched: int
    """About how many rows the search has gone through, in all its calls."""
    total: int
    """An estimate of how many it has to."""


class _Cursor(msgspec.Struct, array_like=True):
    place: int = 0
    after: scanning.Position | None = None
    searched: int = 0
    total: int = 0
    since: datetime | None = None
    """As the first call understood it, since `2h` is another time in each. So is `until`."""
    until: datetime | None = None


async def find(db: Connection, search: Search, limit: int = 50, cursor: str | None = None) -> Page:
    """Returns when it has `limit` events or has searched for about a second."""
    at = _Cursor(since=search.since, until=search.until) if cursor is None else _read(cursor)
    search = replace(search, since=at.since, until=at.until)
    scans, in_log = [Scan(place, search) for place in _places(search)], Scan(LOG, search)
    found: dict[tuple[str, str], FoundEvent] = {}
    stop_at = time.monotonic() + CALL_SECONDS
    while at.place < len(scans) and len(found) < limit and time.monotonic() < stop_at:
        scan = scans[at.place]
        try:
            step = await scan.step(db, at.after, None if search.fields else limit - len(found) + 1)
        except (psycopg.DataError, ValueError):
            if cursor is None:
                raise
            raise UsageError(_BAD_CURSOR) from None
        hits, after = await _first_copies(db, in_log, scan.place, step.hits), step.next
        if len(hits) > (room := limit - len(found)):
            hits, after = hits[:room], hits[room - 1].position
        for hit in hits:
            found.setdefault((hit.event_id, hit.event_type), _shown(hit, scan.place))
        at.place, at.after, at.searched = at.place + (after is None), after, at.searched + step.rows
        named = {name for each in found.values() for name in (each.event_id, each.stored_id)}
        if search.event_ids and after is None and named >= set(search.event_ids):
            at.place = len(scans)
    if at.place >= len(scans):
        return Page(list(found.values()), None, at.searched, at.searched)
    at.total = max(at.total or sum([await scan.size(db) for scan in scans]), at.searched)
    following = base64.urlsafe_b64encode(msgspec.json.encode(at)).decode()
    return Page(list(found.values()), following, at.searched, at.total)


def _places(search: Search) -> list[Place]:
    """The log follows the outbox, so that an event which is published meanwhile is not missed."""
    if not search.event_ids:
        return [OUTBOX, LOG, LETTERS, HELD]
    # The whole outbox is read only for an id that no index finds.
    near = scanning.near_id(search.event_ids[0])
    return [LOG, *([near] if near else []), LETTERS, HELD, OUTBOX, LOG]


async def _first_copies(db: Connection, in_log: Scan, place: Place, hits: list[Hit]) -> list[Hit]:
    """An event may have many rows. Its first one in the log stands for it, if it has one."""
    if not (hits := [hit for hit in hits if hit.stray is None]):
        return []
    copies = await in_log.copies_of(db, [hit.event_id for hit in hits])
    first = {(each.event_id, each.event_type): each.position for each in reversed(copies)}
    return [
        hit
        for hit in hits
        if first.get((hit.event_id, hit.event_type)) == (hit.position if place is LOG else None)
    ]


def _shown(hit: Hit, place: Place) -> FoundEvent:
    event_id, event_type, source = plain_names(hit.event_id, hit.event_type)
    names = event_id or hit.event_id, event_type or hit.event_type
    return FoundEvent(
        *names, plain_key(hit.key, source), hit.occurred_at, source, hit.event_id, place.name
    )


def _read(cursor: str) -> _Cursor:
    try:
        at = msgspec.json.decode(base64.urlsafe_b64decode(cursor), type=_Cursor)
    except ValueError:
        raise UsageError(_BAD_CURSOR) from None
    if at.place < 0 or any(moment and not moment.tzinfo for moment in (at.since, at.until)):
        raise UsageError(_BAD_CURSOR)
    return at
