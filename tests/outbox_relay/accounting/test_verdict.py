from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from fanline.outbox_relay.accounting.verdict import Candidate, Lane, Look, judge, verdict_of


def at(second):
    return datetime(2030, 1, 1, tzinfo=UTC) + timedelta(seconds=second)


def look(ready=9, passed_at=0, passed_ids=None, **others):
    """At second 100. The vip lane is empty, which says nothing of the other."""
    lanes = {True: Lane(0), False: Lane(ready, at(passed_at), passed_ids or {})}
    return replace(Look(at(100), at(99), lanes, retries_end_at=at(100)), **others)


FRESH = Candidate("e", False, at(10), 5, confirmed_at=at(11))
OVERDUE = FRESH._replace(due_at=at(50), failed_at=at(20))
NOT_DUE = OVERDUE._replace(due_at=at(150))
DEAD = OVERDUE._replace(due_at=at(20), died=True)
OF_RELEASE_1 = FRESH._replace(confirmed_at=None)

CASES = {
    "nothing shows that the lane moved": (FRESH, look(), "queued"),
    "the lane is empty": (FRESH, look(ready=0), "lost"),
    "its own lane is empty": (FRESH._replace(vip=True), look(), "lost"),
    "a worker holds it": (FRESH, look(ready=0, in_hand={"e"}), "elsewhere"),
    "published after the look": (FRESH._replace(published_at=at(100)), look(ready=0), "queued"),
    "a later pass arrived": (FRESH, look(passed_at=12), "lost"),
    "a pass that ran beside its own arrived": (FRESH, look(passed_at=10.5), "queued"),
    "a later row of its pass arrived": (FRESH, look(passed_ids={at(10): 6}), "lost"),
    "an earlier row of its pass arrived": (FRESH, look(passed_ids={at(10): 4}), "queued"),
    "a retry, and the lane is empty": (OVERDUE, look(ready=0), "lost"),
    "a retry behind what arrived": (OVERDUE, look(passed_at=52), "queued"),
    "a retry ahead of what arrived": (OVERDUE, look(passed_at=60), "lost"),
    "a retry that is only just due": (OVERDUE._replace(due_at=at(97)), look(ready=0), "elsewhere"),
    "retries run that late": (OVERDUE, look(ready=0, late_retry_due_at=at(49)), "queued"),
    "retries run less late": (OVERDUE, look(ready=0, late_retry_due_at=at(80)), "lost"),
    "a retry queue may hold it": (NOT_DUE, look(ready=0, retries_end_at=at(160)), "elsewhere"),
    "no retry queue waits so long": (NOT_DUE, look(), "lost"),
    "it failed after the look": (NOT_DUE._replace(failed_at=at(101)), look(), "elsewhere"),
    "a death may be in the queue": (DEAD, look(ready=0), "elsewhere"),
    "a death is not in the queue": (DEAD, look(archived_until=at(95)), "lost"),
    "it may have failed with no row": (
        OF_RELEASE_1, look(ready=0, unrecorded_failures=True), "elsewhere"),
    "no queue holds such failures": (OF_RELEASE_1, look(ready=0), "lost"),
    "its failure would have a row": (FRESH, look(ready=0, unrecorded_failures=True), "lost"),
}  # fmt: skip


@pytest.mark.parametrize(("candidate", "seen", "verdict"), CASES.values(), ids=CASES)
def test_verdict(candidate, seen, verdict):
    assert verdict_of(candidate, seen) == verdict


@pytest.mark.parametrize("other", [look(), look(ready=0, in_hand={"e"})])
def test_one_look_is_not_enough(other):
    assert not judge([FRESH], [look(ready=0), other])["lost"]
    assert not judge([FRESH], [other, look(ready=0)])["lost"]


def test_a_surplus_is_the_oldest_that_nobody_holds():
    a, b, c, d = (FRESH._replace(event_id=name) for name in "abcd")
    judged = judge([a, b, c, d], [look(in_hand={"a"})] * 2, surplus=2)
    assert judged == {"elsewhere": [a], "lost": [b, c], "queued": [d]}
