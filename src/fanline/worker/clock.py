"""PostgreSQL's time, which is the one clock that all workers share."""

import time

_PROMPT_SECONDS = 0.25


class Clock:
    def __init__(self) -> None:
        self._offset = time.time() - time.monotonic()
        self._uncertainty = float("inf")

    def __call__(self) -> float:
        return time.monotonic() + self._offset

    def at(self, monotonic: float) -> float:
        return monotonic + self._offset

    def set(self, told: float, asked: float) -> None:
        """`asked` is the monotonic time of the question. A slow answer says little."""
        now = time.monotonic()
        if now - asked < max(self._uncertainty, _PROMPT_SECONDS):
            self._offset, self._uncertainty = told - now, now - asked
