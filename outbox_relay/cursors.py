"""Where the relay begins to look in the outbox, so that it rarely walks rows it has published.

An old snapshot keeps those rows in the index. But a transaction can commit a row behind a cursor,
so a sweep from the start is made as often as its cost allows: with few dead rows, on nearly every
pass. Where that is too rare, short sweeps in between find what has committed a little late.
"""

import asyncio
import time
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta

from fanline.outbox_relay.refusals import Route
from fanline.postgres.arrays import array_literal

_START = datetime.min.replace(tzinfo=UTC)
# The share of the relay's time that sweeps may take, and slow ones from the start.
_SWEEP_SHARE, _SLOW_SWEEP_SHARE = 0.1, 0.05
_LONGEST_SWEEP_GAP, _LONGEST_WHOLE_SWEEP_GAP = 1.5, 30
_SHORT_SWEEP = timedelta(seconds=15)


class Cursors:
    """A sweep also tries again the rows that the broker refused, which keep their place."""

    def __init__(self) -> None:
        self.at = {True: _START, False: _START}
        """By lane, the `available_at` of the row that was claimed last."""
        self.turn = asyncio.Lock()
        """A pass has it from its claim to its confirms, so that passes publish in order."""
        self.next_sweep = 0.0
        self.skipped_until: dict[Route, float] = {}
        self._next_whole_sweep = 0.0
        self._began, self._is_whole = 0.0, False

    def begin_sweep(self) -> dict[str, object]:
        """Returns where it starts, as `marks` does."""
        now = self._began = time.monotonic()
        self._is_whole = now >= self._next_whole_sweep
        self.skipped_until = {route: end for route, end in self.skipped_until.items() if end > now}
        if self._is_whole:
            if self._next_whole_sweep:  # It is too rare to pass any rows over.
                self.skipped_until, self._next_whole_sweep = {}, 0
            return _as_marks(dict.fromkeys(self.at, _START))
        earliest = _START + _SHORT_SWEEP
        return _as_marks({vip: max(at, earliest) - _SHORT_SWEEP for vip, at in self.at.items()})

    def end_sweep(self) -> None:
        now = time.monotonic()
        seconds = now - self._began
        self.next_sweep = now + min(seconds / _SWEEP_SHARE, _LONGEST_SWEEP_GAP)
        if self._is_whole and seconds / _SWEEP_SHARE > _LONGEST_SWEEP_GAP:
            gap = min(seconds / _SLOW_SWEEP_SHARE, _LONGEST_WHOLE_SWEEP_GAP)
            self._next_whole_sweep = now + gap

    def repeat_sweep(self, *, whole: bool = False) -> None:
        """The next pass makes the last one again, or with `whole` one from the start."""
        self.next_sweep = 0
        if whole or self._is_whole:
            self._next_whole_sweep = 0

    def marks(self) -> dict[str, object]:
        """The statements' `vip_mark` and `mark`."""
        return _as_marks(self.at)

    def skipped(self) -> dict[str, object]:
        def targets(vip: bool) -> str:
            return array_literal([to.target or "" for to in self.skipped_until if to.vip == vip])

        return {"vip_skipped": targets(True), "skipped": targets(False)}


def _as_marks(times: Mapping[bool, datetime]) -> dict[str, object]:
    return {"vip_mark": times[True], "mark": times[False]}
