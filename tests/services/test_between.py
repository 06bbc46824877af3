"""Two services with a database each, which share only a virtual host."""

import os
import signal
from contextlib import AsyncExitStack

import pytest

from fanline.amqp.connection import connected
from fanline.amqp.subscription import subscribed
from fanline.postgres import database
from fanline.store import event_log, subscribers
from fanline.topology.identity import NotTheOwner
from tests.services.estate import TAKES_ORDERS
from tests.support.waiting import eventually

TRACE = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"


@pytest.fixture
async def shop(service):
    return await service("shop")


@pytest.fixture
async def billing(service):
    return await service("billing", TAKES_ORDERS)


@pytest.fixture
async def linked(shop, billing):
    await shop.start()
    await billing.start("app")
    await shop.until_subscribed()


async def test_an_event_arrives_as_it_was_emitted_and_the_source_knows_it(shop, billing, linked):
    headers, data = {"tenant": "acme", "traceparent": TRACE}, {"text": "é\0\n\\", "n": 2**70}
    long_id, long_key, large = "i" * 128, "k" * 255, "x\\" * 7_000_000
    await shop.emit(
        "order.paid", data, event_ids=[long_id], key=long_key, headers=headers, vip=True
    )
    await billing.seen(1)
    await shop.emit("order.private", {})
    await shop.emit("order.paid", {}, target="app")
    [second] = await shop.emit("order.paid", large)

    first, other = await billing.seen(2, "source, type, id, key, vip, headers, data, at")
    [(at,)] = await shop.rows("SELECT occurred_at FROM fanline.event_log WHERE vip")
    assert first == ("shop", "order.paid", long_id, long_key, True, headers, data, at)
    assert other[:7] == ("shop", "order.paid", second, None, False, {}, large)

    await shop.until_confirmed()
    assert await billing.stored() == 2
    [subscriber], [source] = (
        (await shop.services())["subscribers"],
        (await billing.services())["sources"],
    )
    assert (subscriber["name"], subscriber["state"], subscriber["waiting"]) == (
        "billing",
        "connected",
        0,
    )
    assert (source["name"], source["state"]) == ("shop", "connected")
    assert source["unseen_types"] == ["order.shipped"]
    assert await shop.rows("SELECT event_type FROM fanline.unsubscribed") == [("order.private",)]
    account = (await shop.cli("audit", "--json")).json[-1]
    assert (account["consumer"], account["done"], account["waiting"]) == ("service billing", 2, 0)


async def test_sources_may_share_ids_and_services_may_subscribe_to_each_other(service):
    shop = await service("shop", 'app.transactional("invoice.issued", source="billing")(note)')
    till = await service("till")
    billing = await service(
        "billing",
        """
        @app.transactional("order.paid")
        @app.transactional("order.paid", source="shop")
        @app.transactional("order.paid", source="till")
        async def issue(events, db):
            for event in events:
                await emit_async(db, "invoice.issued", event.source, key=event.key,
                                 event_id=event.follow_up_id("invoice"))
        """,
    )
    # The subscribers come first, and the sources have emitted before they ever hear of them.
    for each in (billing, shop):
        await each.pipeline.declare()
    for each in (shop, till, billing):
        await each.emit("order.paid", {}, event_ids=["1"], key="order:1")
    await till.start()
    await billing.start("app")
    await shop.start("app")

    assert set(await shop.seen(3, "data")) == {"shop", "till", None}


async def test_a_key_keeps_its_order_when_a_later_event_is_published_first(shop, billing, linked):
    async with database.connection(shop.pipeline.settings) as db, db.transaction():
        await shop.relay.terminate()
        await shop.emit("order.paid", 1, key="a")
        # As if another relay had claimed it, and were slow.
        await db.execute("SELECT FROM fanline.outbox FOR UPDATE")
        await shop.emit("order.private", 2, key="a")
        await shop.emit("order.shipped", 3, 4, key="a", vip=True)
        await shop.emit("order.paid", "other", key="b")
        shop.start_relay()
        assert await billing.seen(1, "data") == ["other"]
        assert await billing.stored() == 1

    assert await billing.seen(4, "data") == ["other", 1, 3, 4]


