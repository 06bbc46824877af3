import asyncio
import itertools
import json
import struct
from contextlib import asynccontextmanager, nullcontext

import pika
import pytest

from fanline.amqp.connection import connected
from fanline.amqp.pika_internals import Verbatim, verbatim_properties
from fanline.amqp.subscription import subscribed
from fanline.errors import FanlineError
from fanline.lifecycle import wait_any
from fanline.topology import holding
from fanline.topology.layout import TIER_HEADER
from fanline.topology.migrate import migrate_app
from tests.support.waiting import eventually

LANE = "timeline.worker"
REPAIRS = "SELECT count(*) FROM fanline.consumers WHERE repair_until IS NOT NULL"


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(holding, "QUIET_SECONDS", 0.03)


class Interrupted(Exception):
    pass


async def migrate(installation, announce=print):
    def progress(_label):
        return nullcontext(lambda *_: None)

    return await migrate_app(installation.pipeline.settings, installation.app, announce, progress)


async def interrupt(installation, step):
    def announce(text):
        if step in text:
            raise Interrupted

    with pytest.raises(Interrupted):
        await migrate(installation, announce)


async def declare_around(installation):
    """Declares around what differs, and gets the first repair out of the way."""
    with pytest.raises(FanlineError, match="--migrate"):
        await installation.pipeline.declare()
    await installation.watch_once()
    assert await installation.pipeline.value(REPAIRS) == 0


def foreign(event_id):
    return {"event_id": event_id, "event_type": "post.created", "data": {}}


async def take(installation, queue):
    """Empties a queue, and returns each message as (key, properties, body)."""
    async with connected(installation.pipeline.settings) as broker:
        count, _ = await broker.inspect(queue)
        with verbatim_properties():
            async with subscribed(broker, queue, prefetch=2000) as source:
                await eventually(lambda: len(source.received) >= count)
                for message in source.received:
                    source.ack(message.tag)
    return [(each.key, each.properties, each.body) for each in source.received]


async def ids_in(installation, *queues):
    return {
        json.loads(body)["event_id"] for q in queues for *_, body in await take(installation, q)
    }


@asynccontextmanager
async def traffic(installation):
    """Events, foreign messages and the relay's checks. Yields the ids that were accepted."""
    sent, stop, pipeline = [], asyncio.Event(), installation.pipeline

    async def publish():
        for number in itertools.count():
            if stop.is_set():
                return
            await pipeline.publish(foreign(f"foreign-{number}"))
            sent.append(f"foreign-{number}")
            sent.extend(await pipeline.emit("post.created", {}, {}))
            await pipeline.relay_once()

    async def watch():
        while not stop.is_set():
            await installation.watch_once()
            await wait_any(stop, timeout=0.15)

    tasks = asyncio.gather(publish(), watch())
    try:
        yield sent
    finally:
        stop.set()
        await tasks


async def more_of(sent):
    before = len(sent)
    await eventually(lambda: len(sent) > before + 3)


async def assert_clean(installation):
    assert (await installation.plan()).differences == []
    for collection in ("queues", "exchanges"):

        async def temporary(collection=collection):
            return [
                x["name"]
                for x in await installation.http("GET", collection)
                if "migrat" in x["name"]
            ]

        await eventually(temporary, [])
    assert await installation.pipeline.value("SELECT count(paused_at) FROM fanline.consumers") == 0


STEPS = [
    "diverting",
    "moving its messages there",
    "holding its retries back",
    "deleting the old queue",
    "declaring the new queue",
    "sending new messages",
    "moving its messages back",
    "1m.migrating: removing",
    "worker.migrating: removing",
]


async def test_it_resumes_from_each_step_without_a_loss_or_a_repair(installation, pipeline):
    pipeline.configure(retry_delays=("1m",))
    await installation.old_queue(LANE, message_ttl=600_000)
    await declare_around(installation)
    await installation.amqp("queue_bind", LANE, "posts", "")
    retry = {"exchange": "timeline.retry", "key": "timeline.vip", "headers": {TIER_HEADER: "1m"}}
    await pipeline.publish(foreign("retry"), **retry)

    async with traffic(installation) as sent:
        for step in STEPS:
            await interrupt(installation, step)
            await more_of(sent)
            await installation.watch_once()
        await migrate(installation)

    assert await ids_in(installation, LANE) == set(sent)
    assert {key for key, *_ in await take(installation, "timeline.retry.1m")} == {"timeline.vip"}
    assert await pipeline.value("SELECT count(target) FROM fanline.event_log") == 0
    assert await pipeline.value("SELECT count(*) FROM fanline.outbox") == 0
    assert await pipeline.value(REPAIRS) == 0
    await assert_clean(installation)


