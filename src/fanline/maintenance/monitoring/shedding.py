"""Holds back less important work while the timeline is behind. Nothing is dropped."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import field_validator
from pydantic_settings import NoDecode

from fanline.postgres.database import Connection
from fanline.settings import EnvironmentSettings

PROTECTED = "timeline"
HOLD_SECONDS = 15
"""How long a level lasts if no monitor renews it."""
EFFECTS = (
    "nothing is held back",
    "consumers of low importance wait",
    "consumers of low and normal importance wait",
    "consumers of low and normal importance wait, and unverified authors are refused",
)
_HELD_FROM_LEVEL = {"low": 1, "normal": 2}

_LEVEL = "SELECT fanline.shedding_level()"
_SET_LEVEL = "UPDATE fanline.shedding SET level = %s, until = now() + %s * interval '1 second'"
_HOLD_CONSUMERS = """
    UPDATE fanline.consumers
    SET shed_until = (SELECT until FROM fanline.shedding WHERE importance = ANY(%(held)s))
    WHERE name <> %(protected)s AND (importance = ANY(%(held)s) OR shed_until IS NOT NULL)
"""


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


async def current_level(db: Connection) -> int:
    [(level,)] = await (await db.execute(_LEVEL)).fetchall()
    return int(level)


async def hold(db: Connection, level: int) -> None:
    """Sets or renews the level, and releases the consumers that it no longer covers."""
    held = [importance for importance, lowest in _HELD_FROM_LEVEL.items() if level >= lowest]
    async with db.transaction():
        await db.execute(_SET_LEVEL, [level, HOLD_SECONDS])
        await db.execute(_HOLD_CONSUMERS, {"held": held, "protected": PROTECTED})
