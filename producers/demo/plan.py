"""The demo's input, and all that must follow from it. It asks no server."""

import math
import random
from array import array
from collections.abc import Iterator
from itertools import islice

from fanline.producers.demo.graph import Graph

CELEBRITY_FOLLOWERS = 50_000
"""From here on an author's posts are merged in when a timeline is read, and not stored in it."""
PAGE = 50
MARK_PRIME = 2**31 - 1
MARK_OFFSET = 1_234_567_891

_USERS_PER_DEVICE = 100
_HTTP_POSTS = 100
_POSTS_PER_DUPLICATE = 100
_READERS = 20


def mark(post_id: int) -> int:
    """Scrambles an id, so that the sum of a timeline's marks tells which posts it holds."""
    return pow(post_id + MARK_OFFSET, 3, MARK_PRIME)


def text_of(post_id: int) -> str:
    return f"Post {post_id} of the demo"


class Tally:
    """A count of posts and the sum of their marks, for each user."""

    def __init__(self, users: int) -> None:
        self.counts = array("I", [0]) * users
        self.marks = array("q", [0]) * users

    def add(self, user: int, count: int, marks: int) -> None:
        self.counts[user] += count
        self.marks[user] += marks

    def of(self, user: int) -> tuple[int, int]:
        return self.counts[user], self.marks[user]


class Plan:
    """Posts have the ids 1 to `posts`. The first `bulk` go in batches, the rest over HTTP."""

    def __init__(self, graph: Graph, posts: int) -> None:
        chance, users = random.Random(2), range(graph.users)
        self.graph = graph
        self.posts = posts
        self.bulk = posts - min(_HTTP_POSTS, posts // 10)
        self._authors = array("I", (chance.randrange(graph.users) for _ in range(posts)))
        self.devices = frozenset(chance.sample(users, math.ceil(graph.users / _USERS_PER_DEVICE)))

        # All are early posts, so that their retries run beside the load and not after it.
        early = chance.sample(range(1, min(self.bulk, 1000) + 1), min(self.bulk, 13))
        self.doomed_posts, self.flaky_posts = early[:3], early[3:]
        pushes = list(islice(self._pushes(self.bulk), 22))
        self.doomed_pushes, self.flaky_pushes = pushes[:2], pushes[2:]
        self.dead_letters = len(self.doomed_posts) + len(self.doomed_pushes)
        self.duplicates = self.bulk // _POSTS_PER_DUPLICATE

        self.written = Tally(graph.users)
        for post_id, author in enumerate(self._authors, 1):
            self.written.add(author, 1, mark(post_id))
        self.timelines, self.pushes = Tally(graph.users), Tally(graph.users)
        self._sources = {user: {user} for user in chance.sample(users, min(graph.users, _READERS))}
        self._follow_the_posts()
        late = range(self.bulk + 1, posts + 1)
        self.all_pushes = sum(self.pushes.counts)
        self.bulk_pushes = self.all_pushes - sum(len(self._notified(self.author(p))) for p in late)

    def author(self, post_id: int) -> int:
        return self._authors[post_id - 1]

    def author_id(self, post_id: int) -> int:
        return self.graph.ids[self.author(post_id)]

    def counts_of(self, user: int) -> tuple[int, int, int]:
        """An author's posts, followers and pushes."""
        posts = self.written.counts[user]
        return posts, len(self.graph.followers(user)), posts * len(self._notified(user))

    def first_pages(self) -> Iterator[tuple[int, list[int]]]:
        """Some users' ids, each with the posts that a read of their timeline must begin with."""
        for user, sources in self._sources.items():
            newest = (post for post in range(self.posts, 0, -1) if self.author(post) in sources)
            yield self.graph.ids[user], list(islice(newest, PAGE))

    def _follow_the_posts(self) -> None:
        readers = frozenset(self._sources)
        for author in range(self.graph.users):
            count, marks = self.written.of(author)
            if not count:
                continue
            followers = self.graph.followers(author)
            if len(followers) < CELEBRITY_FOLLOWERS:
                for user in (author, *followers):
                    self.timelines.add(user, count, marks)
            for user in self._notified(author):
                self.pushes.add(user, count, marks)
            for user in readers.intersection(followers):
                self._sources[user].add(author)

    def _notified(self, author: int) -> frozenset[int]:
        return self.devices.intersection(self.graph.followers(author))

    def _pushes(self, last_post: int) -> Iterator[tuple[int, int]]:
        for post_id in range(1, last_post + 1):
            yield from ((post_id, user) for user in sorted(self._notified(self.author(post_id))))
