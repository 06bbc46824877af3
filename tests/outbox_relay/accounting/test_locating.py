from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from fanline.outbox_relay.accounting.locating import (
    Lane,
    Observation,
    Unfinished,
    locate,
    locate_all,
)


def at(second):
    return datetime(2030, 1, 1, tzinfo=UTC) + timedelta(seconds=second)


def seen(ready=9, passed_at=0, passed_ids=None, **others):
    """At second 100. The vip lane is empty, which says nothing of the other."""
    lanes = {True: Lane(0), False: Lane(ready, at(passed_at), passed_ids or {})}
    return replace(Observation(at(100), at(99), lanes, retries_end_at=at(100)), **others)


FRESH = Unfinished("e", False, at(10), 5, confirmed_at=at(11))
OVERDUE = FRESH._replace(due_at=at(50), failed_at=at(20))
NOT_DUE = OVERDUE._replace(due_at=at(150))
DEAD = OVERDUE._replace(due_at=at(20), died=True)
OF_RELEASE_1 = FRESH._replace(confirmed_at=None)

CASES = {
    "nothing shows that the lane moved": (FRESH, seen(), "queued"),
    "the lane is empty": (FRESH, seen(ready=0), "lost"),
    "its own lane is empty": (FRESH._replace(vip=True), seen(), "lost"),
    "a worker holds it": (FRESH, seen(ready=0, in_hand={"e"}), "elsewhere"),
    "published later": (FRESH._replace(published_at=at(100)), seen(ready=0), "queued"),
    "a later pass arrived": (FRESH, seen(passed_at=12), "lost"),
    "a pass that ran beside its own arrived": (FRESH, seen(passed_at=10.5), "queued"),
    "a later row of its pass arrived": (FRESH, seen(passed_ids={at(10): 6}), "lost"),
    "an earlier row of its pass arrived": (FRESH, seen(passed_ids={at(10): 4}), "queued"),
    "a retry, and the lane is empty": (OVERDUE, seen(ready=0), "lost"),
    "a retry behind what arrived": (OVERDUE, seen(passed_at=52), "queued"),
    "a retry ahead of what arrived": (OVERDUE, seen(passed_at=60), "lost"),
    "a retry that is only just due": (OVERDUE._replace(due_at=at(97)), seen(ready=0), "elsewhere"),
    "retries run that late": (OVERDUE, seen(ready=0, late_retry_due_at=at(49)), "queued"),
    "retries run less late": (OVERDUE, seen(ready=0, late_retry_due_at=at(80)), "lost"),
    "a retry queue may hold it": (NOT_DUE, seen(ready=0, retries_end_at=at(160)), "elsewhere"),
    "no retry queue waits so long": (NOT_DUE, seen(), "lost"),
    "it failed later": (NOT_DUE._replace(failed_at=at(101)), seen(), "elsewhere"),
    "a death may be in the queue": (DEAD, seen(ready=0), "elsewhere"),
    "a death is not in the queue": (DEAD, seen(archived_until=at(95)), "lost"),
    "it may have failed with no row": (
        OF_RELEASE_1, seen(ready=0, unrecorded_failures=True), "elsewhere"),
    "no queue holds such failures": (OF_RELEASE_1, seen(ready=0), "lost"),
    "its failure would have a row": (FRESH, seen(ready=0, unrecorded_failures=True), "lost"),
}  # fmt: skip


@pytest.mark.parametrize(("event", "observed", "location"), CASES.values(), ids=CASES)
def test_location(event, observed, location):
    assert locate(event, observed) == location


@pytest.mark.parametrize("other", [seen(), seen(ready=0, in_hand={"e"})])
def test_one_observation_is_not_enough(other):
    assert not locate_all([FRESH], [seen(ready=0), other])["lost"]
    assert not locate_all([FRESH], [other, seen(ready=0)])["lost"]


def test_a_surplus_is_the_oldest_that_nobody_holds():
    a, b, c, d = (FRESH._replace(event_id=name) for name in "abcd")
    located = locate_all([a, b, c, d], [seen(in_hand={"a"})] * 2, surplus=2)
    assert located == {"elsewhere": [a], "lost": [b, c], "queued": [d]}
