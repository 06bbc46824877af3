import subprocess
import sys
from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal
from uuid import UUID

import msgspec
import pydantic
import pytest
from django.utils.safestring import mark_safe

from fanline.errors import UsageError
from fanline.event import MAX_PAYLOAD_BYTES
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
