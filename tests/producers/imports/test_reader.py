"""A bad row costs that row alone, and is named by its line."""

import csv
import io
from datetime import UTC, datetime

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fanline.errors import FanlineError
from fanline.producers.imports import follow_pairs, reader, source
from fanline.producers.imports.source import MAX_ROW_CHARACTERS

POSTS = "id,author_id,body\n"
reuses_its_file = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ("3", "followee_id is missing"),
        (",3", "follower_id is missing"),
        ("3,NULL", "followee_id is missing"),
        ("3,1.2E+17", "was rounded"),
        (f"3,{2**53 + 2}.0", "was rounded"),
        (f"3,{2**63}", "above the largest id"),
        pytest.param("3," + "9" * 5000, "above the largest id", id="5000 digits"),
        ("3,-4", "not a whole number"),
        ("3,4.5", "not a whole number"),
        ("3,1_000", "not a whole number"),
        ("3,²", "not a whole number"),
        ("#N/A,4", "not a whole number"),
        ("3,1.000", "thousands or decimal separator"),
        ("3,ann@example.org", "an address"),
        ("3,4,5", "3 cells"),
        ('3,"4', "quote is not closed"),
        ("3,\x1b[2J", r'"\x1b[2J"'),
    ],
)
def test_a_bad_row_is_rejected_with_its_line_and_reason(read, row, reason):
    result = read(f"follower,followee\n1,2\n\n{row}\n5,6\n")
    assert result.rows == [(1, 2), (5, 6)]
    assert list(result.rejected) == [4]
    assert reason in result.rejected[4]


def test_a_bad_first_row_of_an_edge_list_is_no_title(read):
    assert read("5\n1 2\n").rejected == {1: "followee_id is missing"}


def test_ids_that_a_spreadsheet_dressed_up_are_read(read):
    assert read("from,to\n1.0,'2\n 003 ,+4\n").rows == [(1, 2), (3, 4)]


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("length", [MAX_ROW_CHARACTERS + 1, 3 * MAX_ROW_CHARACTERS])
def test_an_overlong_line_is_one_rejection(read, length, ending):
    result = read(ending.join(["1,2", "7" * length, "3,4", "x", "8" * length]))
    assert result.rows == [(1, 2), (3, 4)]
    assert list(result.rejected) == [2, 4, 5]
    assert "longer than" in result.rejected[2]


def test_a_file_that_is_one_endless_line_is_refused():
    with pytest.raises(FanlineError, match="first row is longer"):
        list(follow_pairs("/dev/zero"))


def test_a_later_line_without_end_stops_the_import(read, monkeypatch):
    monkeypatch.setattr(source, "_MAX_SKIPPED_CHARACTERS", 2 * MAX_ROW_CHARACTERS)
    with pytest.raises(FanlineError, match="no end"):
        read("1,2\n" + "7" * 3 * MAX_ROW_CHARACTERS)


def test_a_stray_quote_swallows_no_other_row(read):
    result = read(POSTS + '1,9,"oops\n2,9,plain\n3,9,"two\nlines"\n4,x,last\n', "posts")
    assert result.rows == [(2, 9, "plain"), (3, 9, "two\nlines")]
    assert list(result.rejected) == [2, 6]


def test_every_row_with_bad_quotes_is_counted(read):
    assert len(read("from,to\n" + 'x","y\n' * 3000).rejected) == 3000


def test_a_body_that_lost_its_quotes_is_not_cut_short(read):
    result = read("id,author,body,date\n1,9,one, two,2024-01-02\n2,9,one\n", "posts")
    assert (result.rows, list(result.rejected)) == ([], [2, 3])


def test_text_in_another_encoding_needs_the_option(read):
    content = (POSTS + "1,9,café\n2,9,tea\n").encode("cp1252")
    assert "--encoding" in read(content, "posts").rejected[2]
    assert read(content, "posts", encoding="cp1252").rows[0] == (1, 9, "café")


def test_json_lines_keep_late_keys_and_reject_bad_lines(read):
    late = '{"from":1,"to":3,"created_at":"2024-05-06"}\n'
    bad = f'[1]\n{{"from":1,"to":{2**53 + 1}.0}}\n{{"to":{"[" * 5000}\n{{"from":true,"to":1}}\n'
    result = read('{"from":1,"to":2}\n' * 1000 + late + bad)
    assert result.rows[-1] == (1, 3, datetime(2024, 5, 6, tzinfo=UTC))
    assert list(result.rejected) == [1002, 1003, 1004, 1005]


def test_batches_are_bounded_in_rows_and_in_size(read, monkeypatch):
    monkeypatch.setattr(reader, "BATCH_ROWS", 10)
    assert [len(b.rejections) for b in read("from,to\n" + "x,y\n" * 25).batches] == [10, 10, 5]
    monkeypatch.undo()
    wide = "from,to,note\n" + f"1,2,{'n' * 500_000}\n" * 14
    assert [len(batch.rows) for batch in read(wide).batches] == [6, 6, 2]


def test_follow_pairs_leaves_out_self_follows_and_bad_rows(saved):
    assert list(follow_pairs(saved("1 2\n3 3\n4 x\n1 2\n"))) == [(1, 2), (1, 2)]


awkward = st.text(st.sampled_from('a #",;\t\r\n\\é😀\u2028\x0c-'), min_size=1)


@reuses_its_file
@given(
    bodies=st.lists(awkward.map("b{}".format) | awkward.map("#{}b".format), min_size=1),
    separator=st.sampled_from(",;\t|"),
    body_first=st.booleans(),
    encoding=st.sampled_from(["utf-8", "utf-16"]),
)
def test_bodies_come_through_intact(read, bodies, separator, body_first, encoding):
    rows = [(number, 9, body) for number, body in enumerate(bodies)]
    text = io.StringIO()
    for row in [("id", "author", "body"), *rows]:
        csv.writer(text, delimiter=separator).writerow(row[::-1] if body_first else row)
    result = read(text.getvalue().encode(encoding), "posts")
    assert (result.rows, result.rejected) == (rows, {})


@reuses_its_file
@given(noise=st.lists(st.sampled_from([*b'12,;\t\n\r "#{}:\x00\xff'])).map(bytes))
def test_noise_never_crashes_the_reader(read, noise):
    assert read(b"from,to\n1,2\n" + noise).rows[0] == (1, 2)
    try:
        assert read(noise).batches
    except FanlineError as refusal:
        assert "cannot be read as follows" in str(refusal)
