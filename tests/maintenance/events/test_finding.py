import pytest

from fanline import dead_letters
from fanline.maintenance.accounting import trace
from fanline.maintenance.events import Search, find, scanning
from fanline.maintenance.events.search import Field, read
from tests.support.waiting import eventually

APP = """
import os
from fanline import Consumer, Retry, emit_async, emit_many_async

shop = Consumer("shop", ordered=True)

@shop.transactional("order.paid", retry=Retry.after("50ms"))
async def book(events, db):
    if any(event.data.get("bad") for event in events) and not os.path.exists("mended"):
        raise ValueError(f"no account in {'the second' if os.path.exists('again') else 'one'} try")
    await emit_async(db, "order.booked", {}, event_id=f"booked-{events[0].event_id}")

@shop.transactional("order.packed")
async def ship(events, db):
    ids = [event.follow_up_id("ship") for event in events]
    await emit_many_async(db, "order.shipped", [{}] * (len(ids) + 1), event_ids=[*ids, "summary"])
"""
INSERT = "INSERT INTO fanline.outbox (event_id, event_type, payload) VALUES (%s, %s, %s)"


@pytest.mark.parametrize(
    ("payload", "condition", "matches"),
    [
        ('{"id": 7}', "id=7", True),
        ('{"id": "7"}', "id=7", True),
        ('{"id": 7.50}', "id=7.5", True),
        ('{"id": 7}', "id=007", False),
        ('{"id": 17, "n": 7}', "id=7", False),
        ('{"id": 7}', "id=seven", False),
        ('{"a": {"b": true}}', "a.b=true", True),
        ('{"a.b": null}', "a.b=null", True),
        ('{"a": 1}', "a.b=1", False),
        ('{"items": [{"sku": "x"}, {"sku": "y"}]}', "items.sku=y", True),
        ('{"items": [{"sku": "x"}, {"sku": "y"}]}', "items.0.sku=y", False),
        ('{"to": ["a=b", "c"]}', "to=a=b", True),
        (r'{"name": "Zo\u00eb \"Z\"", "note": "\u0000"}', 'name=Zoë "Z"', True),
        (r'{"name": "\u0061da", "cut": "\ud83d"}', "name=ada", True),
        ('{"name": "李", "huge": 1e999999}', "name=李", True),
        ('{"name": "50%_off"}', "name=5%", False),
        ("[1, 2]", "id=1", False),
    ],
)
async def test_a_field_is_found_however_its_json_is_written(db, payload, condition, matches):
    await db.execute(INSERT, ["e", "order.paid", payload])
    search = Search.parse((), None, None, [condition], None, None)
    assert len((await find(db, search)).events) == matches
    assert Field(*condition.split("=", 1)).is_in(read(payload.encode())) == matches


async def test_events_are_found_once_wherever_they_are(pipeline, admin, db, monkeypatch):
    pipeline.write_app(APP)
    await pipeline.declare()
    logged = await pipeline.emit("order.paid", *({"n": n, "shop": "a"} for n in range(9)), key="k")
    await db.execute(INSERT, ["7 from billing", "bill.sent from billing", '{"shop": "b"}'])
    await pipeline.relay_once()
    await pipeline.emit("order.paid", {"n": 0, "shop": "a"}, event_ids=logged[:1], key="k")
    await pipeline.relay_once()
    await pipeline.emit("order.paid", {"n": 1, "shop": "a"}, event_ids=logged[1:2], key="k")
    [waiting] = await pipeline.emit("order.paid", {"shop": "a"})
    foreign = {"event_id": "f", "event_type": "order.paid", "event_key": "k", "data": {"shop": "a"}}
    await pipeline.publish(foreign, b"shop a", exchange="", key="posts.dlq")
    await eventually(lambda: dead_letters.catch_up(pipeline.settings, db))

    async def found(**parameters):
        pages = [(await admin.get("/retry/events", params=parameters)).json()]
        while cursor := pages[-1]["cursor"]:
            assert pages[-1]["searched"] <= pages[-1]["total"]
            answer = await admin.get("/retry/events", params=parameters | {"cursor": cursor})
            pages.append(answer.json())
        return [event["event_id"] for page in pages for event in page["events"]]

    everything = [waiting, *reversed(logged), "f"]
    assert await found(where="shop=a") == everything
    monkeypatch.setattr(scanning, "STEP_ROWS", 2)
    assert await found(where="shop=a", limit=3) == everything
    assert await found(type="order.paid", since="1h", limit=1) == everything
    assert await found(key="k", limit=4) == everything[1:]
    assert await found(where=["shop=a", "n=4"]) == [logged[4]]
    assert await found(until="1h") == []
    assert [await found(id=each) for each in (waiting, "f", "nope")] == [[waiting], ["f"], []]
    assert await found(id="7") == await found(type="bill.sent") == ["7"]
    traced = (await admin.get("/retry/trace", params={"event_id": "7"})).json()
    assert (traced["event_type"], traced["source"]) == ("bill.sent", "billing")

    [row] = (await pipeline.cli("events", "list", "--where", "n=4", "--json")).json
    assert (row["event_id"], row["event_type"], row["key"]) == (logged[4], "order.paid", "k")
    for wrong in ({"where": "shop"}, {"key": ""}, {"cursor": "x"}, {"key": "\0"}, {"typo": "x"}):
        assert (await admin.get("/retry/events", params=wrong)).status_code == 422