async def test_a_key_keeps_its_order_when_its_consumer_gains_a_type(shop, billing, linked):
    ids = await shop.emit("order.paid", 0, key="a")
    await billing.seen(1)
    for process in billing.pipeline.processes:
        await process.terminate()
    billing.write(TAKES_ORDERS.replace('("', '("order.placed", "', 1))
    await billing.pipeline.declare()
    for event_type in ("order.placed", "order.paid"):
        ids += await shop.emit(event_type, 1, key="a")
    await shop.pipeline.until("SELECT count(*) FROM fanline.parcels", 2)
    await billing.start("app")
    assert await billing.seen(3) == ids
    await shop.until_confirmed()
    assert await billing.stored() == 3


async def test_a_subscriber_that_is_away_or_busy_holds_up_no_other(shop, billing, linked, service):
    mail = await service("mail", TAKES_ORDERS)
    await mail.start("app")
    await shop.pipeline.until("SELECT count(*) FROM fanline.subscriber_types WHERE flowing", 4)
    await billing.relay.terminate()
    await shop.relay.terminate()
    async with shop.pipeline.channel() as channel:  # As after the loss of the broker's disk.
        for exchange in ("shop.posts.to.billing", "billing.posts.to.shop"):
            await channel.exchange_delete(exchange)
    shop.start_relay()
    await shop.emit("order.paid", 1)
    await mail.seen(1)
    async with database.connection(shop.pipeline.settings) as db, subscribers.locked(db, "billing"):
        await shop.emit("order.paid", 2)
        await shop.emit("order.paid", 3, key="a")
        await mail.seen(3)
    assert "Waiting for a server" not in shop.relay.log


async def test_what_the_broker_loses_comes_again_and_is_stored_once(shop, billing, linked):
    first = await shop.emit("order.paid", *range(5), key="a")
    await billing.seen(5)
    await billing.relay.terminate()
    lost = await shop.emit("order.paid", *range(5), key="a")
    await eventually(lambda: shop.pipeline.depth("billing.posts.from.shop"))
    async with connected(shop.pipeline.settings) as broker:
        await broker.call("queue_purge", "billing.posts.from.shop")
        await broker.call("queue_delete", "shop.posts.subscribers")
    async with shop.pipeline.channel() as channel:
        await channel.exchange_delete("shop.posts.to.billing")
    behind = await shop.emit("order.paid", *range(12_000), key="a")
    billing.start_relay()
    billing.start_relay()

    assert await billing.seen(12_010) == first + lost + behind
    await shop.until_confirmed()
    assert await billing.stored() == 12_010


@pytest.mark.slow
async def test_readers_that_are_attached_but_dead_hold_up_nothing(shop, billing, linked):
    async with AsyncExitStack() as stack:
        broker = await stack.enter_async_context(connected(shop.pipeline.settings))
        for queue in ("billing.posts.from.shop", "shop.posts.subscribers"):
            await stack.enter_async_context(subscribed(broker, queue, prefetch=1000))
        for each in (shop, billing):
            await each.relay.terminate()
            each.start_relay()

        ids = await shop.emit("order.paid", *range(3))

        assert sorted(await billing.seen(3)) == sorted(ids)
        await shop.until_confirmed()


async def test_a_frozen_relay_loses_its_turn_and_leaves_when_it_wakes(shop, billing, linked):
    async def readers():
        return (await shop.pipeline.queue("billing.posts.from.shop")).consumer_count

    (frozen := billing.relay).freeze()
    await billing.rows("UPDATE fanline.reading_turn SET until = now()")
    billing.start_relay()
    await eventually(readers, 2)

    ids = await shop.emit("order.paid", *range(3), key="a")

    assert await billing.seen(3) == ids
    os.kill(frozen.pid, signal.SIGCONT)
    await eventually(readers, 1)
    assert frozen.running


