"""Every way of saving a table gives the same rows, or a message that names the cause."""

import gzip
from datetime import UTC, datetime

import pytest

from fanline.errors import FanlineError, UsageError

BIG = 2**63 - 1
FOLLOWS = [(7, 8), (0, BIG)]
CSV = f"follower_id,followee_id\n7,8\n0,{BIG}\n"

FORMS = {
    "csv": CSV,
    "crlf": CSV.replace("\n", "\r\n"),
    "cr": CSV.replace("\n", "\r"),
    "no last line end": CSV.strip(),
    "semicolons": CSV.replace(",", ";"),
    "tabs": CSV.replace(",", "\t"),
    "spaces": CSV.replace(",", "   "),
    "spaces after commas": CSV.replace(",", ", "),
    "separator line": "sep=~\n" + CSV.replace(",", "~"),
    "separator line and no header": f"sep=;\n7;8\n0;{BIG}",
    "trailing separators": CSV.replace("\n", ",\n"),
    "blank rows": "\n,\n" + CSV.replace("8\n", "8\n  \n,\n") + ",\n\x1a",
    "titles": "Our follows from May to June\nRows,2\n\nWho,Whom\n" + CSV,
    "a date as the title": "3 March 2026\n" + CSV,
    "another sign in a name": f"follower,followee,a;b\n7,8,x\n0,{BIG},y\n",
    "code fence": f"```csv\n{CSV}```\n",
    "psql": f" followee | follower\n----+----\n 8 | 7\n {BIG} | 0\n(2 rows)\n",
    "markdown": f"| follower | followee |\n|---|---|\n| 7 | 8 |\n| 0 | {BIG} |\n",
    "quotes": f'"follower" , "followee"\n"7" , "8"\n"0" , ="{BIG}"\n',
    "edge list": f"% from here to there\n# a comment\n7 8\n// another\n0\t{BIG}\n",
    "a tab and then spaces": f"7\t8\n0  {BIG}\n",
    "aligned edge list": f"7\t\t8\n0\t{BIG}\n",
    "title over an edge list": f"All our follows\n7 8\n0 {BIG}\n",
    "header in a comment": f"# columns: Followee ID, Follower ID\n8\t7\n{BIG}\t0\n",
    "index column": f"#,followee,follower\n1,8,7\n2,{BIG},0\n",
    "spaced header": f"Followee ID Follower ID\n8 7\n{BIG} 0\n",
    "mastodon table": f"id,target_account_id,account_id\n1,8,7\n2,{BIG},0\n",
    "user and follower": f"userId,followerId\n8,7\n{BIG},0\n",
    "user and following": f"user_id,following_id\n7,8\n0,{BIG}\n",
    "names beside ids": f"follower,Follower ID,followee,Followee ID\na,7,b,8\nc,0,d,{BIG}\n",
    "a year as a column": f"followee,follower,2024\n8,7,x\n{BIG},0,y\n",
    "unused dates": f"follower,followee,since\n7,8,01/02/2024\n0,{BIG},soon\n",
    "unused text that starts with #": f"tag,follower,followee\n#a,7,8\n# note\n#b,0,{BIG}\n",
    "bad bytes in an unused column": f"from,to,n\n7,8,é\n0,{BIG},é\n".encode("cp1252"),
    "json lines": f'{{"followee":8,"follower":7}}\n\n{{"follower":"0","followee":{BIG}}}\n',
    "gzip": gzip.compress(CSV.encode()),
    "gzip in two members": gzip.compress(CSV[:9].encode()) + gzip.compress(CSV[9:].encode()),
    "gzipped utf-16": gzip.compress(CSV.encode("utf-16")),
    **{name: CSV.encode(name) for name in ("utf-8-sig", "utf-16-be", "utf-16-le", "utf-32")},
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_follows(read, form):
    result = read(FORMS[form])
    assert (result.rows, result.rejected) == (FOLLOWS, {})


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("member,buddy\n1,2\n", '"member", "buddy".*who follows whom.*--column follower_id='),
        ("Rows,1\nmember,buddy\n1,2\n", '"member", "buddy"'),
        ("user_id,friend_id,source\n1,2,3\n", "who follows whom"),
        ("follower,following,followed\n1,2,3\n", "who follows whom"),
        ("member\tnote\tbuddy\n1\t\t2\n", "who follows whom"),
        ("1,2,3\n", "3 unnamed columns"),
        ("Account address,Show boosts\nann@example.org,true\n", "Mastodon.*addresses, not ids"),
        ("ann@example.org\nbo@example.org\n", "addresses, not ids"),
        ("", "empty"),
        ("%%MatrixMarket matrix array real general\n2 1\n1\n0\n", "Matrix Market.*coordinate"),
        ("Dear reader,\nthis is a letter.\n", "neither a header"),
        ('[{"follower": 1, "followee": 2}]', "JSON Lines"),
        (b"PK\x03\x04" + bytes(50), "save the sheet as CSV"),
        (bytes(range(256)) * 9, "cannot be read as follows"),
        (gzip.compress(CSV.encode())[:-12], "truncated"),
        (gzip.compress(CSV.encode())[:-8] + bytes(8), "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "bytes",
)
def test_a_file_that_leaves_doubt_is_refused(read, content, cause):
    with pytest.raises(FanlineError, match=cause):
        read(content)


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        ("member,buddy\n8,7\n", {"follower": "Buddy", "followee_id": "member"}),
        ("member,buddy\n8,7\n", {"follower": "2", "followee": "1"}),
        ("member,buddy\n8,7\n", {"follower": "buddy"}),
        ("1,8,7\n", {"follower": "3", "followee": "2"}),
        ("follower,followee,created_at\n7,8,01/02/2024\n", {"created_at": ""}),
    ],
)
def test_columns_can_be_picked(read, content, columns):
    assert read(content, columns=columns).rows == [(7, 8)]


