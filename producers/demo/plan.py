"""The demo's input, and all that must follow from it. It asks no server."""

import math
import random
from array import array
from collections.abc import Callable, Iterable
from itertools import islice

from fanline.producers.demo.graph import Graph

CELEBRITY_FOLLOWERS = 50_000
"""From here on an author's posts are merged in when a timeline is read, and not stored in it."""
PAGE = 50
CHECKSUM_PRIME = 2**31 - 1
CHECKSUM_OFFSET = 1_234_567_891


def checksum(post_id: int) -> int:
    """Scrambles an id, so that the sum over a timeline tells which posts it holds."""
    return pow(post_id + CHECKSUM_OFFSET, 3, CHECKSUM_PRIME)


def text_of(post_id: int) -> str:
    return f"Post {post_id} of the demo"


class Tally(dict[int, tuple[int, int]]):
    """For each user, a number of posts and the sum of their checksums."""

    def add(self, user: int, count: int, checksums: int) -> None:
        before = self.get(user, (0, 0))
        self[user] = (before[0] + count, before[1] + checksums)


class Plan:
    """Posts have the ids 1 to `posts`. The first `bulk` go in batches, the rest over HTTP."""

    def __init__(self, graph: Graph, posts: int) -> None:
        chance, users = random.Random(2), list(graph)
        self.graph = graph
        self.follows = sum(map(len, graph.values()))
        self.posts = posts
        self.bulk = posts - min(100, posts // 10)
        self.duplicates = self.bulk // 100
        self._authors = array("q", (chance.choice(users) for _ in range(posts)))
        self.devices = frozenset(chance.sample(users, math.ceil(len(users) / 100)))

        # A flaky post or push fails once, and a doomed one until it is replayed. All are early
        # ones, so that their retries run beside the load and not after it.
        early = chance.sample(range(1, min(self.bulk, 1000) + 1), min(self.bulk, 13))
        bulk = range(1, self.bulk + 1)
        pushes = list(islice(((p, u) for p in bulk for u in self.notified(self.author(p))), 22))
        self.doomed_posts, self.flaky_posts = early[:3], early[3:]
        self.doomed_pushes, self.flaky_pushes = pushes[:2], pushes[2:]
        self.dead_letters = len(self.doomed_posts) + len(self.doomed_pushes)
        self.readers = chance.sample(users, min(len(users), 20))

        self.pushes = self._spread(self.notified)
        self.all_pushes = sum(count for count, _ in self.pushes.values())
        late = self._authors[self.bulk :]
        self.bulk_pushes = self.all_pushes - sum(len(self.notified(author)) for author in late)

    def author(self, post_id: int) -> int:
        return self._authors[post_id - 1]

    def notified(self, author: int) -> list[int]:
        return sorted(self.devices.intersection(self.graph[author]))

    def timelines(self) -> Tally:
        stored = {u: each for u, each in self.graph.items() if len(each) < CELEBRITY_FOLLOWERS}
        return self._spread(lambda author: (author, *stored[author]) if author in stored else ())

    def author_counts(self) -> dict[int, tuple[int, int, int]]:
        """The posts, followers and pushes of each user who has any."""
        written, counts = self._written(), {}
        for user, followers in self.graph.items():
            if (posts := written.get(user, (0, 0))[0]) or followers:
                counts[user] = (posts, len(followers), posts * len(self.notified(user)))
        return counts

    def first_page(self, reader: int) -> list[int]:
        seen = {reader} | {user for user, followers in self.graph.items() if reader in followers}
        return list(islice((p for p in range(self.posts, 0, -1) if self.author(p) in seen), PAGE))

    def _written(self) -> Tally:
        written = Tally()
        for post_id, author in enumerate(self._authors, 1):
            written.add(author, 1, checksum(post_id))
        return written

    def _spread(self, audience: Callable[[int], Iterable[int]]) -> Tally:
        """What each user gets, if every author's posts go to that audience."""
        received = Tally()
        for author, posts in self._written().items():
            for user in audience(author):
                received.add(user, *posts)
        return received
