"""Splits a failed batch, in its order, so that the bad event soon stands alone."""

from collections.abc import Sequence
from traceback import walk_tb
from typing import TypeVar

from fanline.event import Event

Item = TypeVar("Item")


def culprit_among(events: Sequence[Event], error: BaseException) -> int | None:
    """The position of the one event that the handler held in a variable when it raised.

    It is only a guess, which saves transactions. An event is blamed only when it fails alone.
    """
    positions = {id(event): position for position, event in enumerate(events)}
    # Past any attribute hook of the error's class.
    frames = walk_tb(BaseException.__getattribute__(error, "__traceback__"))
    for frame, _ in reversed(list(frames)):
        held = positions.keys() & map(id, frame.f_locals.values())
        if len(held) == 1:
            return positions[held.pop()]
    return None


def split(batch: list[Item], culprit: int | None = None) -> list[tuple[list[Item], bool]]:
    """The parts, and for each whether its failure is worth a guess.

    If the events before the culprit fail, the guess was wrong, and halving is the shorter way.
    """
    if culprit is None:
        parts = [(half, False) for half in _halves(batch)]
    else:
        parts = [(batch[:culprit], False), ([batch[culprit]], False)]
        parts += [(half, True) for half in _halves(batch[culprit + 1 :])]
    return [(part, guess) for part, guess in parts if part]


def _halves(batch: list[Item]) -> tuple[list[Item], list[Item]]:
    return batch[: len(batch) // 2], batch[len(batch) // 2 :]
