"""What is wrong is named, in the API, the CLI, the metrics and the alerts; what is not, is not."""

import json
import logging
import re
import signal
import time
from contextlib import contextmanager

import psutil
import pytest

from fanline.embedded.processes import send, with_descendants
from fanline.maintenance.alerts import webhook
from fanline.maintenance.monitoring import servers as probing
from fanline.maintenance.monitoring import verdict
from fanline.maintenance.monitoring.concerns import KINDS
from fanline.maintenance.monitoring.watching import Watcher
from fanline.store import processes
from tests.support.feeds import api_client
from tests.support.observing import receiver, value_of
from tests.support.waiting import eventually

log = logging.getLogger(__name__)
UNATTENDED = {"no_relay", "no_archiver", "no_scheduler"}
AWAY = {"postgres": "database_away", "redis": "redis_away", "rabbitmq": "broker_away"}
INTERNALS = re.compile(r"pika|aiormq|AMQPConn|Errno|Exception|Error\b|<|0x")
APP = """
    import asyncio, os
    from fanline import Consumer, RetryAfter, Unavailable

    broken, hooks, slow, rolled, fine = map(Consumer, ["broken", "hooks", "slow", "rolled", "fine"])

    @broken.transactional("order.paid", retry=["1h"])
    async def book(events, db):
        if not os.path.exists("mended"):
            raise KeyError("currency")

    @broken.transactional("ping")
    async def other(events, db):
        pass

    @hooks.external("order.paid")
    async def call(event):
        if event.data["n"] % 2 and not os.path.exists("mended"):
            raise Unavailable("acme.test refuses, token=abc123", destination="acme.test")

    @slow.external("report", timeout="100ms")
    async def report(event):
        await asyncio.sleep(0 if os.path.exists("mended") else 60)

    @rolled.transactional("ping")
    async def old(events, db):
        pass

    @fine.external("order.paid", retry=["1h"])
    async def flaky(event):
        if event.data["n"] in (3, 11, 19):
            raise ValueError("now and then")
        if event.data["n"] in (4, 5):
            raise RetryAfter("10m")

    @fine.external("report", rate="1/h")
    async def limited(event):
        pass
"""
NEWER = """
    @rolled.transactional("order.refunded")
    async def new(events, db):
        pass
"""


async def concerns(pipeline, without=()):
    found = (await Watcher(pipeline.settings).verdict()).concerns
    return {(each.kind, each.consumer): each for each in found if each.kind not in without}


async def kinds(pipeline, without=()):
    return set(await concerns(pipeline, without))


@contextmanager
def frozen(servers, name):
    family = with_descendants([psutil.Process(servers.status()[name].pid)])
    send(signal.SIGSTOP, family)
    try:
        yield
    finally:
        send(signal.SIGCONT, family)


