import pytest

from fanline.producers.ids import MAX_ID, parse_id


@pytest.mark.parametrize("number", [0, 7, 10**18 - 1, 10**18, MAX_ID - 10**9, MAX_ID])
def test_an_id_is_a_number_or_its_digits(number):
    assert parse_id(number) == parse_id(str(number)) == number


@pytest.mark.parametrize(
    "given",
    [-1, MAX_ID + 1, str(MAX_ID + 1), "9" * 5000, "", "+1", "1\n", "\u0663", 1.0, True, None],
)
def test_nothing_else_is_an_id(given):
    assert parse_id(given) is None