async def test_either_database_may_go_back_to_a_backup(shop, billing, linked):
    before = await shop.emit("order.paid", 1)
    await shop.until_confirmed()
    [[stored]] = await billing.rows("SELECT stored FROM fanline.sources")
    after = await shop.emit("order.paid", 2)
    await billing.seen(2)
    await shop.until_confirmed()

    await billing.relay.terminate()
    await billing.rows("DELETE FROM seen WHERE id = %s", after)
    for table in ("inbox", "event_log"):
        await billing.rows(f"DELETE FROM fanline.{table} WHERE starts_with(event_id, %s)", after)
    await billing.rows("UPDATE fanline.consumers SET generation = generation + 1")
    await billing.rows("UPDATE fanline.sources SET stored = %s", [stored])
    billing.start_relay()
    assert await billing.seen(2) == before + after

    await shop.until_confirmed()
    await shop.relay.terminate()
    await shop.rows("DELETE FROM fanline.parcels WHERE after = %s", [stored])
    await shop.rows("UPDATE fanline.subscribers SET last_parcel = %s", [stored])
    latest = await shop.emit("order.paid", 3)
    shop.start_relay()
    assert await billing.seen(3) == before + after + latest


async def test_a_late_subscriber_gets_history_when_it_asks(service):
    shop = await service("shop", 'app.transactional("order.paid")(note)')
    await shop.start()
    old = await shop.emit("order.paid", *range(5), key="a")
    await shop.pipeline.until("SELECT count(*) FROM fanline.event_log", 5)
    billing = await service(
        "billing",
        f"""
        {TAKES_ORDERS}
        other = Consumer("other")
        other.transactional("order.paid", source="shop")(note)
        """,
    )
    await billing.pipeline.declare()
    asked = await billing.cli("rewind", "app", "--since", "1h", "--type", "order.paid")
    assert "Asked shop" in asked.out
    new = await shop.emit("order.paid", 5, key="a")
    await billing.start("app")

    assert await billing.seen(6) == old + new
    await billing.pipeline.until("SELECT count(*) FROM fanline.history_requests", 0)
    assert await billing.pipeline.depth("billing.other.worker") == 1
    assert await billing.stored() == 6


async def test_history_is_in_order_though_another_consumer_had_part_of_it(shop, billing, linked):
    ids = []
    for event_type in ("order.placed", "order.paid") * 2:
        ids += await shop.emit(event_type, 0, key="a")
    await billing.seen(2)
    await billing.rows("TRUNCATE seen")
    late = 'late.transactional("order.placed", "order.paid", source="shop")(note)'
    billing.write(f'{TAKES_ORDERS}\nlate = Consumer("late", ordered=True)\n{late}')
    await billing.relay.terminate()
    await billing.pipeline.declare()
    await billing.cli("rewind", "late", "--since", "1h")
    await billing.start("late")
    await billing.pipeline.until("SELECT count(*) FROM fanline.inbox WHERE consumer = 'late'", 4)
    assert await billing.rows("SELECT id FROM seen ORDER BY n") == [(each,) for each in ids]


async def test_only_exported_types_leave(shop, billing):
    shop.pipeline.extra_environment["FANLINE_EXPORTS"] = "*.paid, cart.*"
    await shop.start()
    early = await shop.emit("order.shipped", 0)
    await shop.pipeline.until("SELECT count(*) FROM fanline.event_log", 1)
    await billing.start("app")
    await shop.until_subscribed()
    kept, sent = await shop.emit("order.shipped", 1), await shop.emit("order.paid", 2)

    assert await billing.seen(1) == sent
    await billing.pipeline.until("SELECT refused FROM fanline.sources", ["order.shipped"])
    assert "It refuses order.shipped" in (await billing.cli("services", "list")).out
    assert await billing.stored() == 1

    await shop.relay.terminate()
    shop.start_relay(FANLINE_EXPORTS="order.*")
    await billing.rows("UPDATE fanline.sources SET has_news = true")
    assert await billing.seen(3) == sent + early + kept
    assert await shop.rows("TABLE fanline.unsubscribed") == []


