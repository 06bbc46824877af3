from dataclasses import dataclass

import psycopg
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fanline import Permanent, Retry, RetryAfter, Unavailable
from fanline.driver_errors import as_outage
from fanline.errors import ServerAway, TimeLimitExceeded
from fanline.event import InvalidData, Malformed
from fanline.journey import Death, Journey, as_header
from fanline.outcome import UNAVAILABLE_LIMIT_MS, Again, Crashed, Dead, NotNow, Park, Policy, decide
from fanline.retry import rules_from

DEFAULT = Retry.exponential()
POLICY = Policy({}, DEFAULT, sorted(DEFAULT.tiers_ms))


@dataclass
class Down(Unavailable):
    service: str


def caused(error, cause):
    error.__cause__ = cause
    return error


REFUSED = caused(OSError("all failed"), ExceptionGroup("", [ConnectionRefusedError()]))
OUTAGES = [Unavailable(), Unavailable(destination="a"), ServerAway(), REFUSED]
ORDINARY = [ValueError(), TimeLimitExceeded(), SystemExit(), RetryAfter(3), RetryAfter("2h")]
journeys = st.builds(
    Journey, st.integers(1, 12), st.integers(0, 10**6), st.integers(0, 2 * UNAVAILABLE_LIMIT_MS)
)
rules = st.builds(Retry, st.lists(st.integers(1, 10**7), max_size=10).map(tuple), st.booleans())
chances = st.floats(0, 1, exclude_max=True)


def policy_with(rule):
    return Policy(rules_from(rule), DEFAULT, sorted(DEFAULT.tiers_ms | rule.tiers_ms))


@pytest.mark.parametrize(
    ("error", "journey", "outcome"),
    [
        (Permanent(), Journey(), Dead("permanent")),
        (caused(Permanent(), ConnectionRefusedError()), Journey(), Dead("permanent")),
        (Malformed(), Journey(), Dead("malformed")),
        (InvalidData(), Journey(), Dead("invalid_data")),
        (Crashed(), Journey(), Dead("crash")),
        (ValueError(), Journey(), Again(1000)),
        (TimeLimitExceeded(), Journey(attempt=6), Again(32_000)),
        (ValueError(), Journey(attempt=7), Dead("exhausted")),
        (RetryAfter(2.5), Journey(), Again(4000)),
        (RetryAfter(33), Journey(), Again(33_000)),
        (RetryAfter(1), Journey(attempt=7), Dead("exhausted")),
        (REFUSED, Journey(attempt=7), Park(1000, True)),
        (Unavailable(), Journey(parks=99), Park(32_000, True)),
        (Unavailable(destination="a", retry_after=60), Journey(), Park(60_000, True)),
        (Unavailable(), Journey(unavailable_ms=UNAVAILABLE_LIMIT_MS), Dead("unavailable")),
        (ExceptionGroup("", [Unavailable(destination="a")]), Journey(), Park(1000, True)),
        (as_outage(caused(KeyError(), psycopg.OperationalError())), Journey(), Park(1000, True)),
        (as_outage(caused(Permanent(), psycopg.OperationalError())), Journey(), Dead("permanent")),
        (Down("mail"), Journey(), Park(1000, True)),
        (NotNow(), Journey(attempt=7, parks=7), Park(1000)),
    ],
)
def test_the_outcome_table(error, journey, outcome):
    assert decide(error, journey, POLICY) == outcome


@given(st.sampled_from([*OUTAGES, *ORDINARY, NotNow()]), journeys, rules, chances)
def test_nothing_is_spent_unless_the_breaker_is_closed(error, journey, rule, chance):
    outcome = decide(error, journey, policy_with(rule), breaker_closed=False, chance=chance)
    assert isinstance(outcome, Park)
    assert not outcome.counts_as_unavailable


@given(st.sampled_from(OUTAGES), journeys, rules)
def test_an_outage_kills_only_after_a_day(error, journey, rule):
    expected = Dead if journey.unavailable_ms >= UNAVAILABLE_LIMIT_MS else Park
    assert isinstance(decide(error, journey, policy_with(rule)), expected)


@given(st.sampled_from(ORDINARY), journeys, rules, chances)
def test_an_error_gets_exactly_the_rules_retries(error, journey, rule, chance):
    policy = policy_with(rule)
    outcome = decide(error, journey, policy, chance=chance)
    if journey.attempt > len(rule.delays_ms):
        assert outcome == Dead("exhausted")
    elif isinstance(error, RetryAfter):
        assert outcome.delay_ms >= error.milliseconds
    else:
        delay = rule.delays_ms[journey.attempt - 1]
        assert abs(outcome.delay_ms - delay) <= delay / 4 * rule.jitter + 0.5
    if isinstance(outcome, Again):  # Either a queue has that delay, or the outbox takes it.
        assert outcome.delay_ms in policy.tiers_ms or outcome.delay_ms > policy.tiers_ms[-1]


@pytest.mark.parametrize(
    ("rule", "seconds"),
    [
        (Retry.exponential(), [1, 2, 4, 8, 16, 32]),
        (Retry.exponential("2s", retries=4, factor=3, cap="20s"), [2, 6, 18, 20]),
        (Retry.linear(5, retries=3), [5, 10, 15]),
        (Retry.fixed("1m", retries=2), [60, 60]),
        (Retry.after("1s", "1h"), [1, 3600]),
        (Retry.never(), []),
    ],
)
def test_rules_give_their_delays(rule, seconds):
    assert [delay / 1000 for delay in rule.delays_ms] == seconds


def test_jitter_spreads_over_three_queues():
    policy = policy_with(Retry.fixed("4s", jitter=True))
    delays = [decide(ValueError(), Journey(), policy, chance=c).delay_ms for c in (0, 0.5, 0.99)]
    assert delays == [3000, 4000, 5000]


@given(st.text(st.characters(), min_size=1, max_size=5))
def test_headers_stay_small_whatever_the_error_says(text):
    error, journey = ValueError(text * 20_000), Journey()
    for attempt in range(1, 15):
        journey = Journey(attempt, history=journey.history_with(error))
    try:
        raise error from KeyError(text * 20_000)
    except ValueError:
        death = Death.of("c" * 64, "exhausted", error)
    assert len((as_header(journey) + as_header(death)).encode()) < 6800
    assert death.error.endswith("[cut]")


def test_a_password_in_an_error_stays_out_of_the_headers():
    error = OSError("cannot reach amqp://app:s3cret@broker/")
    carried = as_header(Death.of("c", "exhausted", error)) + str(Journey().history_with(error))
    assert "s3cret" not in carried
    assert "app:***@broker" in carried