@pytest.mark.slow
async def test_a_frozen_or_stopped_server_is_named_at_once_and_plainly(shop, pipeline, faults):
    await shop.declare()
    async with api_client(pipeline.settings) as api:

        async def away():
            began, answer = time.monotonic(), await api.get("/retry/status")
            log.info("An answer took %.1f s", time.monotonic() - began)
            assert answer.status_code == 200
            found = {c["kind"]: c for c in answer.json()["concerns"] if c["kind"] in AWAY.values()}
            return found and (found, answer.json())

        async def check(name, cause):
            found, status = await eventually(away)
            [(kind, concern)] = found.items()
            assert kind == AWAY[name] and cause in concern["error"], concern
            assert not INTERNALS.search(concern["error"]), concern
            assert status["stale"] == (name == "postgres")
            assert (status["age_seconds"] > 0.4) == (name == "postgres") or name == "redis"
            assert status["consumers"][0]["backlog"] == (None if name == "rabbitmq" else 0)
            section = (await api.get(f"/retry/runbook/{kind}")).json()
            assert section["title"].lower() == concern["runbook"]
            began = time.monotonic()
            once = (await pipeline.cli("status", "--json", code=int(name != "redis"))).json
            log.info("The command took %.1f s", time.monotonic() - began)
            assert kind in [each["kind"] for each in once["concerns"]]
            assert ("outbox" in once) == (name != "postgres")

        assert not await away()
        for name in AWAY:
            with frozen(faults, name):
                await check(name, "answer")
            await eventually(away, {})
        for name in AWAY:
            faults.kill(name)
            await check(name, "refuse")
            if name != "rabbitmq":
                faults.start(name)
                await eventually(away, {})


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (
            "AMQPConnectorStackTimeout: Timeout during AMQP handshake'::1'/(<AF_INET: 2>",
            "not answer",
        ),
        ('StreamLostError: ("Stream connection lost: ConnectionResetError(104)",)', "was closed"),
        ("ACCESS_REFUSED - Login was refused using authentication mechanism PLAIN", "password"),
        ("[Errno -2] Name or service not known", "name is not found"),
    ],
)
def test_a_clients_internals_become_plain_words(theirs, ours):
    said = probing.plainly(f"Cannot reach RabbitMQ at mq:5672: {theirs}. Check FANLINE_AMQP_URL.")
    assert ours in said and "mq:5672" in said and not INTERNALS.search(said)


async def test_what_cannot_be_read_is_a_concern_and_a_lock_is_no_outage(pipeline, db):
    watcher = Watcher(pipeline.settings.model_copy(update={"redis_url": "none"}))
    async with db.transaction():
        await db.execute("LOCK fanline.outbox")
        waiting = await watcher.verdict(probing.SILENT_SECONDS + 1)
    assert [each.kind for each in waiting.concerns] == ["unreadable"]
    assert "outbox" not in waiting.as_json()
    assert {each.kind for each in (await watcher.verdict()).concerns} >= UNATTENDED

    await db.execute("DELETE FROM fanline.migrations WHERE name ~ 'verdict'")
    [only] = (await pipeline.cli("status", "--json", code=1)).json["concerns"]
    assert only["kind"] == "unreadable" and "fanline migrate" in only["error"]


async def test_each_missing_process_is_named_and_a_frozen_one_is_missing(
    shop, pipeline, monkeypatch
):
    await shop.declare()
    await pipeline.publish(b"{}", exchange="posts.dlq")
    nobody = {(kind, None) for kind in UNATTENDED} | {("no_worker", "shop")}
    assert await kinds(pipeline) == nobody | {("unarchived", None)}
    shown = (await pipeline.cli("status")).out
    for words in ("5 things need attention", "No relay is running", "`fanline consume shop`"):
        assert words in shown
    assert "The runbook is in fanline's own manual" in shown

    pipeline.shorten("fanline.store.processes.BEAT_SECONDS", 0.2)
    commands = (["relay"], ["dlq", "archive"], ["scheduler"], ["consume", "shop"])
    running = [pipeline.start(*command) for command in commands]
    await eventually(lambda: kinds(pipeline), {("dead_letters", None)})
    await pipeline.cli("dlq", "discard", "--all", "--yes")
    assert "All is well" in (await pipeline.cli("status")).out

    second = pipeline.start("consume", "shop")
    await second.logged("Consuming")
    assert await running.pop().terminate() == 0
    assert await kinds(pipeline) == set()

    monkeypatch.setattr(processes, "MISSING_SECONDS", 1)
    for process in (*running, second):
        process.freeze()
    await eventually(lambda: kinds(pipeline), nobody)

    pipeline.shorten("fanline.maintenance.control.consumers.STOP_SECONDS", 0.5)
    paused = await pipeline.cli("consumers", "pause", "shop", "--json")
    assert not paused.json["workers_stopped"] and "has not stopped" in paused.json["message"]
    assert "did not stop" in (await concerns(pipeline))["paused", "shop"].message


