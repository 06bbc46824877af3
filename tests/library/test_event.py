import json
from datetime import UTC, datetime

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fanline import Event
from fanline.event import (
    MAX_ID_BYTES,
    Envelope,
    Malformed,
    decode_envelope,
    encode_envelope,
    is_name,
)

names = st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1, max_size=32)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False),
    lambda inner: st.lists(inner | st.text()) | st.dictionaries(st.text(), inner),
    max_leaves=10,
)
FIELDS = ["event_id", "event_type", "occurred_at", "data", "data_ref", "other"]
GOOD = {"event_id": "e", "event_type": "t", "data": {}}


def decodes_or_is_malformed(body):
    try:
        envelope = decode_envelope(body)
    except Malformed as error:
        return bool(str(error))
    return is_name(envelope.event_id, MAX_ID_BYTES) and is_name(envelope.event_type, 255)


@given(names, names, st.datetimes(timezones=st.just(UTC)), values)
def test_an_envelope_survives_the_wire(event_id, event_type, occurred_at, data):
    sent = Envelope(event_id, event_type, occurred_at, msgspec.Raw(json.dumps(data)))
    received = decode_envelope(encode_envelope(sent))
    assert received == sent
    assert json.loads(bytes(received.data)) == data


@given(st.binary())
def test_any_bytes_decode_or_are_malformed(body):
    assert decodes_or_is_malformed(body)


@given(st.dictionaries(st.sampled_from(FIELDS), values | st.text(st.characters())))
def test_any_field_values_decode_or_are_malformed(fields):
    assert decodes_or_is_malformed(json.dumps(GOOD | fields).encode())


@given(st.integers(0, 60), st.binary(min_size=1, max_size=3))
def test_a_damaged_envelope_decodes_or_is_malformed(position, damage):
    body = json.dumps(GOOD | {"occurred_at": "2026-01-01T00:00:00Z"}).encode()
    assert decodes_or_is_malformed(body[:position] + damage + body[position + 1 :])


@pytest.mark.parametrize(
    "change",
    [{"event_id": 7}, {"event_id": ""}, {"event_id": "é" * 65}, {"event_id": "a\0"},
     {"event_id": "\ud800"}, {"event_type": None}, {"occurred_at": "yesterday"}],
)  # fmt: skip
def test_what_cannot_be_stored_is_malformed(change):
    with pytest.raises(Malformed):
        decode_envelope(json.dumps(GOOD | change).encode())


def test_unknown_fields_are_ignored_and_a_time_without_a_zone_is_utc():
    body = json.dumps(GOOD | {"data": None, "new": 1, "occurred_at": "2026-03-01T10:00:00"})
    assert decode_envelope(body.encode()).occurred_at == datetime(2026, 3, 1, 10, tzinfo=UTC)


@given(names)
def test_follow_up_ids_are_stable_distinct_and_stay_short(event_id):
    def child(parent, step):
        return Event(parent, "t", datetime.now(UTC), None).follow_up_id(step)

    assert child(event_id, 1) == child(event_id, 1) != child(event_id, 2)
    assert is_name(child(child(event_id, 1), 1), MAX_ID_BYTES)