async def test_a_silent_subscriber_keeps_the_log_until_it_is_removed(shop, billing, linked):
    async def expired():
        async with database.connection(shop.pipeline.settings) as db:
            return (await event_log.expire(db, await shop.pipeline.value("SELECT now()"), None))[0]

    await shop.emit("order.paid", 1)
    await shop.until_confirmed()
    await billing.relay.terminate()
    await shop.emit("order.paid", 2)
    await shop.pipeline.until("SELECT events_out FROM fanline.subscribers", 1)
    await shop.rows("UPDATE fanline.subscribers SET heard_at = now() - interval '3 days'")

    assert await expired() == 1
    assert "fanline services remove billing" in (await shop.cli("services", "list")).out
    assert "These do: billing" in (await shop.cli("services", "remove", "biling", code=1)).err
    await shop.cli("services", "remove", "billing", "--yes")
    assert (await shop.services())["subscribers"] == []
    dropped = await shop.pipeline.value("SELECT event_id FROM fanline.event_log")
    assert "it was removed before it had confirmed" in (await shop.cli("trace", dropped)).out
    assert "still at the source (shop)" in (await billing.cli("trace", dropped, code=1)).err
    await shop.emit("order.paid", 3)
    await shop.pipeline.until("SELECT count(*) FROM fanline.event_log", 2)
    async with (
        database.connection(shop.pipeline.settings) as db,
        db.transaction(force_rollback=True),
    ):
        assert (await event_log.expire(db, await shop.pipeline.value("SELECT now()"), None))[0] == 2

    billing.start_relay()
    assert await billing.seen(3, "data") == [1, 2, 3]


async def test_the_audit_finds_and_mends_an_event_that_no_parcel_has(shop, billing, linked):
    await shop.relay.terminate()
    ids = await shop.emit("order.paid", 1, key="a")
    await shop.pipeline.relay_once()
    await shop.rows("DELETE FROM fanline.unsent")

    assert (await shop.cli("audit", "--json", code=1)).json[-1]["unaccounted_ids"] == ids
    assert (await shop.cli("audit", "--json", "--repair")).json[-1]["resent"] == 1
    shop.start_relay()
    assert await billing.seen(1) == ids


async def test_retiring_the_last_handler_ends_the_subscription_on_both_sides(shop, billing, linked):
    for event_type in ("order.paid", "order.shipped from shop"):
        await billing.cli("consumers", "retire", "app", "--type", event_type, "--yes")

    await shop.pipeline.until("SELECT count(*) FROM fanline.subscribers", 0)
    await billing.pipeline.until("SELECT count(*) FROM fanline.sources", 0)
    async with connected(shop.pipeline.settings) as broker:
        assert await broker.inspect("billing.posts.from.shop") is None


async def test_failures_and_deaths_show_the_names_that_the_source_gave(shop, service):
    billing = await service(
        "billing",
        """
        @app.external("order.paid", source="shop", batch_size=10)
        async def charge(events):
            raise SomeFailed({e.event_id: Permanent("no") for e in events if e.event_id == "bad"})

        @app.on_dead("order.paid", source="shop")
        async def give_up(event, error, db):
            await note([event], db)
        """,
    )
    await billing.start("app")
    await shop.start()
    for name in ("good", "bad"):
        await shop.emit("order.paid", {}, event_ids=[name], key=name)

    assert await billing.seen(1, "source, type, id, key") == [("shop", "order.paid", "bad", "bad")]
    [letter] = (await billing.cli("dlq", "list", "--json", "--event", "bad")).json
    assert (letter["event_id"], letter["event_type"], letter["source"]) == (
        "bad",
        "order.paid",
        "shop",
    )


@pytest.mark.parametrize("slip", ["shpo", ""])
async def test_a_service_keeps_its_name_unless_it_takes_another(shop, slip):
    await shop.pipeline.declare()
    shop.pipeline.configure(namespace=slip)
    with pytest.raises(NotTheOwner, match="FANLINE_NAMESPACE=shop"):
        await shop.pipeline.declare()
    await shop.cli("topology", "take-over", "--yes")
    await shop.pipeline.declare()


async def test_no_service_archives_the_queue_of_another(shop, billing):
    await shop.pipeline.declare()
    refused = await billing.cli("dlq", "archive", "--queue", "shop.app.worker", "--once", code=2)
    assert "fanline's own" in refused.err


async def test_a_source_that_does_not_answer_is_named_and_a_subscriber_needs_a_name(billing):
    await billing.start()
    await billing.rows("UPDATE fanline.sources SET since = now() - interval '1 minute'")
    await billing.pipeline.until("SELECT asked_at IS NOT NULL FROM fanline.sources", True)

    assert (await billing.services())["sources"][0]["state"] == "silent"
    assert "shop: It has never answered" in (await billing.cli("services", "list")).out
    for namespace, error in (("", "Set FANLINE_NAMESPACE"), ("shop", "is this service itself")):
        billing.pipeline.configure(namespace=namespace)
        assert error in (await billing.cli("topology", "declare", code=2)).err
