"""Browsing, editing, discarding, purging and exporting."""

import base64
import csv
import io
import json
from datetime import UTC, datetime, timedelta

import pytest

from fanline import dead_letters as dlq
from fanline.dead_letters import ReplayOptions, Selection
from fanline.errors import FanlineError, UsageError
from fanline.store.dead_letter_actions import recent
from tests.dead_letters.archive import ANY, death, envelope

NOW = datetime.now(UTC)


async def exported(db, form="jsonl"):
    return b"".join([piece async for piece in dlq.export(db, ANY, form, actor="ada")])


async def test_filters_groups_and_pages(archive, db):
    await archive.arrive("a", "b", headers=death(at=NOW - timedelta(days=2)))
    await archive.arrive("c", headers=death(error="100%_off", at=NOW))
    await archive.arrive("f", headers=death(at=NOW))
    await archive.arrive("d", headers=death(place="app.py:9 in pay"))
    await archive.arrive(envelope("e", event_type="sent"), headers=death("mail", "OSError"))
    largest, *others = await dlq.groups(db, Selection())

    assert (largest.count, largest.error, [group.count for group in others]) == (
        3,
        "price",
        [1, 1, 1],
    )
    assert (largest.first_at, largest.last_at) == (NOW - timedelta(days=2), NOW)
    for filters, expected in [
        ({"group": largest.group}, "fba"),
        ({"consumer": "mail"}, "e"),
        ({"event_type": "sent"}, "e"),
        ({"reason": "crash"}, ""),
        ({"error": "%_"}, "c"),
        ({"error": "oserror"}, "e"),
        ({"since": dlq.moment("1d"), "consumer": "shop"}, "dfc"),
        ({"until": dlq.moment("1d")}, "ba"),
        ({"ids": (1,), "event_ids": ("d",)}, "da"),
    ]:
        assert "".join(x.event_id for x in await dlq.page(db, Selection(**filters))) == expected
    assert [x.id for x in await dlq.page(db, ANY, limit=2, before=4)] == [3, 2]


async def test_a_page_reads_no_more_letters_than_it_shows(archive, db):
    await archive.arrive(*(f"dead{n}" for n in range(2000)))
    await archive.complete(*(f"other{n}" for n in range(2000)))
    await db.execute("ANALYZE fanline.dead_letters, fanline.inbox")
    read = """SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables
              WHERE relname = 'dead_letters'"""
    async with db.transaction():
        ((before,),) = await archive.rows(read)
        assert len(await dlq.page(db, Selection(), limit=10)) == 10
        ((after,),) = await archive.rows(read)

    assert 10 <= after - before < 20


@pytest.mark.parametrize("bad", [{"consumer": ""}, {"error": "\0"}, {"ids": (2**63,)}])
def test_a_filter_that_means_nothing_is_refused(bad):
    with pytest.raises(UsageError):
        Selection(**bad)


async def test_a_discard_bars_late_copies_and_is_recorded(archive, db):
    await archive.arrive("a", "done", b"junk")
    await archive.complete("done")

    assert await dlq.discard(db, Selection(), actor="ada", note="test orders") == 2
    await archive.arrive("a")

    assert await archive.states() == {"a": "discarded", "done": "done", None: "discarded"}
    inbox = dict(await archive.rows("SELECT event_id, discarded FROM fanline.inbox"))
    assert inbox == {"a": True, "done": False}
    (action,) = json.loads(bytes((await archive.all())[0].actions))
    assert (action["action"], action["actor"], action["note"]) == ("discard", "ada", "test orders")
    assert datetime.fromisoformat(action["at"]) > NOW


async def test_purge_and_expiry_delete_only_what_was_resolved_in_time(archive, db):
    await archive.arrive("open", "late", "a", "b", "c", headers=death(at=NOW - timedelta(days=90)))
    await archive.complete("late")
    await dlq.discard(db, Selection(event_ids=("a", "b", "c")), actor="ada")

    earlier = Selection(state="any", resolved_before=NOW)
    assert await dlq.expire(db, NOW) == await dlq.purge(db, earlier, actor="bo") == 0
    assert await dlq.expire(db, datetime.now(UTC), limit=2) == 2
    assert await dlq.purge(db, ANY, actor="bo") == 2
    assert await archive.states() == {"open": "open"}
    assert [(x["action"], x["actor"], x["letters"]) for x in await recent(db, 9)] == [
        ("purge", "bo", 2),
        ("discard", "ada", 3),
    ]


