"""Each parser gives a result or its own refusal, in memory that is in proportion to its input."""

import json
import tracemalloc
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pika import BasicProperties

from fanline import packs
from fanline.amqp.subscription import Received
from fanline.dead_letters.selection import Selection, moment
from fanline.durations import LONGEST_MS, spell, to_milliseconds
from fanline.errors import UsageError
from fanline.event import Malformed, decode_envelope
from fanline.limits import Rate
from fanline.maintenance.events import search
from fanline.retry_state import RETRY_STATE_HEADER, read_retry_state
from fanline.services import messages
from tests.fuzz import samples
from tests.fuzz.mutations import variants

_TIMES_THE_INPUT, _SPARE_BYTES = 100, 200_000
_PIECES = [
    *"0159 .,/-+:=TZe\t\0٣²",
    "per",
    "ms",
    "s",
    "m",
    "h",
    "d",
    "2030-01-01",
    "9" * 20,
    "\ud800",
]
TEXTS = st.lists(st.sampled_from(_PIECES), max_size=8).map("".join) | st.text()


def received(body):
    return Received(1, "", BasicProperties(), body)


def control(kind):
    return lambda body: messages.read(received(body), kind)


def part(body):
    """AMQP's headers hold what JSON can."""
    with suppress(ValueError, RecursionError):
        if isinstance(headers := json.loads(body), dict):
            return messages.read_part(Received(1, "", BasicProperties(headers=headers), b""))
    return None


def searched(body):
    found = search.Search.parse([], None, None, ["data.n=1"], None, None)
    return found.has_fields(body, search.read(body))


MESSAGES = {
    "envelope": (samples.ENVELOPE, decode_envelope),
    "reference": (samples.BY_REFERENCE, decode_envelope),
    "pack": (samples.PACK, lambda body: packs.decode(body) and packs.unpacked(received(body))),
    "retry state": (samples.RETRY_STATE, lambda body: read_retry_state({RETRY_STATE_HEADER: body})),
    "knock": (samples.KNOCK, control(messages.Knock)),
    "receipt": (samples.RECEIPT, control(messages.Receipt)),
    "answer": (samples.ANSWER, control(messages.Answer)),
    "parcel": (samples.PARCEL, messages.read_events),
    "part": (samples.PART, part),
    "searched payload": (samples.ENVELOPE, searched),
}
OPTIONS = {
    "duration": to_milliseconds,
    "rate": Rate.parse,
    "time": moment,
    "condition": lambda text: search.Search.parse([], None, None, [text], None, None),
    "letters": lambda text: Selection.parse(None, {"error": text}, ids=(), event_ids=(text,)),
}


@pytest.mark.parametrize("kind", MESSAGES)
def test_any_message_is_read_or_refused_in_little_memory(kind):
    document, parse = MESSAGES[kind]
    read = 0
    tracemalloc.start()
    try:
        for body in variants(document, damaged=500):
            tracemalloc.reset_peak()
            before, _ = tracemalloc.get_traced_memory()
            with suppress(Malformed, messages.Unreadable):
                read += bool(parse(body))
            taken = tracemalloc.get_traced_memory()[1] - before
            assert taken < _TIMES_THE_INPUT * len(body) + _SPARE_BYTES, body[:200]
    finally:
        tracemalloc.stop()
    assert read


def is_read(kind, **changes):
    document, parse = MESSAGES[kind]
    with suppress(Malformed, messages.Unreadable):
        return bool(parse(json.dumps(document | changes).encode()))
    return False


@pytest.mark.parametrize(
    ("kind", "field", "of_size", "limit"),
    [
        ("envelope", "event_id", lambda n: "x" * n, 128),
        ("envelope", "event_type", lambda n: "x" * n, 255),
        ("envelope", "event_key", lambda n: "x" * n, 255),
        ("pack", "events", lambda n: [{}] * n, 250),
        ("receipt", "types", lambda n: dict.fromkeys(map(str, range(n)), samples.AT), 10_000),
        ("answer", "sending", lambda n: ["a"] * n, 10_000),
        ("part", "parts", int, 256),
    ],
)
def test_a_message_is_read_up_to_its_stated_limit_and_no_further(kind, field, of_size, limit):
    assert is_read(kind, **{field: of_size(limit)})
    assert not is_read(kind, **{field: of_size(limit + 1)})
    assert not is_read(kind, **{field: of_size(limit * 20)})


@pytest.mark.parametrize("kind", OPTIONS)
@given(text=TEXTS)
def test_any_text_is_read_or_refused_in_a_short_line(kind, text):
    try:
        OPTIONS[kind](text)
    except ValueError as error:
        assert isinstance(error, UsageError) or kind == "duration"
        assert len(str(error).encode()) < 500 and "\n" not in str(error)


@pytest.mark.parametrize("kind", OPTIONS)
@pytest.mark.parametrize("start", ["", "1", "1/", "1/1", "a="])
@pytest.mark.parametrize("filler", [" ", "1", "."])
def test_a_huge_text_is_refused(kind, start, filler):
    """A parser that backtracks over it would take hours."""
    with pytest.raises(ValueError) as refusal:
        OPTIONS[kind](start + filler * 2_000_000 + "!")
    assert len(str(refusal.value)) < 500


@given(st.integers(0, LONGEST_MS))
def test_a_duration_reads_back_as_it_is_spelt(milliseconds):
    assert to_milliseconds(spell(milliseconds)) == milliseconds
