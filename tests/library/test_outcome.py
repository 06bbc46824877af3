from dataclasses import dataclass

import psycopg
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fanline import Permanent, Retry, RetryAfter, Unavailable
from fanline.diagnosis import diagnose
from fanline.errors import Crashed, IdReused, NotNow, ServerAway, TimeLimitExceeded
from fanline.event import InvalidData, Malformed
from fanline.outcome import UNAVAILABLE_LIMIT_MS, Again, Dead, Park, Policy, decide
from fanline.retry import rules_from
from fanline.retry_state import Death, RetryState, as_header, summary

DEFAULT = Retry.exponential()
POLICY = Policy({}, DEFAULT, sorted(DEFAULT.tiers_ms))


@dataclass
class Down(Unavailable):
    service: str


def caused(error, cause):
    error.__cause__ = cause
    return error


REFUSED = caused(OSError("all failed"), ExceptionGroup("", [ConnectionRefusedError()]))
OUTAGES = [Unavailable(), Unavailable(destination="a"), ServerAway(), REFUSED, RetryAfter(3)]
UNCLEAR = [TimeLimitExceeded(), ConnectionResetError(), psycopg.errors.LockNotAvailable()]
ORDINARY = [ValueError(), SystemExit(), psycopg.errors.UniqueViolation()]
LAST = RetryState(attempt=7)
A_DAY_ON = RetryState(attempt=7, unavailable_ms=UNAVAILABLE_LIMIT_MS)
states = st.builds(
    RetryState, st.integers(1, 12), st.integers(0, 10**6), st.integers(0, 2 * UNAVAILABLE_LIMIT_MS)
)
rules = st.builds(Retry, st.lists(st.integers(1, 10**7), max_size=10).map(tuple), st.booleans())
chances = st.floats(0, 1, exclude_max=True)


def policy_with(rule):
    return Policy(rules_from(rule), DEFAULT, sorted(DEFAULT.tiers_ms | rule.tiers_ms))


def group(*errors):
    return ExceptionGroup("", errors)


@pytest.mark.parametrize(
    ("error", "state", "others", "outcome"),
    [
        (Permanent(), RetryState(), "outage", Dead("permanent")),
        (caused(Permanent(), ConnectionRefusedError()), RetryState(), "fine", Dead("permanent")),
        (caused(Permanent(), psycopg.OperationalError()), RetryState(), "fine", Dead("permanent")),
        (group(group(Permanent()), REFUSED, KeyError()), RetryState(), "fine", Dead("permanent")),
        (Malformed(), RetryState(), "fine", Dead("malformed")),
        (InvalidData(), RetryState(), "fine", Dead("invalid_data")),
        (Crashed(), RetryState(), "fine", Dead("crash")),
        (IdReused(), RetryState(), "fine", Dead("id_reused")),
        # An error that says nothing of the other side spends attempts, whatever the others do.
        (KeyError(), RetryState(), "fine", Again(1000)),
        (KeyError(), RetryState(), "outage", Again(1000)),
        (KeyError(), LAST, "failing", Dead("exhausted")),
        # One that could be either is judged by the others.
        (TimeoutError(), RetryState(attempt=6), "fine", Again(32_000)),
        (TimeoutError(), RetryState(attempt=6), "failing", Again(32_000)),
        (TimeoutError(), RetryState(attempt=6), "outage", Park(1000)),
        (TimeoutError(), LAST, "fine", Dead("exhausted")),
        (TimeoutError(), LAST, "failing", Park(1000, True)),
        (TimeoutError(), A_DAY_ON, "failing", Dead("unavailable")),
        (TimeoutError(), A_DAY_ON, "outage", Park(1000)),
        # One that says that the other side is away spends none.
        (REFUSED, LAST, "fine", Park(1000, True)),
        (caused(KeyError(), psycopg.OperationalError()), LAST, "fine", Park(1000, True)),
        (Unavailable(), RetryState(parks=99), "fine", Park(16_000, True)),
        (Unavailable(destination="a", retry_after=60), RetryState(), "fine", Park(60_000, True)),
        (Unavailable(), A_DAY_ON, "fine", Dead("unavailable")),
        (group(Unavailable(destination="a"), KeyError()), RetryState(), "fine", Park(1000, True)),
        (Down("mail"), RetryState(), "fine", Park(1000, True)),
        (RetryAfter(2.5), LAST, "fine", Park(4000, True)),
        (RetryAfter(33), RetryState(), "fine", Park(33_000, True)),
        (RetryAfter(1), RetryState(parks=7), "fine", Park(1000, True)),
        (group(RetryAfter(1), RetryAfter(8)), RetryState(), "fine", Park(8000, True)),
        (RetryAfter(1), A_DAY_ON, "fine", Dead("unavailable")),
        (NotNow(), RetryState(attempt=7, parks=7), "fine", Park(1000)),
    ],
)
def test_the_outcome_table(error, state, others, outcome):
    assert decide(diagnose(error), state, POLICY, others) == outcome


