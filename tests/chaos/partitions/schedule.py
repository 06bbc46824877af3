"""Which faults strike together, when and for how long. A seed fixes all of it."""

from collections import Counter
from random import Random
from typing import NamedTuple

from tests.chaos.partitions.faults import Fault

LONG_SECONDS = 75
"""Longer than the minute within which any trouble must show."""
_SIZES = (1, 3, 6, 8, 9, 10)
_SPREAD_SECONDS = 4


class Strike(NamedTuple):
    fault: Fault
    after: float
    seconds: float
    seed: int


def rounds(faults, count, seed, long_share):
    """They are dealt from shuffled decks, so each comes before any of its target comes again."""
    random, deck, found = Random(f"faults {seed}"), [], []
    while count:
        size, chosen, targets = min(random.choice(_SIZES), count), [], Counter()
        for _ in range(3):
            for fault in list(deck):
                if len(chosen) < size and targets[fault.target] < fault.most:
                    deck.remove(fault)
                    chosen.append(fault)
                    targets[fault.target] += 1
            dealt = {fault.target for fault in deck}
            deck += [
                each for each in random.sample(faults, len(faults)) if each.target not in dealt
            ]
        is_long, longest = random.random() < long_share, random.choice([6, 12, 25, 40])
        found.append(
            [
                Strike(
                    fault,
                    random.uniform(0, _SPREAD_SECONDS),
                    LONG_SECONDS if is_long else random.uniform(longest / 3, longest),
                    random.getrandbits(32),
                )
                for fault in chosen
            ]
        )
        count -= len(chosen)
    return found
