import math
import re
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import Annotated, Any
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec
import pydantic
import pytest
from django.utils.safestring import mark_safe

from fanline import emit
from fanline.errors import Permanent, UsageError
from fanline.event import MAX_PAYLOAD_BYTES
from fanline.jobs import checkpoint_json
from fanline.payload import encode_payload, payload_decoder

VALUES = {
    "id": UUID(int=2**127 + 1),
    "day": date(2031, 2, 28),
    "at": datetime(2031, 2, 28, 1, 2, 3, 456789, UTC),
    "total": Decimal("12345678901234567890.10"),
}


@dataclass
class Plain:
    id: UUID
    day: date
    at: datetime
    total: Decimal


class Struct(msgspec.Struct):
    id: UUID
    day: date
    at: datetime
    total: Decimal


class Model(pydantic.BaseModel, strict=True, extra="forbid"):
    id: UUID
    day: date
    at: datetime
    total: Decimal
    note: str = pydantic.Field("", alias="Note")

    @pydantic.computed_field
    def year(self) -> int:
        return self.day.year


def there_and_back(kind, value):
    return payload_decoder(kind)(msgspec.Raw(encode_payload(value)))


@pytest.mark.parametrize("received", [Plain, Struct, Model])
@pytest.mark.parametrize("sent", [dict, Plain, Struct, Model])
def test_uuids_dates_and_decimals_survive(sent, received):
    back = there_and_back(received, sent(**VALUES))
    assert back == received(**VALUES)
    assert str(back.total) == "12345678901234567890.10"


def test_models_may_be_nested_in_other_types():
    models = {"first": [Model(**VALUES, Note="n")]}
    assert there_and_back(dict[str, list[Model]], models) == models
    with pytest.raises(msgspec.ValidationError):
        there_and_back(list[Model], [{}])


def test_rendered_text_is_text():
    assert encode_payload([mark_safe("<b>")]) == b'["<b>"]'


def test_what_json_cannot_hold_is_refused():
    (loop := []).append(loop)
    for data in (object(), loop, "\ud800"):
        with pytest.raises(UsageError, match="cannot be sent as JSON"):
            encode_payload(data)
    with pytest.raises(UsageError, match="emit its key"):
        encode_payload("x" * MAX_PAYLOAD_BYTES)


def model(kind, value, default=..., **config):
    """An instance of a model whose one field `x` has this type."""
    made = pydantic.create_model("Holder", x=(kind, default), __config__=config)
    return made(x=value)


@dataclass
class Box:
    x: Any


class Pet(pydantic.BaseModel):
    name: str


class Dog(Pet):
    tricks: int


@dataclass
class Crate(Box):
    y: int


class Tree(pydantic.BaseModel):
    below: list["Tree"] = []


class Oak(Tree):
    age: int


def written_as(kind, function):
    return Annotated[kind, pydantic.PlainSerializer(function)]


