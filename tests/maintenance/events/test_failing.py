from fanline import dead_letters
from fanline.maintenance.accounting import audit, trace
from tests.maintenance.events.retry_queue import end_wait
from tests.support.waiting import eventually

APP = """
import os
from fanline import Consumer, Retry, RetryAfter, Unavailable

shop = Consumer("shop", ordered=True)

def ran(event):
    with open("calls", "a") as calls:
        print(event.data["n"], event.attempt, file=calls)
    return not os.path.exists("mended")

@shop.external("order.paid", retry=Retry.after("1h", "50ms"))
async def charge(event):
    if ran(event) and "error" in event.data:
        raise ValueError(event.data["error"])

@shop.external("order.sent", rate="100/s", per=lambda event: event.data["tenant"])
async def notify(event):
    if ran(event):
        raise Unavailable("Too many requests", retry_after="3h")

@shop.on_dead("order.paid")
async def tell(event, error, db):
    await db.execute("INSERT INTO told VALUES (%s)", [event.data["n"]])
"""
DONE = "SELECT count(*) FROM fanline.inbox WHERE event_type LIKE 'order.%%'"


async def start(pipeline):
    pipeline.write_app(APP)
    await pipeline.rows("CREATE TABLE told (n integer)")
    await pipeline.run("shop")


def calls(pipeline):
    lines = (pipeline.directory / "calls").read_text().splitlines()
    return [tuple(map(int, line.split())) for line in lines]


async def until_totals(admin, **totals):
    async def read():
        return (await admin.get("/retry/failing")).json()["totals"]

    await eventually(read, {"retrying": 0, "parked": 0, "held": 0} | totals)
    return (await admin.get("/retry/failing")).json()


async def post(admin, action, **parameters):
    answer = await admin.post(f"/retry/failing/{action}", params=parameters)
    assert answer.status_code == 200, answer.text
    return answer.json()


async def duplicates(pipeline):
    return (await pipeline.counts("shop")).get("duplicate", 0)


async def test_a_retry_now_runs_what_was_shown_and_spends_each_attempt_once(pipeline, admin, db):
    await start(pipeline)
    [first, _] = await pipeline.emit(
        "order.paid",
        *({"n": n, "error": f"no price for item {n}"} for n in (1, 2)),
        keys=["a", "b"],
    )
    await pipeline.emit("order.paid", {"n": 3}, key="a")
    shown = await until_totals(admin, retrying=2, held=1)
    retrying, held = shown["groups"]
    assert (retrying["label"], retrying["count"]) == ("ValueError: no price for item …", 2)
    assert first in retrying["example_ids"] and retrying["next_try_at"] > retrying["since"]
    assert (held["state"], held["can_retry"]) == ("held", False)
    assert held["label"].startswith("Events for the order.paid handler, held for an earlier")

    await pipeline.emit("order.paid", {"n": 4, "error": "no price for item 4"})
    await until_totals(admin, retrying=3, held=1)
    chosen = {"group": retrying["group"], "as_of": shown["as_of"]}
    assert (await post(admin, "retry", **chosen, dry_run=True))["changed"] == 2
    assert (await post(admin, "retry", **chosen))["changed"] == 2
    assert (await post(admin, "retry", group=held["group"]))["skipped"] == 1

    await eventually(lambda: len(calls(pipeline)), 7)
    await end_wait(pipeline, "shop", 3)
    await eventually(lambda: duplicates(pipeline), 2)
    await eventually(lambda: len(calls(pipeline)), 9)
    assert sorted(calls(pipeline)) == [(n, attempt) for n in (1, 2, 4) for attempt in (1, 2, 3)]
    steps = [step.what for step in (await trace(db, first)).steps]
    assert steps[:6] == ["emitted", "published", "failed", "retry now", "published", "failed"]


