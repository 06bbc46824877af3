"""Decides where an unfinished event is, from what the broker and the workers showed. No I/O."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Literal, NamedTuple

LONG_AGO = datetime.fromtimestamp(0, UTC)
GRACE = timedelta(seconds=5)
"""How late the broker may be with a retry, or an archiver with a death."""

Location = Literal["queued", "elsewhere", "lost"]
"""It may be in its lane; it is at a worker or in another queue; it is nowhere."""


class Unfinished(NamedTuple):
    """An event that a consumer is owed, and that no row shows to be done, dead or held."""

    event_id: str
    vip: bool
    published_at: datetime
    id: int
    confirmed_at: datetime | None
    """None if it was published before failures were recorded."""
    due_at: datetime | None = None
    """From its row in `expected`, as is `retry_state`."""
    retry_state: str | None = None
    failed_at: datetime | None = None
    died: bool = False


@dataclass(frozen=True)
class Lane:
    ready: int
    """In events."""
    passed_at: datetime = LONG_AGO
    """Every message that entered the lane before this time has left it."""
    passed_ids: Mapping[datetime, int] = field(default_factory=dict)
    """For a relay's pass, by its `published_at`, the highest id that has left the lane."""


@dataclass(frozen=True)
class Observation:
    """What one consumer's queues and workers showed when they were asked."""

    at: datetime
    logged_until: datetime
    """Every pass that began by this time had ended before they were asked."""
    lanes: Mapping[bool, Lane]
    """By whether it is the vip one."""
    in_hand: frozenset[str] = frozenset()
    retries_end_at: datetime = LONG_AGO
    """No message in a retry queue is due later than this."""
    late_retry_due_at: datetime | None = None
    """The earliest due time among the retries that have just arrived late."""
    archived_until: datetime = LONG_AGO
    """No death from before this time is still in the dead-letter queue."""
    unrecorded_failures: bool = False
    """Whether a queue may hold retries or deaths from before failures were recorded."""


def locate_all(
    events: Iterable[Unfinished], observations: Sequence[Observation], surplus: int = 0
) -> dict[Location, list[Unfinished]]:
    """An event is lost only if all the observations agree, since none is of one instant.

    `surplus` is by how many the events that no worker has outnumber those in their lane. A lane
    loses from its head, so that many of the oldest have left it.
    """
    located: dict[Location, list[Unfinished]] = {"queued": [], "elsewhere": [], "lost": []}
    for event in events:
        locations = {locate(event, seen, in_surplus=surplus > 0) for seen in observations}
        if not any(event.event_id in seen.in_hand for seen in observations):
            surplus -= 1
        if locations == {"lost"}:
            located["lost"].append(event)
        else:
            located["elsewhere" if "elsewhere" in locations else "queued"].append(event)
    return located


def has_suspects(located: Mapping[Location, list[Unfinished]], seen: Observation) -> bool:
    """Whether one more observation could show a loss."""
    return any(locate(event, seen) == "lost" for event in located["queued"] + located["elsewhere"])


def locate(event: Unfinished, seen: Observation, *, in_surplus: bool = False) -> Location:
    if event.event_id in seen.in_hand:
        return "elsewhere"
    if event.published_at > seen.logged_until:
        return "queued"
    due_at, failed_at = event.due_at, event.failed_at
    if failed_at and failed_at >= seen.at:
        return "elsewhere"
    if failed_at and event.died:
        return "lost" if failed_at < seen.archived_until else "elsewhere"
    if due_at and due_at + GRACE > seen.at:
        return "lost" if failed_at and due_at > seen.retries_end_at + GRACE else "elsewhere"
    if due_at and seen.late_retry_due_at and seen.late_retry_due_at <= due_at + GRACE:
        return "queued"
    if not (in_surplus or _has_left(event, seen.lanes[event.vip])):
        return "queued"
    if seen.unrecorded_failures and not (event.confirmed_at or failed_at):
        return "elsewhere"
    return "lost"


def _has_left(event: Unfinished, lane: Lane) -> bool:
    """A lane is first in, first out."""
    if not lane.ready:
        return True
    if event.due_at:
        return event.due_at + GRACE < lane.passed_at
    if not event.confirmed_at:
        return event.published_at + GRACE < lane.passed_at
    passed_id = lane.passed_ids.get(event.published_at, event.id)
    return event.confirmed_at < lane.passed_at or event.id < passed_id