def test_a_date_can_be_picked_in_an_edge_list(read):
    result = read("7 8 2024-05-06\n", columns={"created_at": "3"})
    assert result.rows == [(7, 8, datetime(2024, 5, 6, tzinfo=UTC))]


@pytest.mark.parametrize("columns", [{"follower": "fan"}, {"follower": "3", "followee": "1"}])
def test_a_pick_must_name_a_column(read, columns):
    with pytest.raises(FanlineError, match=r'does not name exactly one column.*"followee_id"'):
        read(CSV, columns=columns)


@pytest.mark.parametrize(
    "options",
    [
        {"columns": {"fan": "1"}},
        {"columns": {"follower": ""}},
        {"encoding": "klingon"},
        {"encoding": "hex"},
        {"separator": "ab"},
    ],
)
def test_a_wrong_option_is_a_usage_error(read, options):
    with pytest.raises(UsageError):
        read(CSV, **options)


@pytest.mark.parametrize(
    ("form", "value", "follows"),
    [
        ("pattern symmetric", "", [(2, 1), (1, 2), (3, 2), (2, 3)]),
        ("real symmetric", " 0.5", [(2, 1), (1, 2), (3, 2), (2, 3)]),
        ("integer general", " 1", [(2, 1), (3, 2)]),
    ],
)
def test_a_matrix_market_file_gives_its_entries_and_not_its_size(read, form, value, follows):
    entries = "".join(f"{pair}{value}\n" for pair in ("2 1", "3 2", "3 3"))
    result = read(f"%%MatrixMarket matrix coordinate {form}\n% A graph\n3 4 3\n{entries}")
    assert (result.rows, result.rejected, result.batches[0].self_follows) == (follows, {}, 1)


def test_any_sign_can_be_the_separator(read):
    assert read("7:8\n", separator=":").rows == [(7, 8)]


def test_a_header_alone_is_an_empty_table(read):
    assert read("follower,followee\n").rows == []


def test_users_may_be_a_bare_list(read):
    assert read("4\n5\n", "users").rows == [(4,), (5,)]