async def test_a_retry_now_ends_a_long_retry_after_for_that_tenant_alone(pipeline, admin):
    await start(pipeline)
    [acme, _] = await pipeline.emit("order.sent", {"n": 1, "tenant": "a"}, {"n": 2, "tenant": "b"})
    await pipeline.until("SELECT count(*) FROM fanline.gates WHERE paused_until > now()", 2)
    await pipeline.emit("order.sent", {"n": 3, "tenant": "b"})
    await pipeline.rows(
        "INSERT INTO fanline.outbox (event_type, timer, available_at) "
        "VALUES ('order.paid', 'remind', now() + '1 day')"
    )
    shown = await until_totals(admin, parked=2, held=1)
    assert ({each["per"] for each in shown["limits"]}, shown["timers_pending"]) == ({"a", "b"}, 1)
    printed = (await pipeline.cli("failing", "list")).out
    assert "Unavailable: Too many requests" in printed and "remind" in printed

    [(behind,)] = await pipeline.rows("SELECT event_id FROM fanline.held")
    await pipeline.emit("order.sent", *({"n": n, "tenant": "b"} for n in (4, 5)))
    await until_totals(admin, parked=2, held=3)
    plan = await post(admin, "retry", event_id=behind, dry_run=True)
    assert (plan["changed"], plan["released"]) == (1, 2)
    assert (await post(admin, "retry", state="parked", consumer="shop", dry_run=True))[
        "released"
    ] == 3
    assert (await post(admin, "retry", consumer="shop", dry_run=True))["released"] == 0
    asked = (await pipeline.cli("failing", "retry", behind, code=2)).err
    assert "releases up to 2 other held events" in asked

    (pipeline.directory / "mended").touch()
    assert "pass --yes" in (await pipeline.cli("failing", "retry", acme, code=2)).err
    partly = await pipeline.cli("failing", "retry", acme, "nosuch", "--yes", code=1)
    assert "Retried 1 event" in partly.out and "matches nosuch." in partly.err
    assert (await post(admin, "give-up", event_id="nosuch"))["unmatched_ids"] == ["nosuch"]
    await pipeline.until(DONE, 1)
    await until_totals(admin, parked=1, held=3)
    assert (await post(admin, "retry", consumer="shop"))["changed"] == 4
    await pipeline.until(DONE, 5)
    assert sorted(calls(pipeline)) == [(1, 1), (1, 1), (2, 1), (2, 1), (3, 1), (4, 1), (5, 1)]
    assert await pipeline.value("SELECT count(*) FROM fanline.outbox") == 1

    for wrong in ({}, {"group": ""}, {"consumer": "shop", "as_of": "soon"}):
        assert (await admin.post("/retry/failing/retry", params=wrong)).status_code == 422


async def test_what_is_given_up_runs_only_when_replayed_and_then_in_order(pipeline, admin, db):
    await start(pipeline)
    large = {"n": 1, "error": "no", "padding": "x" * 1_100_000}
    [first, *_] = await pipeline.emit("order.paid", large, {"n": 2}, {"n": 3}, key="a")
    await pipeline.emit("order.sent", {"n": 9, "tenant": "a"})
    await until_totals(admin, retrying=1, parked=1, held=2)
    assert (await post(admin, "give-up", consumer="shop", dry_run=True))["changed"] == 4
    assert await pipeline.value("SELECT count(*) FROM fanline.dead_letters") == 0

    (pipeline.directory / "mended").touch()
    assert (await post(admin, "give-up", consumer="shop"))["changed"] == 4
    await until_totals(admin)
    await end_wait(pipeline, "shop", 1)
    await eventually(lambda: duplicates(pipeline), 1)
    await pipeline.until("SELECT array_agg(n ORDER BY n) FROM told", [1, 2, 3])
    assert sorted(calls(pipeline)) == [(1, 1), (9, 1)]
    [account] = await audit(pipeline.settings)
    assert (account.dead, account.waiting, account.unaccounted) == (4, 0, 0)
    steps = [(step.what, step.detail) for step in (await trace(db, first)).steps]
    assert [what for what, _ in steps[2:]] == ["failed", "give up", "dead"]
    assert steps[-1][1].endswith("given_up: ValueError: no")

    letters = await dead_letters.page(db, dead_letters.Selection(event_type="order.paid"))
    for letter in sorted(letters, key=lambda each: each.event_id == first):
        await pipeline.cli("dlq", "replay", letter.id, "--no-wait", "--yes")
    await pipeline.until(DONE, 3)
    assert calls(pipeline)[2:] == [(1, 1), (2, 1), (3, 1)]


async def test_what_waits_for_a_paused_consumer_is_told(pipeline, admin, db):
    pipeline.write_app(APP)
    await pipeline.declare()
    await pipeline.emit("order.paid", {}, {})
    await pipeline.relay_once()
    await db.execute("UPDATE fanline.consumers SET paused_at = now()")
    assert "2 events wait in the lanes of shop" in (await pipeline.cli("failing", "list")).out
    assert (await post(admin, "retry", consumer="shop"))["paused"] == ["shop"]


async def test_a_second_copy_of_a_held_event_is_not_counted(pipeline):
    await start(pipeline)
    await pipeline.emit("order.sent", {"n": 1, "tenant": "a"}, key="a")
    await pipeline.emit("order.paid", {"n": 2}, key="a")
    await pipeline.until("SELECT count(*) FROM fanline.gates WHERE blocker IS NOT NULL", 1)
    await pipeline.cli(
        "rewind", "shop", "--since", "1h", "--type", "order.paid", "--reprocess", "--yes"
    )
    await pipeline.until("SELECT count(*) FROM fanline.event_log WHERE target = 'shop'", 1)
    [last] = await pipeline.emit("order.paid", {"n": 3}, key="a")
    await pipeline.until("SELECT count(*) FROM fanline.held WHERE event_id = %s", 1, [last])
    assert [each["events"] for each in (await pipeline.cli("keys", "--json")).json] == [2]