async def test_killed_under_a_running_relay_and_worker(installation, pipeline):
    await installation.with_effects()
    (worker,) = await pipeline.run("timeline")
    await worker.logged("Consuming")
    # The only way to get a running worker onto an old queue is to swap it in underneath.
    await pipeline.rows("INSERT INTO fanline.replacements VALUES ('queue', %s, '[]')", [LANE])
    await installation.amqp("queue_delete", LANE)
    await installation.old_queue(LANE, message_ttl=600_000)
    await installation.amqp("queue_bind", LANE, "timeline.lanes.normal", "")
    await installation.amqp("queue_bind", LANE, "posts", "")
    await pipeline.rows("DELETE FROM fanline.replacements")

    async def consumers():
        return (await pipeline.queue(LANE)).consumer_count

    await eventually(consumers, 1)
    async with traffic(installation) as sent:
        migration = pipeline.start("topology", "declare", "--migrate")
        await migration.logged("moving its messages there")
        migration.kill()
        backlog = [f"backlog-{number}" for number in range(1000)]
        await pipeline.publish(*map(foreign, backlog))
        assert f"{LANE} has not finished" in str((await installation.plan()).faults[0])
        migration = pipeline.start("topology", "declare", "--migrate")
        await migration.logged("moving its messages back")
        migration.kill()
        assert await migrate(installation) == [LANE]

    await installation.applied_once(sent + backlog)
    assert worker.running
    await assert_clean(installation)


@pytest.mark.parametrize("queue_type", ["classic", "quorum"])
async def test_it_waits_for_unacknowledged_messages(
    installation, pipeline, monkeypatch, queue_type
):
    await installation.old_queue(LANE, queue_type=queue_type)
    await pipeline.publish(foreign("held"), foreign("ready"), exchange="", key=LANE)
    monkeypatch.setattr(holding, "PATIENCE_SECONDS", 0.5)
    async with pipeline.channel() as channel:
        # Such a client is no consumer, and a classic queue's counts over AMQP do not show it.
        await (await channel.get_queue(LANE)).get()
        with pytest.raises(FanlineError, match="Stop the clients that use it"):
            await migrate(installation)
    monkeypatch.undo()
    await migrate(installation)
    assert await ids_in(installation, LANE) == {"held", "ready"}


def entry(name, value):
    return bytes([len(name)]) + name + value


def sized(tag, content):
    return tag + len(content).to_bytes(4) + content


async def test_odd_messages_arrive_byte_for_byte(installation, pipeline):
    deep = b""
    for _ in range(40):
        deep = entry(b"down", sized(b"F", deep))
    odd = [
        deep,
        entry(b"\xff", sized(b"S", b"\xfe\xfd")),
        entry(b"when", b"T" + b"\x7f" * 8),
        entry(b"tiny", b"b\x01"),
        entry(b"float", b"f" + struct.pack(">f", 0.1)),
    ]
    routed = entry(b"CC", sized(b"A", sized(b"S", b"elsewhere")))
    properties = Verbatim()
    flags = Verbatim.FLAG_HEADERS | Verbatim.FLAG_EXPIRATION | Verbatim.FLAG_MESSAGE_ID
    properties.wire = (
        flags.to_bytes(2) + sized(b"", b"".join(odd) + routed) + b"\x06600000\x02\xffm"
    )
    await installation.old_queue(LANE)
    async with connected(pipeline.settings) as broker:
        channel = await broker.channel()
        channel.raw.basic_publish("", LANE, b"\x00\xff", properties)
        channel.raw.basic_publish("", LANE, b"", pika.BasicProperties(user_id="fanline"))
        await eventually(lambda: pipeline.depth(LANE), 2)

    await migrate(installation)
    (_, moved, body), (_, _, empty) = await take(installation, LANE)
    assert (body, empty) == (b"\x00\xff", b"")
    assert all(header in moved.wire for header in (*odd, b"\x02\xffm"))
    assert routed not in moved.wire and b"600000" not in moved.wire


