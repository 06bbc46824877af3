"""How many workers a consumer should have. No I/O and no clock of its own."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from fanline.settings import EnvironmentSettings, Seconds

LOW_READINGS = 3
"""Just after a restart, a queue with a million messages can report none."""
Workers = Annotated[int, Field(ge=1, le=1000)]


class AutoscaleSettings(EnvironmentSettings):
    min_workers: Workers = 1
    max_workers: Workers | None = None
    """By default the usable cores."""
    events_per_worker: Annotated[int, Field(ge=1)] = 10_000
    scale_in_after: Seconds = 30

    @model_validator(mode="after")
    def _floor_is_under_cap(self) -> Self:
        if self.max_workers and self.min_workers > self.max_workers:
            raise ValueError("FANLINE_MIN_WORKERS is above FANLINE_MAX_WORKERS. Change either.")
        return self


class Rule:
    """Scales one consumer out at once, and in only after an unbroken run of low readings."""

    def __init__(self, tuning: AutoscaleSettings) -> None:
        self._tuning = tuning
        self._low_readings: list[tuple[float, int]] = []

    def decide(
        self, workers: int, depth: int | None, cap: int, blocked: str = "", now: float = 0
    ) -> tuple[int, str]:
        """How many there should be, and why. `blocked` says why more would get nothing done."""
        floor, patience = self._tuning.min_workers, self._tuning.scale_in_after
        low, self._low_readings = self._low_readings, []
        if depth is None:
            return max(workers, floor), "depth unknown"
        by_depth = max(1, depth // self._tuning.events_per_worker)
        wanted = max(floor, min(by_depth, cap))
        reason = "at the floor" if by_depth < wanted else "at the cap"
        if by_depth == wanted:
            reason = "by depth"
        if wanted > workers and blocked:
            # The floor stands, since it takes a worker to probe a breaker or to notice a resume.
            return max(workers, floor), blocked
        if wanted >= workers:
            return wanted, reason
        low.append((now, wanted))
        if len(low) >= LOW_READINGS and now - low[0][0] >= patience:
            return max(count for _, count in low), reason
        self._low_readings = low
        return workers, f"{wanted} would do, if it lasts {patience:g} s"