SECRET, NAN = pydantic.SecretStr("hunter2"), float("nan")
NAIVE = VALUES["at"].replace(tzinfo=None)
HIDDEN = pydantic.Field(0, exclude=True)
REFUSED = [
    (model(pydantic.SecretStr, "hunter2"), "`data.x` is a secret"),
    (model(list[pydantic.SecretBytes], [b"hunter2"]), "`data.x[0]` is a secret"),
    (model(pydantic.Secret[int], 7), "`data.x` is a secret"),
    (model(dict, {"k": SECRET}), "`data.x['k']` is a secret"),
    (Box([model(Box, Box(SECRET))]), "`data.x[0].x.x` is a secret"),
    (pydantic.RootModel[list[pydantic.SecretStr]](["hunter2"]), "`data[0]` is a secret"),
    (pydantic.create_model("Open", __config__={"extra": "allow"})(k=SECRET), "`data.k` is a"),
    ({"k": SECRET}, "`data['k']` is a secret"),
    (NAN, "`data` is NaN"),
    ({"k": (1.5, -math.inf)}, "`data['k'][1]` is NaN"),
    (Box({math.inf}), "`data.x[0]` is NaN"),
    ({NAN: 1}, "`a key of data` is NaN"),
    (Struct(**VALUES | {"total": Decimal("sNaN")}), "`data.total` is NaN"),
    ([Decimal("-Infinity")], "`data[0]` is NaN"),
    (model(float | None, NAN), "`data.x` is NaN"),
    (model(float, math.inf, ser_json_inf_nan="constants"), "`data.x` is NaN"),
    ({1: "a", "1": "b"}, "`data` has keys that are the same"),
    (model(dict[int | str, int], {1: 1, "1": 2}), "`data.x` has keys that are the same"),
    (model(int, 5, HIDDEN), "`data.x` would be left out"),
    (model(Any, [model(int, 5, HIDDEN)]), "`data.x[0].x` would be left out"),
    (model(dict[int, Pet], {1: Dog(name="Rex", tricks=2)}), "`data.x[1].tricks` would be left"),
    (model(Box, Crate(1, 2)), "`data.x.y` would be left out"),
    (Tree(below=[Oak(age=300)]), "`data.below[0].age` would be left out"),
    (model(written_as(float, round), 1.5), "`data.x` would come back changed"),
    (model(list[written_as(str, lambda _: "***")], ["hunter2"]), "`data.x` would come back"),
    (model(int, 5, pydantic.Field(0, serialization_alias="X")), "`data.x` would come back"),
    ([datetime(1880, 1, 1, tzinfo=ZoneInfo("Europe/Paris"))], "`data[0]` has an offset"),
    (model(bytes, b"\xff"), "cannot be sent as JSON"),
    (10**5000, "cannot be sent as JSON"),
]
KEPT = [
    (Any, {"none": None, "text": "NaN Infinity", "large": [1.7e308, -(2**200)]}),
    (dict[int, float], {1: 0.1, 2: 5e-324}),
    (dict[UUID, set[int]], {VALUES["id"]: {1, 2}}),
    (tuple[bytes, datetime, timedelta], (b"\xcb\x7f", NAIVE, timedelta(1, 2, 3))),
    (datetime, datetime(1950, 1, 1, tzinfo=ZoneInfo("Europe/Paris"))),
    (None, model(int, 0, HIDDEN)),
    (None, model(Pet | Dog, Dog(name="Rex", tricks=2))),
    (None, model(list[Pet], [Pet(name="Rex")])),
    (None, model(dict[str, Any], {"k": [None, 1.5]})),
    (None, model(pydantic.HttpUrl, "https://example.com/")),
    (None, model(pydantic.Json[dict[str, int]], '{"k": 1}')),
    (None, model(written_as(datetime, datetime.timestamp), VALUES["at"])),
    (None, model(written_as(pydantic.SecretStr, lambda x: x.get_secret_value()), "revealed")),
]


@pytest.mark.parametrize(("data", "words"), REFUSED, ids=range(len(REFUSED)))
def test_what_would_arrive_changed_is_refused_with_its_place(data, words):
    with pytest.raises(UsageError, match=re.escape(words)) as refusal:
        emit(None, "order.paid", data)  # With no connection, since no SQL may run.
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(("kind", "data"), KEPT, ids=range(len(KEPT)))
def test_the_rest_arrives_equal(kind, data):
    assert there_and_back(kind or type(data), data) == data


def test_a_models_lazy_field_is_not_used_up_by_the_check():
    assert encode_payload(model(Iterable[int], iter([1, 2]))) == b'{"x":[1,2]}'


def test_a_checkpoint_is_refused_likewise():
    with pytest.raises(Permanent, match="is NaN"):
        checkpoint_json({"mean": NAN})


def test_a_type_that_no_event_could_fit_is_refused_at_once():
    class Ordinary:
        pass

    for kind in (Ordinary, list[Ordinary], Plain(**VALUES)):
        with pytest.raises(UsageError, match="Pass a dataclass"):
            payload_decoder(kind)


def test_mypy_knows_the_type_of_an_events_data(tmp_path):
    source = """
from dataclasses import dataclass
from fanline import Consumer, Event

@dataclass
class Order:
    total: int

billing = Consumer("billing")

@billing.external("order.paid", data=Order)
def charge(event: Event[Order]) -> int:
    print(event.data.totl)  # wrong
    return event.data.total

def untyped(event: Event, text: Event[str]) -> None:
    print(event.data["anything"])
    charge(text)  # wrong
    billing.external("order.paid", concurrency="2")  # wrong
"""
    (tmp_path / "app.py").write_text(source)
    # Reading fanline's dependencies would take most of the time, and change nothing.
    (tmp_path / "mypy.ini").write_text(
        "[mypy]\nstrict = True\nfollow_imports = silent\n"
        "[mypy-psycopg.*,psycopg_pool.*,sqlalchemy.*,pydantic.*,pydantic_settings.*,asgiref.*]\n"
        "follow_imports = skip\n"
    )
    checked = subprocess.run(
        [sys.executable, "-m", "mypy", "app.py"], cwd=tmp_path, capture_output=True, text=True
    )
    errors = [int(line.split(":")[1]) for line in checked.stdout.splitlines() if ": error:" in line]
    assert errors == [n for n, line in enumerate(source.split("\n"), 1) if "# wrong" in line]
