"""A follow graph in flat arrays: a follow takes 4 bytes, where a set of pairs would take 150."""

import random
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from pathlib import Path

from fanline.errors import UsageError
from fanline.producers.imports import follow_pairs

MAX_ROWS = 5_000_000
MAX_USERS = 500_000


class Graph:
    """Users are numbered from 0 in the order of their ids. Only `ids` holds the ids themselves."""

    def __init__(self, pairs: Iterable[tuple[int, int]]) -> None:
        """From `(follower, followee)` pairs of ids, which may repeat."""
        self.ids, followers, followees = _numbered(pairs)
        sizes = array("I", [0]) * len(self.ids)
        for followee in followees:
            sizes[followee] += 1
        # A user's followers lie in `_followers` from `_starts[user]` up to `_ends[user]`.
        self._starts = array("I", accumulate(sizes, initial=0))
        self._ends = self._starts[:-1]
        self._followers = array("I", [0]) * len(followers)
        for follower, followee in zip(followers, followees, strict=True):
            self._followers[self._ends[followee]] = follower
            self._ends[followee] += 1
        for user in range(len(self.ids)):  # Dropping the repeats leaves a gap after each run.
            start, distinct = self._starts[user], array("I", sorted(set(self.followers(user))))
            self._ends[user] = start + len(distinct)
            self._followers[start : self._ends[user]] = distinct
        self.users = len(self.ids)
        self.follows = sum(self._ends) - sum(self._starts[:-1])

    def followers(self, user: int) -> Sequence[int]:
        return self._followers[self._starts[user] : self._ends[user]]

    def find(self, user_id: int) -> int | None:
        user = bisect_left(self.ids, user_id)
        return user if user < self.users and self.ids[user] == user_id else None

    def write(self, file: Path) -> None:
        with file.open("w") as edges:
            for user, user_id in enumerate(self.ids):
                edges.writelines(f"{self.ids[other]} {user_id}\n" for other in self.followers(user))


def check_file(file: Path) -> None:
    """Reads up to the first follow."""
    if str(file) == "-" or (file.exists() and not file.is_file()):
        raise UsageError(f"--graph {file} is no plain file, and the demo reads it twice. Pass one.")
    if next(follow_pairs(file), None) is None:
        raise UsageError(f"{file} holds no follow. Give two ids on each line, the follower first.")


def power_law_pairs(users: int = 10_000, follows_each: int = 10) -> Iterator[tuple[int, int]]:
    """Always the same graph, in which a few users have thousands of followers and most a few."""
    chance, ids = random.Random(1), range(1, users + 1)
    fame = list(accumulate(rank**-0.8 for rank in ids))
    for follower in ids:
        for followee in chance.choices(ids, cum_weights=fame, k=follows_each):
            if followee != follower:
                yield follower, followee


def _numbered(pairs: Iterable[tuple[int, int]]) -> tuple["array[int]", "array[int]", "array[int]"]:
    """The sorted ids, and the two ends of each pair as places in them."""
    met: dict[int, int] = {}
    followers, followees = array("I"), array("I")
    for follower, followee in pairs:
        followers.append(met.setdefault(follower, len(met)))
        followees.append(met.setdefault(followee, len(met)))
        if len(followers) > MAX_ROWS or len(met) > MAX_USERS:
            raise UsageError(
                f"The demo takes a graph of up to {MAX_ROWS:,} follows among {MAX_USERS:,} users, "
                "and this one is larger. Pass a part of it, or load it into servers of your own "
                "with `fanline import follows`."
            )
    ids = array("q", sorted(met))
    places = array("I", (bisect_left(ids, user_id) for user_id in met))
    for ends in (followers, followees):
        for row, user in enumerate(ends):
            ends[row] = places[user]
    return ids, followers, followees