async def test_a_trace_has_every_attempt_and_death_and_what_the_event_caused(pipeline, admin, db):
    pipeline.write_app(APP)
    await pipeline.declare()
    packed = await pipeline.emit("order.packed", {}, {}, {})
    [bad, behind] = await pipeline.emit("order.paid", {"bad": True}, {}, key="order:7")
    await pipeline.relay_once()
    await pipeline.run("shop")

    async def until_dead():
        async def is_dead():
            await dead_letters.catch_up(pipeline.settings, db)
            return await dead_letters.count(db, dead_letters.Selection())

        await eventually(is_dead)

    async def replay():
        await pipeline.cli("dlq", "replay", "--all", "--no-wait", "--yes")

    await until_dead()
    story = (await admin.get("/retry/trace/key", params={"key": "order:7"})).json()
    assert [each["event_id"] for each in story["events"]] == [bad, behind]
    assert story["events"][1]["steps"][-1]["detail"] == "held behind earlier events of its key"
    (pipeline.directory / "again").touch()
    await replay()
    await until_dead()
    (pipeline.directory / "mended").touch()
    await replay()
    await pipeline.until("SELECT count(*) FROM fanline.event_log WHERE event_id ~ '^booked'", 2)

    traced = await trace(db, bad)
    life = ["published", "failed", "failed", "dead", "replay"]
    assert [step.what for step in traced.steps] == ["emitted", *life, *life, "published", "done"]
    deaths = [step.detail for step in traced.steps if step.what == "dead"]
    assert "in one try" in deaths[0] and "in the second try" in deaths[1]
    assert [(each.event_id, each.among) for each in traced.caused] == [(f"booked-{bad}", 1)]
    printed = (await pipeline.cli("trace", "--key", "order:7")).out
    assert f"waited behind {bad}" in printed
    assert printed.index(bad) < printed.index(f"booked-{bad}") < printed.index(f"booked-{behind}")

    # In a batch, only a follow-up's id tells which event it is for.
    for event_id in packed:
        [shipped] = [each for each in (await trace(db, event_id)).caused if each.among == 1]
        assert (await trace(db, shipped.event_id)).caused_by.event_id == event_id
    cause = (await trace(db, "summary")).caused_by
    assert (cause.event_id, cause.among) == (packed[0], 3)
    assert (await admin.get("/retry/trace/key", params={"key": "nope"})).status_code == 404


async def test_a_trace_keeps_the_failures_before_a_success_and_names_the_next_try(pipeline, admin):
    pipeline.write_app("""
        from fanline import Consumer
        shop = Consumer("shop")

        @shop.external("order.paid", retry=["50ms", "50ms", "1h"])
        async def charge(event):
            if event.attempt <= event.data["failures"]:
                raise ValueError(f"declined {event.attempt}")
    """)
    await pipeline.run("shop")
    recovered, waiting = await pipeline.emit("order.paid", {"failures": 2}, {"failures": 3})

    async def steps(event_id):
        traced = (await admin.get("/retry/trace", params={"event_id": event_id})).json()
        return [step["what"] for step in traced["steps"][2:]]

    await eventually(lambda: steps(recovered), ["failed", "failed", "done"])
    await eventually(lambda: steps(waiting), ["failed", "failed", "failed", "next try"])
    for event_id, ending in ((recovered, "done"), (waiting, "next try")):
        printed = (await pipeline.cli("trace", event_id)).out
        assert all(f"attempt {n}: ValueError: declined {n}" in printed for n in (1, 2))
        assert ending in printed.splitlines()[-1]
