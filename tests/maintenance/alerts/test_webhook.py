import asyncio
import json
from datetime import timedelta

import pytest

from fanline.errors import UsageError
from fanline.maintenance.alerts.webhook import AlertSettings, alert_once
from fanline.postgres import database
from fanline.store import samples
from tests.support.observing import receiver

OPEN = "UPDATE fanline.consumers SET breaker_open_until = now() + '1h', breaker_error = %s"
CLOSE = "UPDATE fanline.consumers SET breaker_open_until = NULL"
AGE = "UPDATE fanline.alerts SET since = since - interval '10 minutes'"
RUNNING = """
    INSERT INTO fanline.processes
    SELECT unnest(ARRAY['relay', 'archiver', 'scheduler', 'consume analytics']),
           '', 1, now() + '1h', false
"""
STUCK = "INSERT INTO fanline.outbox (event_type, available_at) VALUES ('a', now() - interval '2m')"


@pytest.fixture
def chat():
    with receiver() as server:
        yield server


@pytest.fixture
async def check(pipeline, chat):
    """Runs that many monitors at once, and returns the messages that they sent."""
    pipeline.configure(app=("analytics",))
    await pipeline.declare()
    await pipeline.rows(RUNNING)
    settings = pipeline.settings

    async def monitor():
        async with database.connection(settings) as db:
            await alert_once(settings, f"{chat.url}/hidden-path", db)

    async def check(monitors=1):
        chat.bodies.clear()
        await asyncio.gather(*(monitor() for _ in range(monitors)))
        return [json.loads(body) for body in chat.bodies]

    return check


def names(message):
    return [alert["labels"]["alertname"].removeprefix("Fanline") for alert in message["alerts"]]


async def test_a_key_that_is_held_too_long_is_an_alert(db, check):
    await db.execute(
        "INSERT INTO fanline.gates (consumer, handler, for_key, value, events, blocker, since) "
        "VALUES ('analytics', 'post.created', true, 'k', 1, 'e', now() - interval '14 minutes')"
    )
    assert await check() == []
    await db.execute("UPDATE fanline.gates SET since = since - interval '2 minutes'")
    assert [names(message) for message in await check()] == [["KeyHeld"]]


async def test_alerts_come_together_and_once_and_then_resolve(pipeline, db, check):
    assert await check() == []
    await db.execute(OPEN, ["<!channel> `x` @here & <http://a|b>"])
    await db.execute(STUCK)
    await db.execute("DELETE FROM fanline.processes WHERE role ~ 'consume'")
    await db.execute(
        "INSERT INTO fanline.dead_letters (consumer, reason, error, body) "
        "VALUES ('analytics', 'permanent', 'No.', ''), ('<any name>', 'permanent', 'No.', '');"
        "INSERT INTO fanline.jobs VALUES ('report', 'analytics', '* * * * *', 'UTC', '{}', false);"
        "INSERT INTO fanline.job_runs (job, tick, consumer, parents, status) "
        "VALUES ('report', now(), 'analytics', '{}', 'failed')"
    )
    [(now,)] = await pipeline.rows("SELECT now()")
    figures = {"analytics": samples.ConsumerSample(10, 0, 0, 0)}
    await samples.record(db, samples.Sample(now - timedelta(minutes=3), 0, 0, figures))
    await pipeline.publish(*[b"{}"] * 1001)
    await pipeline.publish(b"{}", exchange="posts.dlq")

    [at_once] = await check(monitors=3)
    assert names(at_once) == ["JobFailed", "NewDeadLetters", "NewDeadLetters"]
    subjects = [alert["labels"].get("consumer") for alert in at_once["alerts"][1:3]]
    assert subjects == [None, "analytics"]
    assert await check() == []

    await db.execute(AGE)
    [lasting] = await check(monitors=3)
    assert names(lasting) == [
        "ArchiverBehind",
        "BacklogGrowing",
        "BreakerOpen",
        "NoWorker",
        "OutboxStuck",
    ]
    assert "`&lt;!channel&gt; 'x' @\u200bhere &amp; &lt;http://a|b&gt;`" in lasting["text"]

    await db.execute(f"{CLOSE}; DELETE FROM fanline.outbox")
    [over] = await check(monitors=3)
    assert (over["status"], names(over)) == ("resolved", ["BreakerOpen", "OutboxStuck"])
    assert await check() == []

    await db.execute("UPDATE fanline.alerts SET told_at = told_at - interval '5 hours'")
    [reminder] = await check()
    assert len(reminder["alerts"]) == 6


async def test_what_only_the_broker_knows_does_not_resolve_without_it(pipeline, db, check, chat):
    await pipeline.publish(b"{}", exchange="posts.dlq")
    await db.execute(OPEN, ["Away"])
    await check()
    await db.execute(AGE)
    assert [names(message) for message in await check()] == [["ArchiverBehind", "BreakerOpen"]]
    await db.execute(CLOSE)
    no_such_vhost = {"amqp_url": pipeline.settings.amqp_url + "-missing"}
    await alert_once(pipeline.settings.model_copy(update=no_such_vhost), chat.url, db)
    over = json.loads(chat.bodies[-1])
    assert (over["status"], names(over)) == ("resolved", ["BreakerOpen"])


async def test_a_passing_condition_is_not_told(db, check):
    for statement, parameters in ((OPEN, ["Away"]), (CLOSE, None), (AGE, None), (OPEN, ["Away"])):
        await db.execute(statement, parameters)
        assert await check() == []


async def test_news_waits_for_a_receiver_that_is_down(db, check, chat, caplog):
    await db.execute(STUCK)
    assert await check() == []
    await db.execute(AGE)
    chat.status = 503
    assert await check() == []
    [line] = [each for each in caplog.records if each.name == "fanline"]
    assert line.error == "HTTP 503" and "hidden-path" not in str(vars(line))
    chat.status = 200
    [message] = await check()
    assert (message["status"], names(message)) == ("firing", ["OutboxStuck"])


@pytest.mark.parametrize("url", ["hidden", "ftp://hidden", "http://[hidden", "http:///hidden"])
def test_a_wrong_url_is_refused_and_not_repeated(monkeypatch, url):
    monkeypatch.setenv("FANLINE_ALERT_WEBHOOK_URL", url)
    with pytest.raises(UsageError, match="FANLINE_ALERT_WEBHOOK_URL") as refusal:
        AlertSettings.load()
    assert "hidden" not in str(refusal.value)
