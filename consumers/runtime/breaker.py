"""A worker's view of its consumer's breaker. It does no I/O; the heartbeat shares it."""

import time
from collections import deque
from collections.abc import Callable
from typing import Literal

from fanline.errors import TimeLimitExceeded
from fanline.journey import summary
from fanline.outcome import is_outage

State = Literal["closed", "open", "half-open"]
Verdict = Literal["open", "reopen", "close"]

WINDOW_EVENTS = 100
WINDOW_SECONDS = 30
MIN_OUTAGES = 5
"""Different events, so that one event that keeps failing cannot stop all the others."""


class Breaker:
    def __init__(
        self, on_verdict: Callable[[], None], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.state: State = "closed"
        self.verdict: Verdict | None = None
        """A change that was made here and is not stored yet."""
        self.error = ""
        self._on_verdict = on_verdict
        self._clock = clock
        # When, and which event met an outage; None stands for one that did not.
        self._window: deque[tuple[float, str | None]] = deque(maxlen=WINDOW_EVENTS)
        self._others = (0, 0)

    def succeeded(self, events: int = 1) -> None:
        if self.state == "half-open":
            self._decide("close", "closed")
        self._window.extend([(self._clock(), None)] * min(events, WINDOW_EVENTS))

    def failed(self, event_id: str, error: BaseException) -> None:
        probing = self.state == "half-open"
        if is_outage(error) or (probing and isinstance(error, TimeLimitExceeded)):
            self.error = summary(error)
            self._window.append((self._clock(), event_id))
            if probing:
                self._decide("reopen", "open")
            self._open_if_due()
        elif not isinstance(error, TimeLimitExceeded):
            self.succeeded()  # The event is at fault; what the handler needs has answered.

    def counts(self) -> tuple[int, int]:
        """This worker's successes and outages in the window."""
        since = self._clock() - WINDOW_SECONDS
        recent = [event_id for at, event_id in self._window if at >= since]
        return recent.count(None), len(set(recent) - {None})

    def adopt(self, stored: State, others: tuple[int, int]) -> None:
        """Takes over the shared state, and the other workers' counts."""
        if self.verdict is None:
            if stored != "closed":
                self._window.clear()
            self.state, self._others = stored, others
            self._open_if_due()

    def _open_if_due(self) -> None:
        if self.state == "closed":
            successes, outages = self.counts()
            if outages and outages + self._others[1] >= max(
                MIN_OUTAGES, successes + self._others[0]
            ):
                self._decide("open", "open")

    def _decide(self, verdict: Verdict, state: State) -> None:
        self.verdict, self.state = verdict, state
        self._window.clear()
        self._others = (0, 0)
        self._on_verdict()