async def test_failures_that_last_are_named_with_their_error_and_others_are_not(
    pipeline, db, monkeypatch
):
    for patience in ("FAILING_SECONDS", "PARKED_SECONDS"):
        monkeypatch.setattr(verdict, patience, 1)
    pipeline.write_app(APP + NEWER)
    await pipeline.declare()
    pipeline.write_app(APP, "before.py")
    await pipeline.run("broken", "hooks", "slow", "rolled", "fine")
    await pipeline.emit("order.paid", *[{"n": n} for n in range(40)])
    await pipeline.emit("report", {}, {})
    await pipeline.emit("order.refunded", *[{}] * 20)

    async def named():
        await pipeline.emit("ping", {})  # Another handler's successes hide nothing.
        return await kinds(pipeline, UNATTENDED)

    parked = {("parked", name) for name in ("hooks", "slow", "rolled")}
    await eventually(named, {("failing", "broken")} | parked)
    counted = "SELECT sum(count) FROM fanline.outcome_counts WHERE consumer = 'fine' AND "
    await pipeline.until(counted + "outcome IN ('done', 'retried', 'parked')", 41)
    await pipeline.until("SELECT count(*) FROM fanline.attempts WHERE consumer = 'broken'", 40)
    await db.execute("UPDATE fanline.attempts SET first_at = first_at - interval '5 minutes'")
    found = await concerns(pipeline, UNATTENDED)
    assert {name: each.error.partition(":")[0] for (_, name), each in found.items()} == {
        "broken": "KeyError",
        "hooks": "Unavailable",
        "slow": "TimeLimitExceeded",
        "rolled": "This worker has no handler for order.refunded.",
    }
    assert "40 events" in found["failing", "broken"].message
    assert "abc123" not in found["parked", "hooks"].error

    with receiver() as chat:
        await webhook.alert_once(pipeline.settings, chat.url, db)
    [told] = map(json.loads, chat.bodies)
    alerts = {a["labels"]["consumer"]: a["annotations"]["error"] for a in told["alerts"]}
    assert alerts.keys() == {"broken", "hooks", "slow", "rolled"} and "currency" in alerts["broken"]
    async with api_client(pipeline.settings) as api:
        metrics = (await api.get("/metrics")).text
    assert value_of(metrics, "fanline_concern", kind="failing", consumer="broken") == 1
    assert value_of(metrics, "fanline_concern", kind="redis_away") == 0

    assert re.search(r"^broken +failing ", (await pipeline.cli("status")).out, re.M)

    (pipeline.directory / "mended").touch()
    await pipeline.emit("order.paid", {"n": 0})
    await eventually(lambda: kinds(pipeline, UNATTENDED), {("parked", "rolled")})

    async def given_up():
        await pipeline.cli("failing", "give-up", "--consumer", "rolled", "--yes", code=None)
        return await kinds(pipeline, {*UNATTENDED, "unarchived"})

    await eventually(given_up, {("dead_letters", "rolled")})


async def test_only_retry_queues_that_are_used_or_hold_something_are_listed(shop, pipeline):
    async def listed():
        return re.findall(r"shop\.retry\.(\w+)", (await pipeline.cli("status")).out)

    await shop.declare('retry=["200ms", "1h"]')
    assert await listed() == ["60m"]
    worker = pipeline.start("consume", "shop")
    await worker.logged("Consuming")
    assert await listed() == ["200ms", "60m"]

    await worker.terminate()
    await pipeline.publish(b"{}", exchange="", key="shop.retry.60m")
    await shop.declare('retry=["2h"]')
    await pipeline.start("consume", "shop").logged("Consuming")
    assert await listed() == ["60m", "120m"]


