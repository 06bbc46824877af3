from datetime import datetime

import pytest

from fanline.errors import FanlineError, UsageError
from fanline.producers.imports.times import AmbiguousDate, TimeReader, find_zone
from fanline.producers.imports.values import BadValue

DAY, MOMENT = "2024-01-31T00:00Z", "2024-01-31T21:30Z"


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        *((cell, DAY) for cell in ("2024-01-31", "2024/1/31", "20240131", "2024年1月31日")),
        *((cell, DAY) for cell in ("31.01.2024", "1/31/2024", "31 Jan 2024", "January 31st, 2024")),
        ("05.05.2024", "2024-05-05T00:00Z"),
        ("2024-01-31T21:30:00Z", MOMENT),
        ("2024-01-31t21:30:00z", MOMENT),
        ("2024-01-31 22:30:00+01", MOMENT),
        ("2024-02-01T03:00:00+0530", MOMENT),
        ("2024-01-31 21:30:00 UTC", MOMENT),
        ("2024-01-31 16:30:00 -0500", MOMENT),
        ("1/31/2024 9:30 PM", MOMENT),
        ("1/31/2024 12:00:00 AM", DAY),
        ("Wed Jan 31 21:30:00 +0000 2024", MOMENT),
        ("Wed, 31 Jan 2024 21:30:00 GMT", MOMENT),
        ("Wed Jan 31 2024 22:30:00 GMT+0100 (Central European Time)", MOMENT),
        ("1706736600", MOMENT),
        ("1706736600.25", "2024-01-31T21:30:00.25Z"),
        ("1706736600250", "2024-01-31T21:30:00.25Z"),
    ],
)
def test_spellings(cell, expected):
    assert TimeReader()(cell) == datetime.fromisoformat(expected)


@pytest.mark.parametrize(
    "cell",
    [
        "soon",
        "2024-02-30",
        "45322",
        "2024-01-31 21:30 CST",
        "1/31/2024 25:00",
        "0001-01-01T00:00+05",
        *("Jan 2024", "2024-01", "31 Jan", "21:30", "Monday", "2024", "7"),
    ],
)
def test_what_is_no_certain_time_rejects_its_row(cell):
    with pytest.raises(BadValue):
        TimeReader()(cell)


def test_an_ambiguous_date_stops_and_names_line_value_and_option(read):
    content = "from,to,created_at\n1,2,31/01/2024\n3,4,01/02/2024\n"
    message = 'Line 3: created_at "01/02/2024" is ambiguous. Pass --date-order dmy for 1 February'
    with pytest.raises(FanlineError, match=message):
        read(content)
    assert read(content, date_order="dmy").rows[1][2].month == 2
    month_first = read(content, date_order="mdy")
    assert (month_first.rows[0][2].month, list(month_first.rejected)) == (1, [2])


@pytest.mark.parametrize("cell", ["01.02.24", "31/01/24", "31-Jan-24", "Thu 1 2 2024 9:30 PM"])
def test_two_digit_years_and_other_signs_leave_the_order_open_too(cell):
    with pytest.raises(AmbiguousDate, match="--date-order dmy"):
        TimeReader()(cell)
    assert TimeReader("dmy")(cell).year == 2024


@pytest.mark.parametrize("cell", ["2024-01-02", "2024/1/2", "2024.01.02 9:30", "Jan 2, 2024"])
def test_the_date_order_leaves_plain_dates_alone(cell):
    assert TimeReader("dmy")(cell).month == 1


def test_the_zone_applies_only_to_times_without_one():
    in_berlin = TimeReader(zone=find_zone("Europe/Berlin"))
    assert in_berlin("2024-07-01 12:00").hour == 10
    assert in_berlin("2024-07-01 12:00Z").hour == 12
    assert TimeReader(zone=find_zone("-03:30"))("2024-07-01 12:00").minute == 30
    with pytest.raises(BadValue, match="change of the clocks"):
        in_berlin("2024-10-27 02:30")


@pytest.mark.parametrize("name", ["Mars/Olympus", "../x", "Europe", "+99"])
def test_an_unknown_zone_is_a_usage_error(name):
    with pytest.raises(UsageError):
        find_zone(name)
