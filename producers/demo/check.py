"""Compares the stores with the plan, user by user, as the rows stream by."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from fanline.postgres.database import Connection
from fanline.producers.demo.plan import MARK_OFFSET, MARK_PRIME, Plan, Tally

_DIFFERENCES_KEPT = 5

_TIMELINES = """
    SELECT user_id, count(*), sum(base * base %% %(prime)s * base %% %(prime)s)::bigint
    FROM (SELECT user_id, (post_id + %(offset)s) %% %(prime)s AS base
          FROM fanline.timeline_entries) entry
    GROUP BY user_id
"""
_AUTHORS = """
    SELECT author_id, posts - deletes, follows_gained - follows_lost, pushes
    FROM fanline.author_totals
"""
_TOTALS = """
    SELECT (SELECT count(*) FROM fanline.follows), (SELECT count(*) FROM fanline.posts),
           coalesce(sum(posts), 0)::bigint, coalesce(sum(pushes), 0)::bigint,
           (SELECT count(*) FROM fanline.dead_letters),
           (SELECT count(*) FROM fanline.dead_letters WHERE state = 'open')
    FROM fanline.hourly_totals
"""


@dataclass
class Check:
    name: str
    expected: int
    found: int = 0
    differences: list[str] = field(default_factory=list)
    """The first few. A check with the right total can have some."""

    @property
    def passed(self) -> bool:
        return self.found == self.expected and not self.differences

    def compare(self, subject: str, expected: object, found: object) -> None:
        if expected != found and len(self.differences) < _DIFFERENCES_KEPT:
            self.differences.append(f"{subject}: expected {expected}, found {found}")


class _PerUser:
    """Takes rows of a user's id and values, of which the first is counted."""

    def __init__(
        self, name: str, values: str, plan: Plan, expected: Callable[[int], tuple[int, ...]]
    ) -> None:
        self._check = Check(name, sum(expected(user)[0] for user in range(plan.graph.users)))
        self._values = values
        self._graph = plan.graph
        self._expected = expected
        self._seen = bytearray(plan.graph.users)

    def take(self, row: tuple[int, ...]) -> None:
        user_id, found = row[0], row[1:]
        user = self._graph.find(user_id)
        self._check.found += found[0]
        self._compare(user_id, None if user is None else self._expected(user), found)
        if user is not None:
            self._seen[user] = True

    def result(self) -> Check:
        for user, seen in enumerate(self._seen):
            if not seen and any(expected := self._expected(user)):
                self._compare(self._graph.ids[user], expected, None)
        return self._check

    def _compare(self, user_id: int, expected: object, found: object) -> None:
        self._check.compare(f"user {user_id} ({self._values})", expected, found)


async def check_stores(db: Connection, plan: Plan, alive: Callable[[int], None]) -> list[Check]:
    """`alive` gets the number of rows compared so far, now and then."""
    timelines = _PerUser("timeline rows", "posts, checksum", plan, plan.timelines.of)
    authors = _PerUser("posts counted by author", "posts, followers, pushes", plan, plan.counts_of)
    marking, compared = {"prime": MARK_PRIME, "offset": MARK_OFFSET}, 0
    for users, query, parameters in ((timelines, _TIMELINES, marking), (authors, _AUTHORS, None)):
        async with db.cursor().copy(f"COPY ({query}) TO STDOUT".encode(), parameters) as copy:
            async for row in copy.rows():
                users.take(tuple(map(int, row)))
                compared += 1
                if compared % 5000 == 0:
                    alive(compared)
    [totals] = await (await db.execute(_TOTALS)).fetchall()
    follows, posts, hourly_posts, hourly_pushes, dead, still_open = totals
    return [
        Check("follows", plan.graph.follows, follows),
        Check("posts", plan.posts, posts),
        timelines.result(),
        authors.result(),
        Check("posts counted by hour", plan.posts, hourly_posts),
        Check("pushes counted by hour", plan.all_pushes, hourly_pushes),
        Check("dead letters", plan.dead_letters, dead),
        Check("dead letters still open", 0, still_open),
    ]


def check_pushes(plan: Plan, received: Tally, forged: int) -> Check:
    devices = _PerUser("pushes received", "pushes, checksum", plan, plan.pushes.of)
    for user in plan.devices:
        devices.take((plan.graph.ids[user], *received.of(user)))
    check = devices.result()
    check.compare("pushes with a wrong signature or content", 0, forged)
    return check


def check_pages(pages: Iterable[tuple[int, list[int], list[int]]]) -> Check:
    """Each is a user's id, the post ids that a read must give, and those that it gave."""
    check = Check("posts read over HTTP", 0)
    for user_id, expected, found in pages:
        check.expected += len(expected)
        check.found += len(found)
        check.compare(f"user {user_id}", expected, found)
    return check