@pytest.mark.parametrize(
    ("error", "outcome"),
    [
        (KeyError(), Dead("exhausted")),
        (group(group(KeyError())), Dead("exhausted")),
        (group(ValueError()), Again(1000)),
        (TimeoutError(), Dead("exhausted")),
        (ConnectionRefusedError(), Park(1000, True)),
    ],
)
def test_a_handlers_rules_see_into_groups_and_come_after_an_outage(error, outcome):
    policy = policy_with(DEFAULT)
    policy.rules.update(rules_from({LookupError: Retry.never(), OSError: Retry.never()}))
    assert decide(diagnose(error), RetryState(), policy) == outcome


@given(st.sampled_from([*OUTAGES, *UNCLEAR, NotNow()]), states, rules, chances)
def test_an_outage_of_the_handler_spends_nothing(error, state, rule, chance):
    outcome = decide(diagnose(error), state, policy_with(rule), "outage", chance)
    assert isinstance(outcome, Park)
    assert not outcome.counts_as_unavailable


@given(st.sampled_from(OUTAGES), states, rules)
def test_an_outage_of_one_destination_kills_only_after_a_day(error, state, rule):
    expected = Dead if state.unavailable_ms >= UNAVAILABLE_LIMIT_MS else Park
    assert isinstance(decide(diagnose(error), state, policy_with(rule)), expected)


@given(st.sampled_from([*ORDINARY, *UNCLEAR]), states, rules, chances)
def test_an_error_gets_exactly_the_rules_retries(error, state, rule, chance):
    policy = policy_with(rule)
    outcome = decide(diagnose(error), state, policy, chance=chance)
    if state.attempt > len(rule.delays_ms):
        assert outcome == Dead("exhausted")
    else:
        delay = rule.delays_ms[state.attempt - 1]
        assert abs(outcome.delay_ms - delay) <= delay / 4 * rule.jitter + 0.5
        assert outcome.delay_ms in policy.tiers_ms


def test_events_that_are_parked_together_come_back_apart():
    away, state = diagnose(REFUSED), RetryState(parks=99)
    delays = [decide(away, state, POLICY, chance=c).delay_ms for c in (0, 0.5, 0.99)]
    assert delays == [8000, 16_000, 32_000]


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
    failure = diagnose(ValueError())
    delays = [decide(failure, RetryState(), policy, chance=c).delay_ms for c in (0, 0.5, 0.99)]
    assert delays == [3000, 4000, 5000]


@given(st.text(st.characters(), min_size=1, max_size=5))
def test_headers_stay_small_whatever_the_error_says(text):
    error, state = ValueError(text * 20_000), RetryState()
    for attempt in range(1, 15):
        state = RetryState(attempt, history=state.history_with(summary(error)))
    try:
        raise error from KeyError(text * 20_000)
    except ValueError:
        death = Death.of("c" * 64, "exhausted", error)
    assert len((as_header(state) + as_header(death)).encode()) < 6800
    assert death.error.endswith("[cut]")


def test_a_password_in_an_error_stays_out_of_the_headers():
    error = OSError("cannot reach amqp://app:s3cret@broker/")
    carried = as_header(Death.of("c", "exhausted", error)) + str(
        RetryState().history_with(summary(error))
    )
    assert "s3cret" not in carried
    assert "app:***@broker" in carried


class Evasive(Exception):
    def __getattribute__(self, name):
        raise SystemExit(name)


class Wordless(Exception):
    def __str__(self):
        raise KeyboardInterrupt

    def __bool__(self):
        raise ValueError


class Confused(RetryAfter):
    def __init__(self):
        self.milliseconds = "soon"
        self.__notes__ = 7


def circular():
    error = ValueError()
    return caused(error, caused(KeyError(), error))


def deep():
    error = ValueError()
    for _ in range(5000):
        error = group(caused(KeyError(), error))
    return error


@pytest.mark.parametrize("make", [Evasive, Wordless, Confused, circular, deep])
def test_any_error_can_be_judged_and_reported(make):
    try:
        raise make()
    except BaseException as error:
        assert decide(diagnose(error), RetryState(), POLICY) == Again(1000)
        death = Death.of("c", "exhausted", error)
        assert summary(error).startswith(death.error_type)
