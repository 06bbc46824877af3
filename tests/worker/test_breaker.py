from contextlib import nullcontext

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fanline.retry_state import RetryState
from fanline.worker.breaker import Breaker, BreakerState, Opening
from tests.support.waiting import eventually
from tests.worker.apps import BOTH_KINDS


class Scenario:
    """A breaker whose clock moves a millisecond each time that it is read."""

    def __init__(self):
        self.now = 1000
        self.breaker = Breaker(self.clock, lambda: None)

    def clock(self):
        self.now += 0.001
        return self.now

    def play(self, *batches):
        """A letter fails for the first time, a digit again, `+` succeeds, `!` meets a bug."""
        for calls in batches:
            with self.breaker.batch() as began:
                for call in calls:
                    if call == "+":
                        self.breaker.succeeded()
                    elif call == "!":
                        self.breaker.met_fault()
                    else:
                        self.breaker.met_outage("503", {call: began} if call.isalpha() else {})
        return self.breaker

    def probe(self, calls):
        self.now += self.breaker.seconds_to_probe
        assert self.breaker.position == "half-open"
        self.play(calls).probed()
        return self.breaker.position


@pytest.mark.parametrize(
    ("batches", "position"),
    [
        ("a b c d", "closed"),
        ("a b c d e", "open"),
        ("abcde", "open"),
        ("+ a b ! c d e", "open"),
        ("a a a a a a", "closed"),
        ("a 1 2 3 4 5 6", "closed"),
        ("a b c d + e f g h", "closed"),
        ("abcdefgh+", "closed"),
        ("+abcdefgh", "closed"),
        ("a b c d e +", "closed"),
        ("! ! ! ! ! !", "closed"),
    ],
)
def test_it_opens_on_a_run_of_first_failures(batches, position):
    assert Scenario().play(*batches.split()).position == position


@pytest.mark.parametrize(("then", "others"), [("", "failing"), ("+", "fine"), ("!", "fine")])
def test_a_lone_event_is_not_judged_before_the_calls_and_batches_around_it(then, others):
    for still_runs in (True, False):
        scenario = Scenario()
        breaker = scenario.play("a")
        retry = RetryState(attempt=2, failed_at=scenario.clock())
        assert breaker.others("a", retry, scenario.clock()) == "fine"
        with breaker.batch() if still_runs else nullcontext(breaker.batch_met_outage()):
            assert scenario.play(then).others("a", retry, scenario.clock()) == others


def test_evidence_does_not_age():
    scenario = Scenario()
    for event in "abcde":
        scenario.now += 3600
        scenario.play(event)
    assert scenario.breaker.position == "open"


@pytest.mark.parametrize(("ending", "position"), [("+", "closed"), ("", "open")])
def test_a_call_that_still_runs_may_speak_for_those_beside_it(ending, position):
    scenario = Scenario()
    with scenario.breaker.batch():
        assert scenario.play(*"abcdef").position == "closed"
        scenario.play(ending)
    assert scenario.breaker.position == position


@pytest.mark.parametrize(
    ("calls", "position"),
    [
        ("f", "open"),
        ("1", "open"),
        ("f!", "open"),
        ("f+", "closed"),
        ("!", "closed"),
        ("", "half-open"),
    ],
)
def test_a_round_of_probes_decides(calls, position):
    scenario = Scenario()
    scenario.play("abcde")
    assert scenario.probe(calls) == position


def test_probes_begin_with_one_and_widen():
    scenario, widths = Scenario(), []
    scenario.play("abcde")
    for _ in range(11):
        widths.append(scenario.breaker.probe_width)
        assert scenario.breaker.seconds_to_probe <= 10
        scenario.probe("1")
    assert widths == [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 512]


def test_after_a_reset_the_next_first_failure_opens_it_again():
    scenario = Scenario()
    scenario.play("abcde").adopt(BreakerState(closed_at=scenario.clock()))
    assert scenario.play("123456").position == "closed"
    assert scenario.play("f").position == "open"


