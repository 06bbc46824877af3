"""Holds back less important work while a protected consumer is behind. Nothing is dropped."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import field_validator
from pydantic_settings import NoDecode

from fanline.postgres.database import Connection
from fanline.settings import EnvironmentSettings
from fanline.store.consumers import shed
from fanline.store.samples import Sample
from fanline.store.shedding import set_level

HOLD_SECONDS = 15
"""How long a level lasts if no monitor renews it."""
EFFECTS = (
    "nothing is held back",
    "consumers of low importance wait",
    "consumers of low and normal importance wait",
    "consumers of low and normal importance wait, and unverified authors are refused",
)
# A queue reports 0 while its leader is away, so a level ends only after this long below its mark.
_CALM_SECONDS = 4
_HELD_FROM_LEVEL = {"low": 1, "normal": 2}


class SheddingSettings(EnvironmentSettings):
    shed_thresholds: Annotated[tuple[int, ...], NoDecode] = (100_000, 500_000, 1_000_000)
    """The backlog at which each level begins."""

    @field_validator("shed_thresholds", mode="before")
    @classmethod
    def _rise(cls, written: object) -> object:
        if not isinstance(written, str):
            return written
        if written.strip().lower() == "off":
            return ()
        parts = [part.strip() for part in written.split(",")]
        if len(parts) < len(EFFECTS) and all(p.isdecimal() and len(p) < 16 for p in parts):
            thresholds = [int(part) for part in parts]
            if thresholds[0] > 0 and thresholds == sorted(set(thresholds)):
                return thresholds
        raise ValueError("Give up to three rising numbers, such as 100000,500000,1000000, or off.")


def next_level(level: int, backlog: int, thresholds: Sequence[int]) -> int:
    """A level begins at its threshold, and ends below half of it."""
    reached = sum(backlog >= threshold for threshold in thresholds)
    sustained = sum(2 * backlog >= threshold for threshold in thresholds)
    return max(reached, min(level, sustained))


def lasting_backlog(recent: list[Sample], protected: list[str]) -> int:
    """The protected consumer's largest backlog lately, and in at least its last two samples."""
    calm = [s for s in recent if (recent[-1].at - s.at).total_seconds() < _CALM_SECONDS]
    seen = [sample.consumers.get(name) for sample in (*calm, *recent[-2:]) for name in protected]
    return max((figures.backlog for figures in seen if figures), default=0)


async def hold(db: Connection, level: int, protected: list[str]) -> None:
    """Sets or renews the level, and releases the consumers that it no longer covers."""
    held = [importance for importance, lowest in _HELD_FROM_LEVEL.items() if level >= lowest]
    await set_level(db, level, HOLD_SECONDS)
    await shed(db, held, protected)
