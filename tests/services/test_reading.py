"""The parsers of what other programs send."""

import base64
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pika import BasicProperties

from fanline import Consumer, Exchange
from fanline.amqp.subscription import Received
from fanline.errors import UsageError
from fanline.event import Malformed
from fanline.services import messages
from fanline.services.assembling import Assembly
from fanline.services.plain_messages import event_of
from fanline.sources import Source
from fanline.store.parcels import Parcel
from fanline.testing import make_event, run_event

SOURCE = Source("depot", is_exchange=True)
CLOUD = {"specversion": "1.0", "id": "1", "source": "/a", "type": "stock.low"}
VALUES = st.none() | st.text() | st.binary() | st.integers() | st.lists(st.text(), max_size=1)


def read(body, key="stock.low", **properties):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    return event_of(Received(1, key, BasicProperties(**properties), body), SOURCE, ["stock.low"])


@pytest.mark.parametrize(
    ("event", "event_type", "data"),
    [
        (read({}, "", type="stock.low"), "stock.low", {}),
        (read({}, ""), "depot", {}),
        (read(b"\xef\xbb\xbf7", "other"), "other", 7),
        (read({"specversion": 3}), "stock.low", {"specversion": 3}),
        (read(CLOUD, "other"), "stock.low", None),
        (read(CLOUD | {"type": "unknown", "data": [1]}, "other"), "unknown", [1]),
        (read(CLOUD | {"data_base64": base64.b64encode(b"[2]").decode()}), "stock.low", [2]),
        (
            read(
                b"hi",
                content_type="text/plain",
                headers={f"cloudEvents:{n}": v for n, v in CLOUD.items()},
            ),
            "stock.low",
            "hi",
        ),
    ],
)
def test_a_message_gives_its_type_and_data(event, event_type, data):
    assert (SOURCE.plain(event.type), json.loads(event.data)) == (event_type, data)


def test_a_broken_cloud_event_says_what_it_lacks():
    with pytest.raises(Malformed, match="needs id"):
        read(CLOUD | {"id": ""}, content_type="application/cloudevents+json")


@given(
    st.binary()
    | st.fixed_dictionaries({}, optional=dict.fromkeys([*CLOUD, "time", "data_base64"], st.text())),
    st.dictionaries(
        st.sampled_from([f"ce-{n}" for n in (*CLOUD, "time", "partitionkey")]) | st.text(), VALUES
    ),
    st.text() | st.binary(),
    st.integers(0, 2**64),
)
def test_any_message_is_an_event_that_the_outbox_takes_or_malformed(body, headers, name, timestamp):
    try:
        event = read(body, name, headers=headers, message_id=name, type=name, timestamp=timestamp)
    except Malformed:
        return
    json.loads(event.data)
    assert (
        len(event.id.encode()) <= 428
        and len(json.dumps(event.headers, ensure_ascii=False).encode()) < 8192
    )
    assert "\0" not in event.id + event.type + (event.key or "")


@given(st.permutations(range(7)))
def test_parcels_come_out_whole_and_in_order_however_their_parts_arrive(order):
    sent = [Parcel("b", "a", b"x" * 2_500_000), Parcel("c", "b", b"[]"), Parcel("d", "c", b"y")]
    parts = [part for parcel in sent for part in messages.parts_of(parcel, "")]
    assembly, got = Assembly(), [Parcel("a", "", b"")]
    for _, key, body, headers, _ in (parts[n % len(parts)] for n in order):
        assembly.add(
            messages.read_part(Received(1, key, BasicProperties(headers=headers), body)), body
        )
        while parcel := assembly.take(got[-1].id):
            got.append(parcel)
    assert got[1:] == sent


def test_a_new_field_is_skipped_and_a_new_version_refused():
    def knock(**fields):
        body = json.dumps({"service": "billing"} | fields).encode()
        return messages.read(Received(1, "knock", BasicProperties(), body), messages.Knock)

    assert knock(version=1, colour="blue").service == "billing"
    with pytest.raises(messages.Unreadable, match="has version 2"):
        knock(version=2)


def test_a_handler_of_a_source_can_be_tested_without_servers():
    app, got = Consumer("app"), []
    app.external("a", source="shop")(lambda event: got.append("service"))
    app.external("a", source=Exchange("depot"))(lambda event: got.append(event.source))

    for source in ("shop", Exchange("depot")):
        assert run_event(app, make_event("a", {}, source=source)).outcome == "done"
    assert got == ["service", "depot"]


@pytest.mark.parametrize(
    ("event_type", "source"),
    [("a", ""), ("a", "two words"), ("a", 7), ("stock.*", Exchange("depot"))],
)
def test_a_source_or_type_that_could_never_match_is_refused(event_type, source):
    with pytest.raises(UsageError):
        Consumer("app").external(event_type, source=source)(lambda event: None)
