from collections.abc import Mapping
from dataclasses import dataclass, field

STOLEN = "stolen"
"""The time for which a virtual machine had work and its host ran something else."""
_MOST_STOLEN = 0.05


@dataclass(frozen=True)
class Measured:
    figures: Mapping[str, float]
    """By the name of their row in the table."""
    cpu_per_thousand: Mapping[str, float] = field(default_factory=dict)
    """CPU seconds for 1,000 events, by process and by server, and those `STOLEN`."""
    megabytes: Mapping[str, float] = field(default_factory=dict)
    bytes_each: Mapping[str, float] = field(default_factory=dict)
    """Written and kept for one event."""

    @property
    def stolen_share(self) -> float:
        return self.cpu_per_thousand.get(STOLEN, 0) / (sum(self.cpu_per_thousand.values()) or 1)

    @property
    def disturbed(self) -> bool:
        return self.stolen_share > _MOST_STOLEN

    def __str__(self) -> str:
        cpu = [(name, round(1000 * each)) for name, each in self.cpu_per_thousand.items()]
        spent = ", ".join(f"{name} {microseconds}" for name, microseconds in cpu if microseconds)
        figures = " and ".join(map(rounded, self.figures.values()))
        return f"{figures} (CPU µs each: {spent})" if spent else figures


def per_thousand(cpu_seconds: Mapping[str, float], events: int) -> dict[str, float]:
    return {name: seconds * 1000 / events for name, seconds in cpu_seconds.items()}


def rounded(figure: float) -> str:
    return f"{figure:,.{0 if figure >= 100 else 1 if figure >= 2 else 2}f}"
