import socket
from dataclasses import replace
from datetime import timedelta

import pytest
from rich.console import Console

from fanline.amqp.connection import connected
from fanline.app import load_consumers
from fanline.cli.drawing import Picture, tables
from fanline.maintenance.monitoring import depths, history, read_status
from fanline.maintenance.monitoring.monitor import DueEvents, monitor_once
from fanline.processes.autoscaler import Autoscaler
from fanline.store.samples import ConsumerSample
from fanline.topology.layout import Layout
from tests.support.held import hold


async def test_status_shows_where_everything_waits(shop, pipeline):
    await shop.declare()
    await shop.queue_up("order.paid", {}, {}, {})
    await shop.queue_up("order.paid", {}, vip=True)
    await pipeline.emit("order.paid", {}, {})
    await pipeline.emit("order.paid", {}, delay="1h")
    await pipeline.rows(
        "INSERT INTO fanline.dead_letters (consumer, body, reason, error, state) VALUES "
        "('shop', '', 'malformed', '', 'open'), ('shop', '', 'malformed', '', 'discarded')"
    )

    status = (await pipeline.cli("status", "--json")).json

    assert {queue["name"]: queue["ready"] for queue in status["queues"]} == {
        "shop.vip": 1,
        "shop.worker": 3,
        "shop.retry.100ms": 0,
        "shop.retry.200ms": 0,
        "posts.dlq": 0,
        "posts.dlq.undecodable": 0,
    }
    outbox, [consumer] = status["outbox"], status["consumers"]
    assert (outbox["due"], outbox["deferred"], outbox["estimated"]) == (2, 1, False)
    assert 0 < outbox["age_seconds"] < 100 < 3500 < outbox["next_due_seconds"] < 3600
    assert (consumer["backlog"], consumer["dead_letters"], status["dead_letters"]) == (4, 1, 1)


async def test_without_the_broker_it_shows_the_rest_and_fails_in_one_line(shop, pipeline):
    await shop.declare()
    await pipeline.emit("order.paid", {}, {})
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        url = f"amqp://u:secret@127.0.0.1:{not_listening.getsockname()[1]}"
        result = await pipeline.cli("status", code=1, FANLINE_AMQP_URL=url)
    assert "2 due" in result.out and "shop" in result.out
    [line] = result.err.splitlines()
    assert "Cannot reach RabbitMQ" in line and "secret" not in line


async def test_a_backlog_is_as_old_as_its_first_unhandled_event(shop, pipeline, db):
    await shop.declare()
    await db.execute("UPDATE fanline.subscriptions SET since = now() - interval '1 day'")
    for age, handled in (("3 hours", True), ("2 hours", False), ("1 hour", False)):
        [event_id] = await shop.queue_up("order.paid", {})
        await db.execute(
            "UPDATE fanline.event_log SET published_at = now() - %s::interval WHERE event_id = %s",
            [age, event_id],
        )
        if handled:
            await db.execute(
                "INSERT INTO fanline.inbox (consumer, event_id) VALUES ('shop', %s)", [event_id]
            )
    [consumer] = (await read_status(pipeline.settings, db)).consumers
    assert consumer.backlog_age_seconds == pytest.approx(7200, abs=60)


async def test_rates_and_time_to_drain_are_drawn_and_errors_stay_text(shop, pipeline, db):
    await shop.declare()
    await shop.queue_up("order.paid", *[{}] * 50)
    await db.execute("INSERT INTO fanline.outcome_counts VALUES ('shop', 'done', 1000)")
    await db.execute(
        "UPDATE fanline.consumers SET breaker_open_until = 'infinity', breaker_error = %s",
        ["[bold]down\x1b[2J"],
    )
    now = (await read_status(pipeline.settings, db)).as_sample()
    earlier = replace(
        now, at=now.at - timedelta(seconds=100), consumers={"shop": ConsumerSample(1050, 0, 0, 0)}
    )

    status = await read_status(pipeline.settings, db, earlier)

    assert status.consumers[0].drain_seconds == pytest.approx(5, rel=0.05)
    console = Console(width=120, color_system=None)
    with console.capture() as screen:
        console.print(Picture().draw(status))
    for expected in ("normal 50", "10 done/s", "drains in 5.", "breaker open", r"[bold]down\x1b"):
        assert expected in screen.get()


async def test_a_large_outbox_is_estimated_and_a_small_part_of_it_counted(db, monkeypatch):
    monkeypatch.setattr(depths, "EXACT_ROWS", 100)
    monkeypatch.setattr(depths, "_SAMPLED_PAGES", 200)
    await db.execute(
        "INSERT INTO fanline.outbox (event_id, event_type, available_at) "
        "SELECT n, 't', now() + (n > 7)::int * interval '1 day' FROM generate_series(1, 30007) n"
    )
    outbox = await depths.read_outbox(db)
    assert (outbox.due, outbox.estimated) == (7, True)
    assert outbox.deferred == pytest.approx(30_000, rel=0.3)


async def test_held_events_are_backlog_wherever_that_is_shown_or_acted_on(
    pipeline, db, monkeypatch
):
    pipeline.configure(app=("timeline",))
    await pipeline.declare()
    await pipeline.emit("post.created", {}, {})
    await pipeline.relay_once()
    await hold(db, "timeline", 30, "post.created", age="2 hours")

    status = await read_status(pipeline.settings, db)
    [timeline] = status.consumers
    assert (timeline.backlog, timeline.held) == (32, 30)
    assert timeline.backlog_age_seconds == pytest.approx(7200, abs=60)
    console = Console(width=120, color_system=None)
    with console.capture() as screen:
        console.print(tables(status), Picture().draw(status))
    assert "30 of its backlog are held" in screen.get() and "held 30" in screen.get()

    monkeypatch.setenv("FANLINE_EVENTS_PER_WORKER", "10")
    monkeypatch.setenv("FANLINE_MAX_WORKERS", "6")
    autoscaler = Autoscaler(pipeline.settings, load_consumers(pipeline.settings.app))
    async with connected(pipeline.settings) as broker:
        await monitor_once((db, broker), Layout(), [20], DueEvents())
        [sample] = await history(db)
        assert (sample.consumers["timeline"].backlog, sample.level) == (32, 1)

        assert [each.depth for each in await autoscaler.plan((db, broker))] == [32]
        await db.execute("UPDATE fanline.consumers SET breaker_open_until = 'infinity'")
        assert [each.workers for each in await autoscaler.plan((db, broker))] == [1]
