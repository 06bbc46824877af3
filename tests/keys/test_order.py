"""An ordered consumer gets each key's events in commit order, whatever happens to them."""

import asyncio
import random
from collections import defaultdict

import pytest

from fanline import emit_async
from fanline.postgres import database
from tests.support.waiting import eventually

HEAD = """
    shop = Consumer("shop", ordered=True)

    def check(event):
        if event.data.get("dies") and not os.path.exists("mended"):
            raise Permanent("no")
        if event.attempt <= event.data.get("fails", 0):
            raise ValueError("not yet")

    INSERT = "INSERT INTO seen (key, n) VALUES (%s, %s)"
"""
TRANSACTIONAL = """
    @shop.transactional("a", "c", retry=["50ms", "2s"])
    async def record(events, db):
        note(*events)
        for event in events:
            check(event)
            await db.execute(INSERT, [event.key, event.data["n"]])
"""
EXTERNAL = """
    import functools, psycopg
    own = functools.cache(lambda: psycopg.connect(os.environ["URL"], autocommit=True))

    @shop.external(TYPES, retry=["50ms", "2s"], OPTIONS)
    def tell(given):
        for event in given if isinstance(given, list) else [given]:
            check(event)
        for event in given if isinstance(given, list) else [given]:
            own().execute(INSERT, [event.key, event.data["n"]])
"""


def external(types='"a", "c"', options=""):
    return EXTERNAL.replace("TYPES", types).replace("OPTIONS", options)


KINDS = {
    "transactional": TRANSACTIONAL,
    "external": external(),
    "batches": external(options="batch_size=50, concurrency=2"),
    "limited": external(options='rate="2000/s", max_running=8, per=lambda e: e.data["n"] % 3'),
    "both": TRANSACTIONAL.replace('"a", "c"', '"a"') + external('"c"'),
}


@pytest.fixture(autouse=True)
async def table(pipeline, monkeypatch):
    monkeypatch.setenv("URL", pipeline.settings.database_url)
    await pipeline.rows("CREATE TABLE seen (at serial, key text, n int)")


async def seen(pipeline):
    return dict(await pipeline.rows("SELECT key, array_agg(n ORDER BY at) FROM seen GROUP BY key"))


async def emit_each(pipeline, *events):
    """Each is its type, its key, its data and any further options."""
    async with database.connection(pipeline.settings) as db, db.transaction():
        return [
            await emit_async(db, kind, data, key=key, **dict(*more))
            for kind, key, data, *more in events
        ]


async def held_keys(pipeline):
    return [
        (k["key"], k["events"], k["blocker_state"])
        for k in (await pipeline.cli("keys", "--json")).json
    ]


@pytest.mark.parametrize("kind", KINDS)
async def test_order_holds_through_retries_lanes_and_other_types(app, pipeline, kind):
    await app.declare(HEAD + KINDS[kind])
    chance, events, wanted = random.Random(kind), [], defaultdict(list)
    for n in range(400):
        event_type, key = chance.choice("aabc"), f"k{chance.randrange(12)}"
        data = {"n": n, "fails": int(chance.random() < 0.05)}
        events.append((event_type, key, data, {"vip": chance.random() < 0.2}))
        if event_type != "b":
            wanted[key].append(n)
    await emit_each(pipeline, *events)
    await pipeline.run("shop", "shop")
    await eventually(lambda: seen(pipeline), wanted)
    await pipeline.until("SELECT count(*) FROM fanline.held", 0)
    await pipeline.until("SELECT count(*) FROM fanline.gates WHERE for_key OR events > 0", 0)


