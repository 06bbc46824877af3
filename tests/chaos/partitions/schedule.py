"""Which faults strike together, when and for how long. A seed fixes all of it."""

from collections import Counter
from random import Random
from typing import NamedTuple

from tests.chaos.partitions.faults import Fault

LONG_SECONDS = 75
"""Longer than the minute within which any trouble must show."""
_ALONE_EVERY = 25
_SIZES = (5, 10, 11, 11, 11, 11)
_SHORT_SECONDS = (6, 9, 15, 25)
_SPREAD_SECONDS = 4


class Strike(NamedTuple):
    fault: Fault
    after: float
    seconds: float
    seed: int


def rounds(faults, count, seed, long_share):
    """A few strike alone at first, and ten seeds in a row give each fault such a turn."""
    random, alone = Random(f"faults {seed}"), count // _ALONE_EVERY
    found = [
        _timed([faults[(seed * alone + n) % len(faults)]], random, long_share >= 1)
        for n in range(alone)
    ]
    deck, count = [], count - alone
    while count:
        is_long, size = random.random() < long_share, min(random.choice(_SIZES), count)
        # Only such a round can show that work goes on while servers are missing.
        only_bearable = is_long and random.random() < 0.5
        if chosen := _deal(deck, faults, size, random, only_bearable):
            found.append(_timed(chosen, random, is_long))
            count -= len(chosen)
    return found


def _deal(deck, faults, size, random, only_bearable):
    """From shuffled decks, so that each fault comes before any of its target comes again."""
    chosen, targets = [], Counter()
    for _ in range(3):
        for fault in [each for each in deck if each.is_bearable or not only_bearable]:
            if len(chosen) < size and targets[fault.target] < fault.most:
                deck.remove(fault)
                chosen.append(fault)
                targets[fault.target] += 1
        dealt = {fault.target for fault in deck}
        deck += [each for each in random.sample(faults, len(faults)) if each.target not in dealt]
    return chosen


def _timed(faults, random, is_long):
    longest = random.choice(_SHORT_SECONDS)
    return [
        Strike(
            fault,
            random.uniform(1, _SPREAD_SECONDS),
            LONG_SECONDS if is_long else random.uniform(longest / 3, longest),
            random.getrandbits(32),
        )
        for fault in faults
    ]
