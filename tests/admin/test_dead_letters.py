import asyncio
import json

import httpx

from tests.admin.billing import OPEN

LETTERS = "/retry/dead-letters"
LINES = {"accept": "application/x-ndjson"}
TO_EUROS = [{"op": "replace", "path": "/data/currency", "value": "EUR"}]


async def ok(request):
    response = await request
    assert response.status_code == 200, response.text
    return response.json()


async def test_letters_are_archived_listed_grouped_and_exported(billing, admin):
    await billing.dead_letter(range(5))
    first = await ok(admin.get(LETTERS, params={"limit": 3, "task_type": "billing"}))
    rest = await ok(admin.get(LETTERS, params={"limit": 2, "before": first["next_before"]}))
    events = [letter["event_id"] for page in (first, rest) for letter in page["dead_letters"]]
    assert (events, first["total"], rest["next_before"]) == (
        ["e4", "e3", "e2", "e1", "e0"],
        5,
        None,
    )
    for query, total in (("error=CURRENCY", 5), ("consumer=other", 0), ("until=1h", 0)):
        assert (await ok(admin.get(f"{LETTERS}?{query}")))["total"] == total
    [group] = (await ok(admin.get(f"{LETTERS}/groups")))["groups"]
    assert (group["count"], group["error_type"]) == (5, "ValueError")
    exported = await admin.get(f"{LETTERS}/export?event_id=e1&event_id=e2")
    assert [json.loads(line)["event_id"] for line in exported.text.splitlines()] == ["e1", "e2"]
    assert len((await admin.get(f"{LETTERS}/export?format=csv")).text.splitlines()) == 6
    actions = (await ok(admin.get(f"{LETTERS}/history")))["actions"]
    assert [(a["action"], a["actor"], a["letters"]) for a in actions] == [
        ("export", "api@127.0.0.1", 5),
        ("export", "api@127.0.0.1", 2),
    ]

    for method, path, status, words in (
        ("POST", "/discard", 422, "Say which letters"),
        ("POST", "/retry", 422, "Say which letters"),
        ("POST", "/discard?all=true&consumr=other", 422, "consumr"),
        ("POST", "/discard?consumer=", 422, "no filter"),
        ("POST", "/discard?id=1&id=99", 404, "99"),
        ("POST", "/99/retry", 404, "99"),
        ("POST", "/retry?all=true&rate=0", 422, "rate"),
        ("PATCH", "?all=true", 422, "no JSON patch"),
        ("DELETE", "?include_open=true&older_than_hours=nan", 422, "older_than_hours"),
        ("DELETE", "?include_open=true&older_than_hours=-1", 422, "older_than_hours"),
        ("GET", "?since=yesterday", 422, "no time"),
        ("GET", "?error=%00", 422, "no filter"),
        ("GET", "?limit=1001", 422, "limit"),
        ("GET", "/99/body", 404, "99"),
        ("GET", f"/{2**63}", 422, "letter_id"),
        ("GET", "/" + "9" * 5000, 422, "letter_id"),
    ):
        refused = await admin.request(method, LETTERS + path)
        assert refused.status_code == status and words in refused.json()["detail"], refused.text
    assert await billing.pipeline.value(OPEN) == 5


async def test_an_edit_keeps_the_original_and_refuses_to_overwrite_another(billing, admin):
    await billing.dead_letter([1, 2])
    await billing.until_open(2)
    letter = await ok(admin.get(f"{LETTERS}/1"))
    new, seen = letter["body"].replace('"XXX"', "1.10"), {"if-match": letter["etag"]}
    assert (await ok(admin.put(f"{LETTERS}/1/body", content=new, headers=seen)))["edited"] == 1
    assert (await admin.put(f"{LETTERS}/1/body", content="{}", headers=seen)).status_code == 412
    assert (await admin.put(f"{LETTERS}/1/body", content="{")).status_code == 409
    assert (await admin.get(f"{LETTERS}/1/body")).text == new
    assert (await admin.get(f"{LETTERS}/1/body?original=true")).text == letter["body"]
    await ok(admin.post(f"{LETTERS}/1/restore"))
    assert (await ok(admin.patch(f"{LETTERS}?all=true&dry_run=true", json=TO_EUROS)))["edited"] == 2
    assert (await admin.get(f"{LETTERS}/1/body")).text == letter["body"]


async def test_a_purge_spares_open_and_recent_letters(billing, admin):
    await billing.dead_letter(range(1, 5))
    await billing.until_open(4)
    await ok(admin.post(f"{LETTERS}/discard?id=1&id=2"))
    assert (await admin.post(f"{LETTERS}/1/retry")).status_code == 409
    await billing.pipeline.rows(
        """UPDATE fanline.dead_letters SET dead_at = dead_at - interval '25 hours',
               resolved_at = resolved_at - interval '25 hours' WHERE id IN (1, 3)"""
    )
    left = "SELECT array_agg(id ORDER BY id) FROM fanline.dead_letters"
    for query, purged, discarded, kept in (
        ("include_open=true&dry_run=true", 2, 1, [1, 2, 3, 4]),
        ("older_than_hours=24", 1, 0, [2, 3, 4]),
        ("older_than_hours=24&include_open=true", 1, 1, [2, 4]),
    ):
        result = await ok(admin.delete(f"{LETTERS}?{query}"))
        assert (result["purged"], result["discarded"]) == (purged, discarded)
        assert await billing.pipeline.value(left) == kept
    barred = "SELECT array_agg(event_id ORDER BY event_id) FROM fanline.inbox WHERE discarded"
    assert await billing.pipeline.value(barred) == ["e1", "e2", "e3"]


async def test_a_replay_halts_is_cancelled_with_its_request_and_finishes(billing):
    billing.work()
    await billing.dead_letter(range(200))
    url = await billing.serve()
    await billing.until_open(200)
    async with httpx.AsyncClient(base_url=url, trust_env=False, timeout=60) as admin:
        halted = await ok(admin.post(f"{LETTERS}/retry?all=true"))
        assert (halted["outcome"], halted["replayed"], halted["done"]) == ("halted", 5, 0)
        await billing.until_open(200)

        assert (await ok(admin.patch(f"{LETTERS}?all=true", json=TO_EUROS)))["edited"] == 200
        one = await ok(admin.post(f"{LETTERS}/1/retry?wait=true"))
        assert (one["outcome"], await billing.ledger()) == ("finished", [0])

        slowly = f"{LETTERS}/retry?all=true&rate=5"
        async with admin.stream("POST", slowly, headers=LINES) as stream:
            async for line in stream.aiter_lines():
                if json.loads(line)["progress"]["done"]:
                    break
        await billing.until_no_replay_runs()
        left = await billing.pipeline.value(OPEN)
        assert left > 150

        last = await admin.post(f"{LETTERS}/retry?all=true&limit={left - 100}", headers=LINES)
        assert json.loads(last.text.splitlines()[-1])["result"]["outcome"] == "finished"

        interrupted = asyncio.create_task(ok(admin.post(slowly)))
        await billing.pipeline.until(f"SELECT ({OPEN}) < 100", True)
        assert await billing.server.terminate() == 0
        assert (await interrupted)["outcome"] == "cancelled"
    await billing.until_the_replayed_are_done()
    assert "Traceback" not in billing.server.log