@pytest.mark.parametrize("kind", ["transactional", "external"])
@pytest.mark.parametrize("ending", ["replay", "discard"])
async def test_a_dead_event_holds_its_key_and_no_other(app, pipeline, kind, ending):
    await app.declare(HEAD + KINDS[kind])
    _, dead, behind, *_ = await emit_each(
        pipeline,
        *[("a", "k", {"n": n, "dies": n == 1}) for n in range(4)],
        ("a", "other", {"n": 0}),
        ("a", None, {"n": 0}),
    )
    await pipeline.run("shop")
    await app.dead(1)
    await eventually(lambda: held_keys(pipeline), [("k", 2, "dead")])
    await eventually(lambda: seen(pipeline), {"k": [0], "other": [0], None: [0]})

    assert f"with 2 behind {dead}, which is dead" in " ".join(
        (await pipeline.cli("status")).out.split()
    )
    story = (await pipeline.cli("trace", behind, "--json")).json
    assert (story["key"], story["held_keys"][0]["blocker"]) == ("k", dead)
    assert story["consumers"][0]["detail"] == "held behind earlier events of its key"
    [account] = (await pipeline.cli("audit", "--json")).json
    assert (account["waiting"], account["dead"], account["unaccounted"]) == (2, 1, 0)

    (pipeline.directory / "mended").touch()
    await pipeline.cli("dlq", ending, "--all", "--yes")
    after = [0, 1, 2, 3] if ending == "replay" else [0, 2, 3]
    await eventually(lambda: seen(pipeline), {"k": after, "other": [0], None: [0]})
    assert await held_keys(pipeline) == []


async def test_the_order_is_that_of_the_commits_also_from_sql(app, pipeline):
    await app.declare(HEAD + TRANSACTIONAL)
    await pipeline.run("shop", "shop")
    pipeline.start("relay")

    async def write():
        async with database.connection(pipeline.settings) as db:
            for _ in range(40):
                async with db.transaction():
                    insert = """INSERT INTO fanline.outbox (event_type, key, payload)
                                VALUES ('a', 'k', '{"n": 0}') RETURNING event_id"""
                    [(event_id,)] = await (await db.execute(insert)).fetchall()
                    await asyncio.sleep(random.random() / 500)
                    committed.append(event_id)  # Nobody else can be here: the key is locked.

    committed = []
    await asyncio.gather(*(write() for _ in range(4)))
    await app.until_done(committed)
    assert [event_id for batch in app.batches() for event_id in batch] == committed


async def test_numbers_that_it_is_not_owed_hold_nothing_up(app, pipeline):
    await app.declare(
        HEAD + TRANSACTIONAL + "    other = Consumer('other'); other.external('a')(check)"
    )
    await emit_each(
        pipeline,
        ("a", "k", {"n": 0}, {"target": "other"}),
        ("a", "k", {"n": 1}, {"event_id": "twice"}),
        ("a", "k", {"n": 2}),
        ("a", "k", {"n": 1}, {"event_id": "twice"}),
        ("a", "k", {"n": 9}, {"delay": "1h"}),
        ("a", "k", {"n": 3}),
    )
    await pipeline.relay_once()
    async with pipeline.channel() as channel:  # The first copy is lost, so the second stands in.
        await (await (await channel.get_queue("shop.worker")).get()).ack()
    app.work()
    await eventually(lambda: seen(pipeline), {"k": [1, 2, 3]})


async def test_an_id_that_went_to_another_consumer_first_keeps_its_later_place(app, pipeline):
    await app.declare(
        HEAD + TRANSACTIONAL + "    other = Consumer('other'); other.external('a')(check)"
    )
    await emit_each(
        pipeline,
        ("a", "k", {"n": 0}, {"event_id": "twice", "target": "other"}),
        ("a", "k", {"n": 1, "dies": True}),
        ("a", "k", {"n": 2}, {"event_id": "twice"}),
    )
    await pipeline.run("shop")
    await app.dead(1)
    await eventually(lambda: held_keys(pipeline), [("k", 1, "dead")])
    assert await seen(pipeline) == {}


async def test_an_event_that_was_dropped_with_its_type_holds_nothing_later(app, pipeline):
    await app.declare(HEAD + TRANSACTIONAL)
    await app.queue_up("a", {"n": 0}, key="k", target="shop")
    await pipeline.cli("consumers", "retire", "shop", "--type", "a", "--yes")
    async with pipeline.channel() as channel:
        await (await channel.get_queue("shop.worker")).purge()
    await app.declare(HEAD + TRANSACTIONAL)
    await app.queue_up("a", {"n": 1}, key="k")
    app.work()
    await eventually(lambda: seen(pipeline), {"k": [1]})


