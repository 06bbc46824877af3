"""The relay against a broker that refuses, and a database that cannot write."""

import pytest

from fanline.amqp.publisher import Publisher
from fanline.outbox_relay.batch import publish_batch
from fanline.outbox_relay.cursors import Cursors
from tests.support.waiting import eventually

TWO = """
    from fanline import Consumer

    shop, mail = Consumer("shop"), Consumer("mail")

    @shop.transactional("order.paid")
    async def record(events, db):
        ids = [event.event_id for event in events]
        await db.execute("INSERT INTO effects SELECT unnest(%s::text[])", [ids])

    @mail.external("order.paid")
    async def send(event): ...
"""
PENDING = "SELECT count(*) FROM fanline.outbox"
LOGGED = "SELECT count(*) FROM fanline.event_log"
EFFECTS = "SELECT array_agg(event_id ORDER BY event_id) FROM effects"
FULL_DISK = """
    CREATE SEQUENCE tries;
    CREATE FUNCTION fail() RETURNS trigger LANGUAGE plpgsql AS $$
    BEGIN
        PERFORM nextval('tries');
        IF TG_NARGS > 0 THEN RAISE 'could not extend file' USING ERRCODE = TG_ARGV[0]; END IF;
        EXECUTE 'DECLARE spoiler CURSOR WITH HOLD FOR SELECT fanline.refuse_commit()';
        RETURN NULL;
    END $$
"""


@pytest.fixture
async def two(pipeline):
    pipeline.write_app(TWO)
    await pipeline.rows('CREATE TABLE effects (event_id text COLLATE "C")')
    await pipeline.declare()


async def bind_queue(pipeline, name, **arguments):
    async with pipeline.channel() as channel:
        queue = await channel.declare_queue(name, durable=True, arguments=arguments)
        await queue.bind("posts")


async def test_somebodys_full_queue_is_named_and_stops_nobody(two, pipeline):
    rejecting = {"x-overflow": "reject-publish"}
    await bind_queue(pipeline, "theirs", **{"x-max-length": 5}, **rejecting)
    await bind_queue(pipeline, "healthy", **{"x-max-length": 100_000}, **rejecting)
    await bind_queue(pipeline, "dropping", **{"x-max-length": 5})
    ids = await pipeline.emit("order.paid", *[{}] * 1500)
    await pipeline.emit("order.viewed", {})
    relay = pipeline.start("relay")
    pipeline.start("consume", "shop")

    await pipeline.until(EFFECTS, sorted(ids))
    await pipeline.until(PENDING, 0)
    assert await pipeline.depth("healthy") == 1501
    assert await pipeline.depth("mail.worker") == 1500
    await relay.logged('"queues": ["theirs"]')

    await relay.terminate()
    await pipeline.emit("order.paid", {})
    url = f"{pipeline.settings.management_url}/no/such/place"
    await pipeline.start("relay", FANLINE_MANAGEMENT_URL=url).logged("rabbitmqctl list_queues")


async def test_a_command_names_a_full_disk(two, pipeline):
    await pipeline.rows(
        f"{FULL_DISK}; CREATE TRIGGER broken BEFORE UPDATE ON fanline.consumers "
        "EXECUTE FUNCTION fail(53100)"
    )

    (line,) = (await pipeline.cli("consumers", "pause", "shop", code=1)).err.splitlines()

    assert "PostgreSQL's disk is full: could not extend file. Make room on it." in line


async def test_a_full_lane_loses_nothing_and_holds_up_no_other(two, pipeline):
    async with pipeline.management() as api:
        policy = {"pattern": r"^shop\.worker$", "definition": {"max-length": 4}}
        (await api.put(f"/api/policies/{pipeline.vhost}/short", json=policy)).raise_for_status()
    relay = pipeline.start("relay")
    ids = []

    async def is_full():
        ids.extend(await pipeline.emit("order.paid", *[{}] * 200, target="shop"))
        return "shop.worker" in relay.log

    await eventually(is_full)
    # More than a pass claims, all ahead of the other events.
    ids += await pipeline.emit("order.paid", *[{}] * 1200, target="shop")
    ids += await pipeline.emit("order.paid", *[{}] * 300)
    ids += await pipeline.emit("order.paid", {}, target="shop", vip=True)
    await pipeline.emit("order.paid", {}, target="mail")
    await pipeline.until(f"{PENDING} WHERE target IS DISTINCT FROM 'shop' OR vip", 0)
    assert await pipeline.value(f"{PENDING} WHERE available_at <= now()") >= 1500

    pipeline.start("consume", "shop")
    await pipeline.until(EFFECTS, sorted(ids))
    await pipeline.until(PENDING, 0)
    assert 301 <= await pipeline.depth("mail.worker") <= 601


async def test_returned_events_wait_and_hold_up_no_other(two, pipeline, db):
    async with pipeline.channel() as channel:
        for name in ("shop", "mail"):
            await (await channel.get_exchange(f"{name}.lanes")).unbind("posts", "")
    await pipeline.emit("order.paid", *[{}] * 30)
    await pipeline.emit("order.paid", {}, target="shop")
    marks = Cursors()
    async with Publisher(pipeline.settings) as publisher:
        for _ in range(2):
            await publish_batch(pipeline.settings, db, publisher, marks, 10, move_first=True)
    assert (await pipeline.value(PENDING), await pipeline.depth("shop.worker")) == (30, 1)


async def test_a_log_that_cannot_be_written_makes_no_storm_of_copies(two, pipeline, db):
    await db.execute(FULL_DISK)
    relay = pipeline.start("relay")
    await pipeline.emit("order.paid", {})
    await pipeline.until(LOGGED, 1)

    async def fails_for_a_while(trigger):
        await db.execute(f"ALTER SEQUENCE tries RESTART; {trigger}")
        await pipeline.emit("order.paid", *[{}] * 40)  # Too few for a pack.
        await pipeline.until("SELECT last_value >= 3 FROM tries", True)
        depth = await pipeline.depth("shop.worker")
        await db.execute("DROP TRIGGER broken ON fanline.event_log")
        await pipeline.until(PENDING, 0)
        return depth

    full_disk = (
        "CREATE TRIGGER broken BEFORE INSERT ON fanline.event_log EXECUTE FUNCTION fail(53100)"
    )
    assert await fails_for_a_while(full_disk) == 41
    assert "cannot move events out of the outbox: could not extend file" in relay.log
    deferred = (
        "CREATE CONSTRAINT TRIGGER broken AFTER INSERT ON fanline.event_log INITIALLY DEFERRED "
        "FOR EACH ROW EXECUTE FUNCTION fail('P0001')"
    )
    assert await fails_for_a_while(deferred) == 81
    assert await pipeline.depth("shop.worker") == 121
    # Nothing shows this one before the events are published.
    only_the_commit = (
        "CREATE TRIGGER broken AFTER INSERT ON fanline.event_log EXECUTE FUNCTION fail()"
    )
    assert await fails_for_a_while(only_the_commit) <= 121 + 40 + 3
    assert await relay.terminate() == 0
