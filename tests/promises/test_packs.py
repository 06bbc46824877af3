"""A backlog travels in packs, and nobody can tell but by its speed."""

import json

import pytest

from tests.support.waiting import eventually

BOOKS = """
@shop.transactional("order.paid", "order.shipped")
async def book(events, db):
    note(*events)
    for event in events:
        if event.data == "bad":
            raise Permanent("no")
        if event.data == "flaky" and event.attempt == 1:
            raise KeyError("once")
        assert event.headers == ({"tenant": "acme"} if event.event_type == "order.shipped" else {})
    ids = [event.event_id for event in events]
    await db.execute("INSERT INTO effects SELECT unnest(%s::text[])", [ids])

other = Consumer("other")
other.transactional("something.else")(book)
"""


async def backlogs(app):
    status = (await app.pipeline.cli("status", "--json")).json
    return {each["name"]: each["backlog"] for each in status["consumers"]}


async def test_packs_reach_only_subscribers_count_as_events_and_shed_their_bad_ones(app):
    pipeline = app.pipeline
    await app.declare(BOOKS)
    ids = await pipeline.emit("order.paid", *range(600), "bad", "flaky", "x" * 9000, *range(100))
    ids += await app.queue_up("order.shipped", *range(200), headers={"tenant": "acme"})
    ids += await app.queue_up("order.paid", 1, 2)

    assert (await pipeline.queue("shop.worker")).message_count < 10
    assert await backlogs(app) == {"shop": 905, "other": 0}
    assert (await pipeline.cli("audit", "--json")).json[1]["waiting"] == 905

    app.work()
    await app.until_done(set(ids) - {ids[600]})
    assert await app.dead(1) == {ids[600]: ("permanent", 1)}
    assert await pipeline.value("SELECT count(*) FROM effects") == 904
    await pipeline.until("SELECT count(*) FROM fanline.packs", 0)


async def test_somebody_elses_queue_gets_each_event_alone_and_the_lanes_no_second_copy(app):
    pipeline = app.pipeline
    await app.declare(BOOKS)
    async with pipeline.channel() as channel:
        theirs = await channel.declare_queue("theirs", durable=True)
        await theirs.bind("posts")
        await pipeline.emit("order.paid", {}, target="shop")
        ids = await app.queue_up("order.shipped", *range(60), headers={"tenant": "acme"})

        assert await pipeline.depth("theirs") == 60
        got = [await theirs.get(no_ack=True) for _ in ids]
    assert [json.loads(each.body)["event_id"] for each in got] == ids
    assert {each.headers["tenant"] for each in got} == {"acme"}
    assert await backlogs(app) == {"shop": 61, "other": 0}


async def test_a_pack_that_comes_again_does_not_repeat_the_members_that_left_it(app):
    pipeline = app.pipeline
    await app.declare("""
        @shop.external("order.paid", retry=Retry.after("20m"))
        async def charge(event):
            note(event)
            if event.data == "fails":
                raise KeyError("no")
            while event.data == "hangs" and not os.path.exists("go"):
                await asyncio.sleep(0.02)
    """)
    fails, hangs, *good = await app.queue_up("order.paid", "fails", "hangs", *range(48))
    worker = app.work()
    await app.until_done(good)
    await eventually(lambda: pipeline.depth("shop.retry.20m"), 1)
    worker.kill()
    (pipeline.directory / "go").touch()
    app.work()

    await app.until_done([hangs])
    await pipeline.until("SELECT count(*) FROM fanline.packs", 0)
    assert app.calls() == dict.fromkeys([fails, *good], 1) | {hangs: 2}
    assert await pipeline.depth("shop.retry.20m") == 1


async def test_slow_members_do_not_stall_their_lane_and_no_worker_hoards_packs(app):
    pipeline = app.pipeline
    await app.declare("""
        @shop.external("order.paid")
        async def charge(event):
            while event.data == "hangs":
                await asyncio.sleep(1)
    """)
    singles = await app.queue_up("order.paid", *range(40))
    app.work()
    await app.until_done(singles)
    ids = await app.queue_up("order.paid", *["hangs", *range(49)] * 30)
    await app.until_done(set(ids) - set(ids[::50]))

    await app.queue_up("order.paid", *["hangs"] * 20_000)
    await eventually(lambda: pipeline.value("SELECT max(in_flight) >= 200 FROM fanline.workers"))

    async def is_left_for_others():
        return (await backlogs(app))["shop"] > 18_000

    await eventually(is_left_for_others)


@pytest.mark.parametrize("way", ["purged", "dead-lettered"])
async def test_a_pack_that_the_broker_drops_is_mended_event_by_event(app, way):
    pipeline = app.pipeline
    await app.declare(BOOKS)
    ids = await app.queue_up("order.paid", *range(300))
    async with pipeline.channel() as channel:
        lane = await channel.get_queue("shop.worker")
        first = await lane.get()
        await (first.ack() if way == "purged" else first.reject())
    if way == "purged":
        accounts = (await pipeline.cli("audit", "--json", "--repair", "--consumer", "shop")).json
        assert (accounts[0]["unaccounted"], accounts[0]["waiting"]) == (250, 50)
    else:
        assert await app.dead(1) == dict.fromkeys(ids[:250], ("broker", 0))
        await pipeline.cli("dlq", "replay", "--all", "--no-wait")
    await pipeline.relay_once()
    app.work()
    await app.until_done(ids)
