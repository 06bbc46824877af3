"""Compares what the pipeline did with the plan, user by user."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from fanline.postgres.database import Connection
from fanline.postgres.queries import fetch
from fanline.producers.demo.plan import CHECKSUM_OFFSET, CHECKSUM_PRIME, Plan
from fanline.producers.demo.receiver import Receiver

_DIFFERENCES_KEPT = 5
_TIMELINES = f"""
    SELECT user_id, count(*), sum(base * base % {CHECKSUM_PRIME} * base % {CHECKSUM_PRIME})::bigint
    FROM (SELECT user_id, (post_id + {CHECKSUM_OFFSET}) % {CHECKSUM_PRIME} AS base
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


async def check_all(
    db: Connection, plan: Plan, receiver: Receiver, pages: Mapping[int, list[int]]
) -> list[Check]:
    """In the order of a post's way. `pages` has the post ids that each reader got over HTTP."""
    rows = partial(fetch, db)
    read = Check("posts read over HTTP", 0, sum(map(len, pages.values())))
    for reader, found in pages.items():
        read.expected += len(expected := plan.first_page(reader))
        read.compare(f"user {reader}", expected, found)
    received = ((user, *tally) for user, tally in receiver.tally.items())
    pushes = _per_user("pushes received", "pushes, checksum", plan.pushes, received)
    pushes.compare("pushes with a wrong signature or content", 0, receiver.forged)
    [(follows, posts, hourly_posts, hourly_pushes, dead, still_open)] = await rows(_TOTALS)
    counts = "posts, followers, pushes"
    return [
        Check("follows", plan.follows, follows),
        Check("posts", plan.posts, posts),
        _per_user("timeline rows", "posts, checksum", plan.timelines(), await rows(_TIMELINES)),
        read,
        pushes,
        _per_user("posts counted by author", counts, plan.author_counts(), await rows(_AUTHORS)),
        Check("posts counted by hour", plan.posts, hourly_posts),
        Check("pushes counted by hour", plan.all_pushes, hourly_pushes),
        Check("dead letters", plan.dead_letters, dead),
        Check("dead letters still open", 0, still_open),
    ]


def _per_user(
    name: str, labels: str, expected: Mapping[int, Sequence[int]], rows: Iterable[tuple[int, ...]]
) -> Check:
    """A row is a user's id and then values, of which the first is counted."""
    check, unseen = Check(name, sum(values[0] for values in expected.values())), dict(expected)
    for row in rows:
        check.found += row[1]
        check.compare(f"user {row[0]} ({labels})", unseen.pop(row[0], None), row[1:])
    for user, values in unseen.items():
        check.compare(f"user {user} ({labels})", values, None)
    return check