@pytest.mark.parametrize(
    ("before", "since_its_last_try", "others"),
    [
        ("a", "", "fine"),
        ("a b", "", "failing"),
        ("b a", "", "failing"),
        ("b + a", "", "fine"),
        ("a", "+ b", "fine"),
        ("a b c d e", "", "outage"),
    ],
)
def test_an_event_is_judged_by_the_others(before, since_its_last_try, others):
    scenario = Scenario()
    scenario.play(*before.split())
    state = RetryState(attempt=7, failed_at=scenario.clock())
    scenario.play(*since_its_last_try.split())
    assert scenario.breaker.others("a", state, began=scenario.clock()) == others


def test_a_call_that_began_in_an_outage_is_excused_after_its_end():
    scenario = Scenario()
    scenario.play("a", "b")
    state, began = RetryState(attempt=7, failed_at=scenario.clock()), scenario.clock()
    assert scenario.play("+").others("a", state, began) == "failing"
    assert scenario.breaker.others("a", state, scenario.clock()) == "fine"


def test_a_short_run_elsewhere_excuses_no_event_that_failed_among_successes():
    scenario = Scenario()
    state = RetryState(attempt=7, failed_at=scenario.clock())
    scenario.play("+")
    began = scenario.clock()
    assert scenario.play("b", "c", "+").others("a", state, began) == "fine"


def test_calls_that_hang_among_many_that_fail_do_not_keep_it_closed():
    scenario = Scenario()
    first, second = scenario.breaker.batch(), scenario.breaker.batch()
    first.__enter__()
    scenario.play(*"abcde")
    with second:
        scenario.play(*"f" * 3000)
        first.__exit__(None, None, None)
        assert scenario.breaker.position != "closed"


times = st.integers(0, 12).map(float)
openings = st.builds(Opening, times, st.integers(0, 2), times, st.just(""))
runs = st.dictionaries(st.sampled_from("abcdefgh"), times, max_size=5)
states = st.builds(
    BreakerState, times, st.tuples(times, times), times, runs, st.just(""), st.none() | openings
)


@given(states, states)
def test_workers_agree_whoever_writes_first(one, other):
    agreed = one.merged(other)
    assert agreed == other.merged(one) == agreed.merged(agreed)
    assert agreed.merged(one).run == agreed.run


@pytest.mark.parametrize("kind", BOTH_KINDS)
async def test_an_outage_spends_nothing_and_the_backlog_then_drains(shop, pipeline, kind):
    outage = pipeline.directory / "outage"
    outage.touch()
    pipeline.shorten("fanline.worker.breaker._FIRST_PAUSE_SECONDS", 0.5)
    await shop.declare("retry=Retry.never()", only=kind)
    ids = []
    for _ in range(10):  # Singly, since a pack that is given back counts whole.
        ids += await shop.queue_up(kind, *[{"down_while": str(outage)}] * 30)
    pipeline.start("consume", "shop")
    pipeline.start("consume", "shop")

    await pipeline.until("SELECT breaker_probes >= 1 FROM fanline.consumers", True)
    await eventually(lambda: pipeline.depth("shop.worker"), 300)
    outage.unlink()

    await shop.has_effects(ids)
    await eventually(shop.breaker, "closed")
    assert {call.attempt for batch in shop.batches() for call in batch} == {1}
    assert await pipeline.depth("posts.dlq") == 0


async def test_one_destination_that_is_down_holds_up_nothing_else(shop, pipeline):
    outage = pipeline.directory / "outage"
    outage.touch()
    await shop.open("retry=Retry.never()")
    down = {"down_while": str(outage), "destination": "a.example"}
    waiting = await pipeline.emit("order.shipped", *[down] * 20)
    await eventually(lambda: len(shop.calls(waiting[0])) > 8)

    others = await pipeline.emit("order.shipped", {})
    await shop.has_effects(others)
    assert await pipeline.value("SELECT breaker_error FROM fanline.consumers") is None
    outage.unlink()
    await shop.has_effects(others + waiting)
