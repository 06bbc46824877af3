"""A concern claims only what is known, and its remedy can be run as printed."""

import re
import shlex

from fanline.maintenance.alerts import webhook
from fanline.maintenance.failing import Choice
from fanline.maintenance.monitoring import runbook, watching
from fanline.maintenance.monitoring.concerns import EVERY_KIND
from fanline.observability.routes import scrape
from tests.support.command_line import loaded_commands
from tests.support.observing import receiver, value_of


def test_every_command_of_a_remedy_is_complete():
    cli = loaded_commands()
    for kind, known in EVERY_KIND.items():
        advice = known.remedy.format("push") + runbook.section(kind).markdown
        for line in re.findall(r"(?:^|`)fanline ((?!trace`)[^`\n]+)", advice, re.M):
            command, words = cli, shlex.split(line, comments=True)
            while hasattr(command, "commands"):
                command = command.commands[words.pop(0)]
            given = command.make_context(line, words).params
            if line.startswith(("failing retry", "failing give-up")):
                assert Choice(consumer=given["consumer"]).consumer == "push"


async def test_a_breaker_with_nothing_to_try_is_a_warning(shop, pipeline, db):
    async def about_the_breaker():
        found = (await watching.Watcher(pipeline.settings).verdict()).concerns
        return [(each.kind, each.severity) for each in found if "breaker" in each.kind]

    await shop.declare()
    await db.execute("UPDATE fanline.consumers SET breaker_open_until = now()")
    assert await about_the_breaker() == [("breaker_untried", "warning")]
    with receiver() as chat:
        await webhook.alert_once(pipeline.settings, chat.url, db)
    assert await pipeline.value("SELECT count(*) FROM fanline.alerts WHERE name ~ 'Breaker'") == 0

    await shop.queue_up("order.paid", {})
    await db.execute("""
        UPDATE fanline.subscriptions SET since = now() - interval '1 day';
        UPDATE fanline.event_log SET published_at = published_at - interval '10 seconds'
    """)
    assert await about_the_breaker() == [("breaker_open", "critical")]


async def test_the_metric_resolves_nothing_that_cannot_be_known(shop, pipeline, monkeypatch):
    async def values():
        text = (await scrape(watcher, None)).body.decode()
        kinds = "broker_away", "unarchived", "queue_missing"
        return [value_of(text, "fanline_concern", kind=kind) for kind in kinds]

    monkeypatch.setattr(watching, "_FRESH_SECONDS", 0)
    await shop.declare()
    await pipeline.publish(b"{}", exchange="posts.dlq")
    watcher = watching.Watcher(pipeline.settings)
    assert await values() == [0, 1, 0]
    no_such_vhost = pipeline.settings.amqp_url + "-missing"
    watcher.settings = pipeline.settings.model_copy(update={"amqp_url": no_such_vhost})
    assert await values() == [1, 1, None]