async def test_a_delayed_event_takes_its_place_when_it_falls_due(app, pipeline):
    await app.declare(HEAD + TRANSACTIONAL)
    await emit_each(pipeline, ("a", "k", {"n": 2}, {"delay": "300ms"}), ("a", "k", {"n": 1}))
    await pipeline.until("SELECT bool_and(available_at < now()) FROM fanline.outbox", True)
    await emit_each(
        pipeline,
        ("a", "k", {"n": 3}, {"vip": True}),
        ("a", "k", {"n": 4}, {"delay": "50ms", "timer": "t"}),
    )
    await pipeline.run("shop")
    await eventually(lambda: seen(pipeline), {"k": [1, 2, 3, 4]})


async def test_a_lost_event_a_long_wait_and_a_large_payload_keep_their_places(app, pipeline):
    waits = """
            if event.data.get("waits") and not os.path.exists("waited"):
                open("waited", "w").close()
                raise RetryAfter("2500ms")
            check(event)"""
    await app.declare(HEAD + TRANSACTIONAL.replace("\n            check(event)", waits))
    data = [{"n": 0}, {"n": 1, "waits": True}, {"n": 2, "text": "x" * 1_100_000}, {"n": 3}]
    await app.queue_up("a", *data, key="k")
    async with pipeline.channel() as channel:
        await (await (await channel.get_queue("shop.worker")).get()).ack()
    await pipeline.run("shop")
    await eventually(lambda: held_keys(pipeline), [("k", 3, "waiting")])
    await pipeline.cli("audit", "--repair", code=None)
    await eventually(lambda: seen(pipeline), {"k": [0, 1, 2, 3]})


async def test_a_rewind_keeps_the_order_and_live_events_wait_for_it(app, pipeline):
    await app.declare(HEAD + TRANSACTIONAL)
    # The log has a pass's vip rows first.
    ids = await emit_each(pipeline, *[("a", "k", {"n": n}, {"vip": n % 2}) for n in range(60)])
    await pipeline.run("shop", "shop")
    await app.until_done(ids)
    rewind = pipeline.start(
        "rewind", "shop", "--since", "1h", "--reprocess", "--yes", "--rate", "40"
    )
    await pipeline.until("SELECT count(*) FROM fanline.rewinds", 1)
    await emit_each(pipeline, ("a", "k", {"n": 60}))
    assert await rewind.exit_code() == 0
    await eventually(lambda: seen(pipeline), {"k": [*range(60), *range(61)]})


async def test_order_can_be_switched_on_and_off_with_a_backlog(app, pipeline):
    unordered = HEAD.replace(", ordered=True", "") + TRANSACTIONAL
    await app.declare(unordered)
    await app.queue_up("a", {"n": 0, "dies": True}, {"n": 1}, key="k")
    worker = app.work()
    await app.dead(1)
    await worker.terminate()
    await app.queue_up("a", {"n": 2}, {"n": 3}, key="k")

    await app.declare(HEAD + TRANSACTIONAL)
    worker = app.work()
    await eventually(lambda: held_keys(pipeline), [("k", 2, "dead")])
    await worker.terminate()

    await app.declare(unordered)
    app.work()
    await eventually(lambda: seen(pipeline), {"k": [1, 2, 3]})


async def test_a_renamed_consumer_keeps_its_held_events(app, pipeline):
    await app.declare(HEAD + TRANSACTIONAL)
    await app.queue_up("a", *[{"n": n, "dies": n == 0} for n in range(3)], key="k")
    worker = app.work()
    await app.dead(1)
    await eventually(lambda: held_keys(pipeline), [("k", 2, "dead")])
    await worker.terminate()
    await pipeline.cli("consumers", "rename", "shop", "store")
    await app.declare(HEAD.replace('"shop"', '"store"') + TRANSACTIONAL)
    (pipeline.directory / "mended").touch()
    await pipeline.run("store")
    await pipeline.cli("dlq", "replay", "--all", "--yes")
    await eventually(lambda: seen(pipeline), {"k": [0, 1, 2]})


async def test_an_event_that_hangs_on_a_lone_key_still_dies(app, pipeline):
    hanging = TRANSACTIONAL.replace('retry=["50ms", "2s"]', 'retry=["50ms"], timeout="300ms"')
    await app.declare(
        HEAD + hanging.replace("check(event)", 'await asyncio.sleep(9 * (event.data["n"] == 2))')
    )
    ids = await app.queue_up("a", *[{"n": n} for n in range(50)], key="k")
    app.work()
    assert await app.dead(1) == {ids[2]: ("exhausted", 2)}
    assert await seen(pipeline) == {"k": [0, 1]}
