"""The demo's follow graph, from a file or generated."""

import random
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from pathlib import Path

from fanline.errors import UsageError
from fanline.producers.imports import follow_pairs

MAX_ROWS = 5_000_000
MAX_USERS = 500_000

Graph = dict[int, Sequence[int]]
"""Every user's followers, in the order of the users' ids."""


def graph_of(pairs: Iterable[tuple[int, int]]) -> Graph:
    """In arrays, where a follow takes 8 bytes. In a set of pairs it would take 150."""
    followers: dict[int, array[int]] = {}
    for rows, (follower, followee) in enumerate(pairs, 1):
        followers.setdefault(followee, array("q")).append(follower)
        followers.setdefault(follower, array("q"))
        if rows > MAX_ROWS or len(followers) > MAX_USERS:
            raise UsageError(
                f"The demo takes a graph of up to {MAX_ROWS:,} follows among {MAX_USERS:,} users, "
                "and this one is larger. Pass a part of it, or load it into servers of your own "
                "with `fanline import follows`."
            )
    return {user: array("q", list(set(followers.pop(user)))) for user in sorted(followers)}


def read_graph(file: Path) -> Graph:
    if str(file) == "-" or (file.exists() and not file.is_file()):
        raise UsageError(f"--graph {file} is no plain file, and the demo reads it twice. Pass one.")
    if not (graph := graph_of(follow_pairs(file))):
        raise UsageError(f"{file} holds no follow. Give two ids on each line, the follower first.")
    return graph


def power_law_pairs(users: int = 10_000, follows_each: int = 10) -> Iterator[tuple[int, int]]:
    """Always the same graph, in which a few users have thousands of followers and most a few."""
    chance, ids = random.Random(1), range(1, users + 1)
    fame = list(accumulate(rank**-0.8 for rank in ids))
    for follower in ids:
        for followee in chance.choices(ids, cum_weights=fame, k=follows_each):
            if followee != follower:
                yield follower, followee
