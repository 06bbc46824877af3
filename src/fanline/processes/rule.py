"""How many workers a consumer should have. No I/O and no clock of its own."""

from dataclasses import dataclass

LOW_READINGS = 3
"""Just after a restart, a queue with a million messages can report none."""


@dataclass(frozen=True)
class Limits:
    events_per_worker: int = 10_000
    floor: int = 1
    cap: int = 1
    """It gives way to the floor."""
    scale_in_after: float = 30


@dataclass(frozen=True)
class Reading:
    depth: int | None
    """Its backlog, and the events in its workers' hands. None if the broker does not say."""
    held: str = ""
    """Why more workers would get nothing done, such as "paused"."""
    retired: bool = False


@dataclass(frozen=True)
class Lull:
    """An unbroken run of readings that all wanted fewer workers than there are."""

    since: float
    readings: int
    most_wanted: int


@dataclass(frozen=True)
class Decision:
    workers: int
    reason: str
    lull: Lull | None = None
    """Pass it to the next call."""


def decide(
    workers: int, reading: Reading, limits: Limits, lull: Lull | None = None, now: float = 0
) -> Decision:
    """Scales out at once, and in only after a whole lull, to the most that it wanted."""
    if reading.retired:
        return Decision(0, "retired")
    if reading.depth is None:
        return Decision(max(workers, limits.floor), "depth unknown")

    by_depth = max(1, reading.depth // limits.events_per_worker)
    wanted = max(limits.floor, min(by_depth, limits.cap))
    reason = "by depth" if wanted == by_depth else "at the cap"
    if by_depth < wanted:
        reason = "at the floor"
    if wanted > workers and reading.held:
        # The floor stands, since it takes a worker to probe a breaker or to notice a resume.
        return Decision(max(workers, limits.floor), reading.held)
    if wanted >= workers:
        return Decision(wanted, reason)

    lull = lull or Lull(now, 0, wanted)
    lull = Lull(lull.since, lull.readings + 1, max(lull.most_wanted, wanted))
    if lull.readings >= LOW_READINGS and now - lull.since >= limits.scale_in_after:
        return Decision(lull.most_wanted, reason)
    return Decision(workers, f"{wanted} would do, if it lasts {limits.scale_in_after:g} s", lull)
