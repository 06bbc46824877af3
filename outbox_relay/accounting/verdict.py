"""Decides where an unfinished event is, from what the broker and the workers showed. No I/O."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Literal, NamedTuple

NEVER = datetime.fromtimestamp(0, UTC)
GRACE = timedelta(seconds=5)
"""How late the broker may be with a retry, or an archiver with a death."""

Verdict = Literal["queued", "elsewhere", "lost"]
"""It may be in its lane; it is in a worker's hands or another queue; it is nowhere."""


class Position(NamedTuple):
    """The key of a row in the event log."""

    published_at: datetime
    id: int


class Candidate(NamedTuple):
    """An event that a consumer is owed, and that no row shows to be finished or held."""

    event_id: str
    vip: bool
    published_at: datetime
    id: int
    confirmed_at: datetime | None
    """None if it was published before failures were recorded."""
    due_at: datetime | None = None
    """From its row in `expected`, as is `journey`."""
    journey: str | None = None
    failed_at: datetime | None = None
    died: bool = False

    @property
    def position(self) -> Position:
        return Position(self.published_at, self.id)


@dataclass(frozen=True)
class Lane:
    ready: int
    passed_at: datetime = NEVER
    """Every message that entered the lane before this time has left it."""
    passed_ids: Mapping[datetime, int] = field(default_factory=dict)
    """For a relay's pass, by its `published_at`, the highest id that has left the lane."""


@dataclass(frozen=True)
class Look:
    """What one consumer's queues and workers showed at one roll call."""

    at: datetime
    logged_until: datetime
    """Every pass that began by this time had ended before the roll call."""
    lanes: Mapping[bool, Lane]
    """By whether it is the vip one."""
    in_hand: frozenset[str] = frozenset()
    retries_end_at: datetime = NEVER
    """No message in a retry queue is due later than this."""
    late_retry_due_at: datetime | None = None
    """The earliest due time among the retries that have just arrived late."""
    archived_until: datetime = NEVER
    """No death from before this time is still in the dead-letter queue."""
    unrecorded_failures: bool = False
    """Whether a queue may hold retries or deaths from before failures were recorded."""


def judge(
    candidates: Iterable[Candidate], looks: Sequence[Look], surplus: int = 0
) -> dict[Verdict, list[Candidate]]:
    """An event is lost only if all the looks agree, since no look is of one instant.

    `surplus` is by how many the candidates that nobody holds outnumber their lane's messages. A
    lane loses from its head, so that many of the oldest have left it.
    """
    judged: dict[Verdict, list[Candidate]] = {"queued": [], "elsewhere": [], "lost": []}
    for candidate in candidates:
        verdicts = {verdict_of(candidate, look, crowded_out=surplus > 0) for look in looks}
        if not any(candidate.event_id in look.in_hand for look in looks):
            surplus -= 1
        if verdicts == {"lost"}:
            judged["lost"].append(candidate)
        else:
            judged["elsewhere" if "elsewhere" in verdicts else "queued"].append(candidate)
    return judged


def verdict_of(candidate: Candidate, look: Look, *, crowded_out: bool = False) -> Verdict:
    if candidate.event_id in look.in_hand:
        return "elsewhere"
    if candidate.published_at > look.logged_until:
        return "queued"
    due_at, failed_at = candidate.due_at, candidate.failed_at
    if failed_at and failed_at >= look.at:
        return "elsewhere"
    if failed_at and candidate.died:
        return "lost" if failed_at < look.archived_until else "elsewhere"
    if due_at and due_at + GRACE > look.at:
        return "lost" if failed_at and due_at > look.retries_end_at + GRACE else "elsewhere"
    if due_at and look.late_retry_due_at and look.late_retry_due_at <= due_at + GRACE:
        return "queued"
    if not (crowded_out or _has_left(candidate, look.lanes[candidate.vip])):
        return "queued"
    if look.unrecorded_failures and not (candidate.confirmed_at or failed_at):
        return "elsewhere"
    return "lost"


def _has_left(candidate: Candidate, lane: Lane) -> bool:
    """A lane is first in, first out."""
    if not lane.ready:
        return True
    if candidate.due_at:
        return candidate.due_at + GRACE < lane.passed_at
    if not candidate.confirmed_at:
        return candidate.published_at + GRACE < lane.passed_at
    passed_id = lane.passed_ids.get(candidate.published_at, candidate.id)
    return candidate.confirmed_at < lane.passed_at or candidate.id < passed_id