async def test_a_backlog_or_an_outbox_is_a_concern_while_it_does_not_shrink_or_is_very_old(
    shop, pipeline, db
):
    await shop.declare()
    await shop.queue_up("order.paid", *[{}] * 1001)
    await db.execute("""
        UPDATE fanline.subscriptions SET since = now() - interval '1 day';
        UPDATE fanline.event_log SET published_at = published_at - interval '10 minutes';
        INSERT INTO fanline.outbox (event_type, available_at) VALUES ('a', now() - interval '2m')
    """)
    for before, expected in (
        (5000, set()),
        (1, {("backlog_growing", "shop"), ("outbox_stuck", None)}),
    ):
        figures = {"shop": {"backlog": before, "retrying": 0, "done": 0, "failed": 0}}
        await db.execute("TRUNCATE fanline.samples")
        await db.execute(
            "INSERT INTO fanline.samples VALUES (now(), %s, 1, %s)", [before, json.dumps(figures)]
        )
        assert await kinds(pipeline, {*UNATTENDED, "no_worker"}) == expected

    figures["shop"]["backlog"] = 1002
    await db.execute("UPDATE fanline.samples SET outbox = 2, consumers = %s", [json.dumps(figures)])
    assert await kinds(pipeline, {*UNATTENDED, "no_worker"}) == set()
    await db.execute("""
        UPDATE fanline.event_log SET published_at = published_at - interval '3 hours';
        UPDATE fanline.outbox SET available_at = available_at - interval '3 hours'
    """)
    assert await kinds(pipeline, {*UNATTENDED, "no_worker"}) == expected


async def test_a_park_beyond_the_longest_retry_queue_is_named(pipeline, monkeypatch):
    monkeypatch.setattr(verdict, "PARKED_SECONDS", 0)
    pipeline.write_app(APP.replace('destination="acme.test"', 'destination="a", retry_after="3h"'))
    await pipeline.run("hooks")
    await pipeline.emit("order.paid", {"n": 1}, {"n": 3})
    await pipeline.until("SELECT count(*) FROM fanline.outbox WHERE target = 'hooks'", 2)
    assert await pipeline.value("SELECT count(*) FROM fanline.expected") == 0
    assert (await concerns(pipeline))["parked", "hooks"].message == "hooks has 2 events parked."


async def test_a_breakers_error_is_masked_by_todays_names(shop, pipeline, db):
    await shop.declare()
    await db.execute("""
        UPDATE fanline.consumers SET sensitive = '{shoe}', breaker_error = 'No shoe=44712 here',
            breaker_open_until = now() + '1h'
    """)
    error = (await concerns(pipeline))["breaker_open", "shop"].error
    assert "shoe" in error and "44712" not in error


@pytest.mark.parametrize("name", ["redis", "rabbitmq"])
async def test_a_slow_reading_hides_no_outage(pipeline, db, faults, name):
    watcher = Watcher(pipeline.settings)
    async with db.transaction():
        await db.execute("LOCK fanline.dead_letters")
        assert [each.kind for each in (await watcher.verdict(1)).concerns] == ["unreadable"]
        with frozen(faults, name):
            began = time.monotonic()
            found = (await watcher.verdict(60)).concerns  # The reading is given up after 30 s.
            log.info("It was named after %.1f s", time.monotonic() - began)
        assert [each.kind for each in found] == [AWAY[name], "unreadable"]
        assert "takes long" in found[1].error
        await watcher.close()


async def test_the_webhook_tells_of_postgresql_without_it(pipeline, monkeypatch):
    monkeypatch.setitem(KINDS, "database_away", KINDS["database_away"]._replace(wait_seconds=0))
    nowhere = f"postgresql:///shop?host={pipeline.directory}"
    with receiver() as chat:
        await webhook.Outage(pipeline.settings, chat.url).look()
        assert chat.bodies == []
        settings = pipeline.settings.model_copy(update={"database_url": nowhere})
        outage = webhook.Outage(settings, chat.url)
        for _ in range(2):
            await outage.look()
        outage.checked_at = await pipeline.value("SELECT now()")
        await outage.look()
    told = [alert for body in chat.bodies for alert in json.loads(body)["alerts"]]
    assert [(each["status"], each["labels"]["alertname"]) for each in told] == [
        ("firing", "FanlineDatabaseAway"),
        ("resolved", "FanlineDatabaseAway"),
    ]