async def test_an_old_retry_queue_keeps_its_messages_also_without_the_api(installation, pipeline):
    await installation.old_queue("timeline.retry.1s", message_ttl=60_000)
    await pipeline.publish(*map(foreign, "abcde"), exchange="", key="timeline.retry.1s")
    done = await pipeline.cli(
        "topology", "declare", "--migrate", "--json", FANLINE_MANAGEMENT_URL=""
    )
    assert done.json["replaced"] == ["timeline.retry.1s"]
    assert "cannot be seen" in done.err
    await eventually(lambda: pipeline.depth(LANE), 5)
    await assert_clean(installation)


async def test_other_peoples_bindings_are_kept(installation, pipeline):
    await installation.old_queue(LANE)
    await installation.old_queue("theirs")
    await installation.amqp("exchange_declare", "posts", exchange_type="topic", durable=False)
    await installation.amqp("queue_bind", "theirs", "posts", "#")
    await installation.amqp("queue_bind", LANE, "amq.topic", "imports.*")

    await interrupt(installation, "posts: binding it again")
    await pipeline.publish(foreign("bridged"))
    assert await migrate(installation) == ["posts", LANE]
    await pipeline.publish(foreign("broadcast"))
    await pipeline.publish(foreign("imported"), exchange="amq.topic", key="imports.1")
    assert await ids_in(installation, LANE) == {"bridged", "broadcast", "imported"}
    assert await ids_in(installation, "theirs") == {"bridged", "broadcast"}
    await assert_clean(installation)


async def test_a_consumers_exchange_is_replaced_under_traffic(installation, pipeline):
    await installation.amqp(
        "exchange_declare", "timeline.lanes.normal", exchange_type="fanout", durable=False
    )
    await declare_around(installation)
    await installation.old_queue(
        "theirs"
    )  # With it, `posts` confirms whatever becomes of our copy.
    await installation.amqp("queue_bind", "theirs", "posts", "")
    async with traffic(installation) as sent:
        for step in ("building a way", "replacing the exchange", "binding it again"):
            await interrupt(installation, step)
            await more_of(sent)
        await migrate(installation)
    assert await ids_in(installation, LANE) == set(sent)
    assert await pipeline.value("SELECT count(target) FROM fanline.event_log") == 0
    await assert_clean(installation)


async def test_a_policy_that_would_lose_held_messages_stops_it_before_any_change(
    installation, pipeline
):
    await installation.old_queue(LANE)
    await pipeline.publish(foreign("a"), exchange="", key=LANE)
    await installation.http(
        "PUT", "policies", "short", pattern="migrating", definition={"message-ttl": 1}
    )
    with pytest.raises(FanlineError, match="The policy short sets message-ttl"):
        await migrate(installation)
    assert await pipeline.depth(LANE) == 1
    assert await pipeline.rows("SELECT * FROM fanline.replacements") == []


async def test_a_lost_holding_queue_starts_a_repair_and_a_persons_pause_stays(
    installation, pipeline
):
    await installation.old_queue(LANE)
    await declare_around(installation)
    await pipeline.rows("UPDATE fanline.consumers SET paused_at = now(), paused_by = 'ada'")
    ids = await pipeline.emit("post.created", {}, {})
    await pipeline.relay_once()
    await interrupt(installation, "declaring the new queue")
    await installation.amqp("queue_delete", f"{LANE}.migrating")

    await migrate(installation)
    await installation.watch_once()
    await pipeline.relay_once()
    assert await ids_in(installation, LANE) == set(ids)
    assert await pipeline.value("SELECT paused_by FROM fanline.consumers") == "ada"


async def test_a_pause_during_a_migration_outlasts_it(installation, pipeline):
    await installation.old_queue(LANE)
    await declare_around(installation)
    await interrupt(installation, "moving its messages there")
    await pipeline.cli("consumers", "pause", LANE.partition(".")[0])
    await migrate(installation)
    assert "@" in await pipeline.value("SELECT paused_by FROM fanline.consumers")


async def test_an_old_dead_letter_queue_is_replaced_by_one_of_two_migrations(
    installation, pipeline
):
    await installation.old_queue("posts.dlq")
    await pipeline.publish(foreign("dead"), exchange="", key="posts.dlq", headers={"why": "bug"})
    results = await asyncio.gather(
        migrate(installation), migrate(installation), return_exceptions=True
    )
    results.remove(["posts.dlq"])
    assert results == [[]] or "is running" in str(results[0])
    ((_, properties, _),) = await take(installation, "posts.dlq")
    assert properties.headers["why"] == "bug"
    await assert_clean(installation)
