"""`then=`, `on_dead` and external batches."""

import pytest

from tests.support.waiting import eventually

EFFECTS = "SELECT array_agg(event_id ORDER BY event_id) FROM effects"


@pytest.mark.parametrize("form", ["plain", "async"])
async def test_then_commits_the_result_with_the_inbox_row_or_neither(app, pipeline, form):
    source = """
        async def record(event, result, db):
            await db.execute("INSERT INTO effects VALUES (%s)", [result])
            assert event.data != "bad"

        @shop.external("charge", then=record, retry=["50ms"])
        def charge(event):
            note(event)
            return f"paid {event.data}"
    """
    await app.declare(
        source if form == "async" else source.replace("async ", "").replace("await ", "")
    )
    one, bad, two = await app.queue_up("charge", "one", "bad", "two")
    await app.queue_up("charge", "one", event_ids=[one])
    app.work()
    assert await app.dead(1) == {bad: ("exhausted", 2)}
    await eventually(app.done, {one, two})
    assert await pipeline.value(EFFECTS) == ["paid one", "paid two"]
    assert app.calls() == {one: 1, bad: 2, two: 1}


async def test_a_result_is_kept_while_the_database_is_away(app, pipeline):
    await app.declare("""
        import psycopg

        def record(event, result, db):
            if not os.path.exists("cut"):
                open("cut", "w").close()
                db.execute("SELECT pg_terminate_backend(pg_backend_pid())")
            db.execute("INSERT INTO effects VALUES (%s)", [result])

        @shop.external("charge", then=record)
        async def charge(event):
            note(event)
            return "paid"
    """)
    ids = await app.queue_up("charge", {})
    app.work()
    await app.until_done(ids)
    assert (await pipeline.value(EFFECTS), app.calls()) == (["paid"], {ids[0]: 1})


ON_DEAD = """
    from dataclasses import dataclass

    @dataclass
    class Order:
        how: str

    @shop.transactional("order.placed", retry=["50ms"], data=Order)
    def place(events, db):
        for event in events:
            if event.data.how == "crash":
                os._exit(1)
            raise {"permanent": Permanent, "exhausted": ValueError}[event.data.how]("no stock")

    @shop.on_dead("order.placed", data=Order)
    def give_up(event, error, db):
        told = f"{event.event_id} {event.key} {event.headers} {event.data} {error[:19]}"
        db.execute("INSERT INTO effects VALUES (%s)", [told])
"""


async def test_on_dead_runs_once_for_each_death(app, pipeline):
    await app.declare('    shop = Consumer("shop", ordered=True)' + ON_DEAD)
    data = [{"how": "permanent"}, {"how": "exhausted"}, {"no": 1}]
    for _copy in range(2):
        await app.queue_up(
            "order.placed",
            *data,
            event_ids=["a", "b", "c"],
            keys=["x", None, "z"],
            headers={"h": "1"},
        )
    await pipeline.run("shop")
    told = [
        "a x {'h': '1'} Order(how='permanent') Permanent: no stock",
        "b None {'h': '1'} Order(how='exhausted') ValueError: no stoc",
        "c z {'h': '1'} {'no': 1} InvalidData: The da",
    ]
    await pipeline.until(EFFECTS, told)

    async def deaths():
        return (await pipeline.counts("shop")).get("dead", 0) >= 3 and await pipeline.depth(
            "posts.dlq"
        ) == 0

    await eventually(deaths)
    await pipeline.cli("dlq", "replay", "--all", "--yes", code=None)
    await pipeline.until(EFFECTS, sorted(told * 2))


@pytest.mark.slow
async def test_on_dead_runs_after_a_crash(app, pipeline):
    await app.declare(ON_DEAD)
    await app.queue_up("order.placed", {"how": "crash"}, event_ids=["a"])
    workers = await pipeline.run("shop")

    async def restarted_until_told():
        if not workers[-1].running:
            workers.append(app.work())
        return await pipeline.value(EFFECTS)

    [told] = await eventually(restarted_until_told, timeout=120)
    assert told.startswith("a None {} Order(how='crash') Crashed: ")


async def test_a_batch_fails_some_of_its_events(app, pipeline):
    await app.declare("""
        def record(event, result, db):
            db.execute("INSERT INTO effects VALUES (%s)", [result])

        @shop.external("index", batch_size=10, retry=["50ms"], then=record)
        async def index(events):
            note(*events)
            assert "raises" not in [event.data for event in events]
            errors = {e.event_id: Permanent("no name") for e in events if e.data == "nameless"}
            errors |= {"typo": KeyError() for e in events if e.data == "mistyped"}
            results = {event.event_id: f"indexed {event.data}" for event in events}
            if errors:
                raise SomeFailed(errors, results)
            return results
    """)
    bad = await app.queue_up("index", "nameless", "raises", "mistyped")
    good = await app.queue_up("index", *range(10, 37))
    app.work()
    reasons = [("permanent", 1), ("exhausted", 2), ("exhausted", 2)]
    assert await app.dead(3) == dict(zip(bad, reasons, strict=True))
    await eventually(app.done, set(good))
    assert await pipeline.value(EFFECTS) == [f"indexed {n}" for n in range(10, 37)]
    assert max(map(len, app.batches())) == 10


async def test_an_outage_parks_a_batch_whole(app, pipeline):
    await app.declare("""
        @shop.external("index", batch_size=100)
        def index(events):
            note(*events)
            if not os.path.exists("mended"):
                raise ConnectionRefusedError
    """)
    ids = await app.queue_up("index", *range(100))
    app.work()
    await eventually(app.is_breaker_open)
    assert len(app.batches()) < 20
    (pipeline.directory / "mended").touch()
    await app.until_done(ids)
    assert await pipeline.depth("posts.dlq") == 0