async def test_an_edit_makes_junk_replayable_and_keeps_the_original(archive, db, database_settings):
    await archive.subscribe()
    headers = death()
    await archive.arrive(b"\xffjunk", "taken", headers=headers)
    for body, why in [(b"{", "no event envelope"), (envelope("taken"), "Another letter")]:
        with pytest.raises(FanlineError, match=why):
            await dlq.edit(db, 1, body, actor="ada")
    await dlq.edit(db, 1, envelope("mended", 1), actor="ada")
    with pytest.raises(FanlineError, match="event_id must stay"):
        await dlq.edit(db, 1, envelope("other"), actor="ada")
    with pytest.raises(FanlineError, match="meanwhile"):
        await dlq.edit(db, 1, envelope("mended", 9), actor="bo", based_on=b"\xffjunk")
    await dlq.restore(db, 1, actor="ada")
    assert (await archive.all())[0].head == b"\xffjunk"
    await dlq.edit(db, 1, envelope("mended", 2), actor="ada")
    await archive.arrive(b"\xffjunk", headers=headers)

    await dlq.replay(database_settings, Selection(ids=(1,)), ReplayOptions(wait=False), actor="bo")

    assert await archive.rows("SELECT event_id, payload FROM fanline.outbox") == [("mended", 2)]
    first, _ = map(json.loads, (await exported(db)).splitlines())
    assert base64.b64decode(first["original_body_base64"]) == b"\xffjunk"
    assert [x["action"] for x in first["actions"]] == ["edit", "restore", "edit", "replay"]


async def test_a_patch_changes_what_it_fits_and_nothing_else(archive, db):
    exact = b'{"event_id":"%s","event_type":"t","data":{"unit":"eur","n":0.10000000000000000001}}'
    await archive.arrive(exact % b"a", exact % b"b", envelope("c", {"unit": "USD"}), b"junk")
    document = b"""[{"op": "test", "path": "/data/unit", "value": "eur"},
                    {"op": "replace", "path": "/data/unit", "value": []},
                    {"op": "add", "path": "/data/unit/-", "value": "EUR"}]"""

    preview = await dlq.patch(db, Selection(), document, actor="ada", dry_run=True)
    assert '-    "unit": "eur",' in preview.previews[0]["diff"]
    assert all(letter.original_body_bytes is None for letter in await archive.all())
    result = await dlq.patch(db, Selection(), document, actor="ada")

    assert (result.edited, result.skipped) == (preview.edited, preview.skipped) == (2, 2)
    assert (await archive.all())[1].head == (exact % b"b").replace(b'"eur"', b'["EUR"]')


@pytest.mark.parametrize(
    "document",
    [b"", b"{}", b"[1]", b'[{"op": "fly", "path": ""}]', b'[{"op": "add", "path": "/a"}]',
     b'[{"op": "remove", "path": 5}]', b"[" * 100_000,
     json.dumps([{"op": "copy", "from": "/data", "path": "/data/a"}] * 40).encode()],
    ids=range(8),
)  # fmt: skip
async def test_a_bad_patch_is_refused_before_any_letter_is_read(document):
    with pytest.raises(UsageError):
        await dlq.patch(None, Selection(), document, actor="ada")


async def test_exports_are_exact_in_json_and_inert_in_csv(archive, db):
    bodies = [b"=1+1", b" \n@SUM(A1)", b'a;"=1"', bytes(range(256)) * 20_000]
    await archive.arrive(*bodies, headers=death(error="-2+3", error_type="+x"))

    lines = map(json.loads, (await exported(db)).splitlines())
    assert [base64.b64decode(line["body_base64"]) for line in lines] == bodies
    rows = list(csv.DictReader(io.StringIO((await exported(db, "csv")).decode("utf-8-sig"))))
    assert [row["body"] for row in rows[:3]] == ["'=1+1", "' \n@SUM(A1)", 'a;"=1"']
    assert (rows[0]["error"], rows[0]["error_type"]) == ("'-2+3", "'+x")
    assert rows[3]["body"].endswith("[cut]") and len(rows[3]["body"]) < 32_767
