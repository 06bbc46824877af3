"""Tells a handler's outage from its events' own faults. It does no I/O; the heartbeat shares it.

The evidence is a run of different events that failed for the first time, with no success since
their calls began. It does not age, so it is the same at any rate of traffic.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Literal

import msgspec
from msgspec.structs import replace

from fanline.outcome import Others
from fanline.retry_state import RetryState

Position = Literal["closed", "open", "half-open"]

RUN_THAT_OPENS = 5
_FIRST_PAUSE_SECONDS = 2
_LONGEST_PAUSE_SECONDS = 10
_MOST_DOUBLINGS = 9
_MOST_UNCONFIRMED = 1000


class Opening(msgspec.Struct, frozen=True, order=True):
    since: float
    probes: int
    """Failed rounds of them."""
    until: float
    error: str


class BreakerState(msgspec.Struct, frozen=True, omit_defaults=True):
    """What all workers know. Times are seconds since the epoch, on PostgreSQL's clock."""

    succeeded_at: float = 0
    last_outage: tuple[float, float] = (0, 0)
    """The successes that ended, and that came before, the last run of several events."""
    closed_at: float = 0
    """When it was last closed without a success: by hand, or by probes that found no outage."""
    run: dict[str, float] = {}
    """The latest events of the run, and when their calls began."""
    error: str = ""
    opening: Opening | None = None

    def merged(self, other: "BreakerState") -> "BreakerState":
        """The same in any order and however often, so workers need no lock to agree."""
        before, succeeded_at = sorted([self.succeeded_at, other.succeeded_at])
        closed_at = max(self.closed_at, other.closed_at)
        failures = sorted((at, id_) for each in (self, other) for id_, at in each.run.items())
        run = {id_: at for at, id_ in failures if at > succeeded_at}
        ended = len({id_ for _, id_ in failures} - run.keys()) > 1
        opening = max(filter(None, (self.opening, other.opening)), default=None)
        return BreakerState(
            succeeded_at,
            max(self.last_outage, other.last_outage, (succeeded_at, before) if ended else (0, 0)),
            closed_at,
            dict(list(run.items())[-RUN_THAT_OPENS:]),
            max((max(s.run.values(), default=0), s.error) for s in (self, other))[1] if run else "",
            opening if opening and opening.since > max(succeeded_at, closed_at) else None,
        )


class Breaker:
    def __init__(self, clock: Callable[[], float], on_change: Callable[[], None]) -> None:
        """`on_change` is called when there is something that the other workers should know soon."""
        self.state = BreakerState()
        self.closed = asyncio.Event()
        self.closed.set()
        self._clock = clock
        self._on_change = on_change
        self._batches: dict[object, float] = {}
        """Those that are running, and since when. The oldest comes first."""
        self._witnesses = 0
        """How many of them have events that have not failed yet."""
        self._unconfirmed: deque[tuple[float, BreakerState]] = deque()
        """First failures that a call which ran beside them may still speak for, by their time."""
        self._outage_met_at = self._fault_met_at = self._batch_failed_at = 0.0

    @property
    def position(self) -> Position:
        if self.state.opening is None:
            return "closed"
        return "open" if self.seconds_to_probe else "half-open"

    @property
    def seconds_to_probe(self) -> float:
        return max(self.state.opening.until - self._clock(), 0) if self.state.opening else 0

    @property
    def probe_width(self) -> int:
        """How many events the next round tries. It widens, so it gets past any run of bad ones."""
        return 1 << min(self.state.opening.probes if self.state.opening else 0, _MOST_DOUBLINGS)

    @property
    def is_idle(self) -> bool:
        return not self._batches

    @contextmanager
    def batch(self, *, has_untried: bool = True) -> Iterator[float]:
        """Around the calls for events that were taken together. Gives the time that they began."""
        token = object()
        self._batches[token] = began = self._clock()
        self._witnesses += has_untried
        try:
            yield began
        finally:
            self._witnesses -= has_untried
            del self._batches[token]
            oldest = next(iter(self._batches.values()), None)
            while self._unconfirmed and (oldest is None or self._unconfirmed[0][0] < oldest):
                self.adopt(self._unconfirmed.popleft()[1])

    def succeeded(self) -> None:
        self._unconfirmed.clear()
        if self.state.run or self.state.opening:
            self.adopt(BreakerState(succeeded_at=self._clock()))
        else:
            self.state = replace(self.state, succeeded_at=self._clock())

    def met_outage(self, error: str, first_failures: dict[str, float]) -> None:
        """A call failed as it would in an outage. The argument has when each event's call began."""
        self._outage_met_at = self._clock()
        run = {id_: at for id_, at in first_failures.items() if at > self.state.succeeded_at}
        if run and len(self._unconfirmed) < _MOST_UNCONFIRMED:
            self._unconfirmed.append((self._outage_met_at, BreakerState(run=run, error=error)))

    def batch_met_outage(self) -> None:
        """A call for several events failed so. It is evidence until they have run apart."""
        self._outage_met_at = self._batch_failed_at = self._clock()

    def withdraw(self, event_ids: Collection[str]) -> None:
        """Their batch is not over: the rest of it will run later, and be the evidence."""
        kept = [each for each in self._unconfirmed if each[1].run.keys().isdisjoint(event_ids)]
        self._unconfirmed.clear()
        self._unconfirmed.extend(kept)

    def met_fault(self) -> None:
        """A call failed in a way that is the event's own."""
        self._fault_met_at = self._clock()

    def probed(self) -> None:
        """Ends a round of probes. If none of them reached the handler, it stays half-open."""
        opening, now = self.state.opening, self._clock()
        if opening is None or opening.until > now:
            return
        if self._outage_met_at >= opening.until:
            pause = min(_FIRST_PAUSE_SECONDS + opening.probes + 1, _LONGEST_PAUSE_SECONDS)
            again = Opening(opening.since, opening.probes + 1, now + pause, self.state.error)
            self.adopt(BreakerState(opening=again))
        elif self._fault_met_at >= opening.until:
            self.adopt(BreakerState(closed_at=now))

    def others(self, event_id: str, retry: RetryState, began: float) -> Others:
        """For an event whose call, begun at that time, has just failed."""
        state = self.state
        if state.opening:
            return "outage"
        ended_at, began_after = state.last_outage
        if began < ended_at and began_after <= (retry.failed_at or began):
            return "failing"  # Its call was made before the other side came back.
        if retry.failed_at and state.succeeded_at > retry.failed_at:
            return "fine"
        runs = [state.run, *(each.run for _, each in islice(self._unconfirmed, 2))]
        if any(run.keys() - {event_id} for run in runs):
            return "failing"
        # A call that hangs says nothing until its time limit, and a batch not until it is apart.
        answered_at = max(state.succeeded_at, self._fault_met_at)
        unanswered = retry.failed_at is not None and answered_at < retry.failed_at
        is_awaited = unanswered and self._witnesses
        return "failing" if is_awaited or self._batch_failed_at > answered_at else "fine"

    def has_recovered_since(self, moment: float | None) -> bool:
        return moment is not None and moment < self.state.last_outage[0]

    def adopt(self, other: BreakerState) -> None:
        before, state = self.state, self.state.merged(other)
        is_long = len(state.run) >= RUN_THAT_OPENS and max(state.run.values()) > state.closed_at
        if is_long and state.opening is None:
            now = self._clock()
            state = replace(state, opening=Opening(now, 0, now + _FIRST_PAUSE_SECONDS, state.error))
        self.state = state
        (self.closed.clear if state.opening else self.closed.set)()
        if state.opening != before.opening:
            self._on_change()
