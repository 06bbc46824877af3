from hypothesis import given, settings
from hypothesis import strategies as st

from fanline.splitting import culprit_among, split
from fanline.testing import make_event


def raising_at_the_event(events):
    for event in events:
        if event.data:
            raise ValueError


def raising_after_the_loop(events):
    """Its loop's variable points at an innocent event, as when a batch's statement fails."""
    bad = False
    for event in events:
        bad |= event.data
    if bad:
        raise ValueError


def raising_without_a_trace(events):
    if any(event.data for event in events):
        raise ValueError


HANDLERS = [raising_at_the_event, raising_after_the_loop, raising_without_a_trace]


def sift(handler, events, guess=True):
    """Each call's events, and whether it passed."""
    try:
        handler(events)
    except ValueError as error:
        suspect = culprit_among(events, error) if guess else None
        parts = split(events, suspect) if len(events) > 1 else []
        return [(events, False), *(call for part in parts for call in sift(handler, *part))]
    return [(events, True)]


@settings(derandomize=True, deadline=None)
@given(st.sampled_from(HANDLERS), st.lists(st.booleans(), min_size=1, max_size=60))
def test_each_event_passes_once_or_fails_alone_and_in_its_order(handler, faults):
    events = [make_event("tried", bad) for bad in faults]
    calls = sift(handler, events)
    verdicts = [(e, not ok) for part, ok in calls if ok or len(part) == 1 for e in part]
    assert verdicts == list(zip(events, faults, strict=True))
    assert len(calls) <= 2 * len(events)


def test_a_right_guess_saves_most_calls_and_a_wrong_one_costs_two():
    events = [make_event("tried", position == 300) for position in range(1024)]
    assert [len(sift(handler, events)) for handler in HANDLERS] == [5, 23, 21]
