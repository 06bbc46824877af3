import json

import pytest

from fanline.topology.layout import Layout
from fanline.topology.policies import harm
from tests.topology.installation import APP


def summary(plan):
    return {(each.action, each.kind, each.name) for each in plan.differences}


async def test_check_names_what_is_missing_and_changes_nothing(installation, pipeline):
    lines = (await pipeline.cli("topology", "check", code=1)).out.splitlines()
    assert "The queue timeline.worker is missing. Run `fanline topology declare`." in lines
    assert all(line.endswith("Run `fanline topology declare`.") for line in lines)
    assert await installation.http("GET", "queues") == []
    assert await pipeline.rows("SELECT * FROM fanline.consumers") == []

    await pipeline.declare()
    assert (await pipeline.cli("topology", "check", "--json")).json == []


async def test_a_queue_with_other_arguments_is_named_and_left_alone(installation, pipeline):
    await installation.old_queue("timeline.retry.1s", message_ttl=60_000)
    await pipeline.publish(*range(5), exchange="", key="timeline.retry.1s")
    facts = "The queue timeline.retry.1s has x-message-ttl 60000, but fanline needs 1000."

    assert facts in (await pipeline.cli("topology", "plan")).out
    assert facts in (await pipeline.cli("topology", "check", code=1)).out
    assert facts in (await pipeline.cli("topology", "declare", code=1)).err
    assert facts in (await pipeline.cli("consume", "timeline", code=1)).err
    assert await pipeline.depth("timeline.retry.1s") == 5

    pipeline.configure(management_url="")
    blind = await installation.plan()
    assert [each.problem for each in blind.differences] == [facts]
    assert "FANLINE_MANAGEMENT_URL" in blind.unchecked


async def test_long_names_do_not_hide_a_mismatch(installation, pipeline):
    pipeline.configure(namespace="n" * 64, management_url="")
    pipeline.write_app(APP.replace('"timeline"', repr("c" * 64)))
    name = f"{'n' * 64}.{'c' * 64}.retry.1s"
    await installation.old_queue(name, message_ttl=60_000)
    (found,) = [
        each for each in (await installation.plan()).differences if each.action == "replace"
    ]
    assert (found.name, found.argument, found.wanted) == (name, "x-message-ttl", "1000")


async def test_bindings_that_are_missing_or_bypass_the_lanes(installation, pipeline):
    await pipeline.declare()
    await installation.amqp("queue_unbind", "timeline.vip", "timeline.lanes", "vip")
    await installation.amqp("queue_bind", "timeline.worker", "posts", "any.key")
    await installation.old_queue("mail.worker")
    await installation.amqp("queue_bind", "mail.worker", "posts", "")
    assert summary(await installation.plan()) == {
        ("create", "binding", "timeline.lanes -> timeline.vip (key vip)"),
        ("remove", "binding", "posts -> timeline.worker (key any.key)"),
    }

    await pipeline.declare()
    assert summary(await installation.plan()) == set()
    await pipeline.publish({}, key="vip")
    depths = [await pipeline.depth(q) for q in ("timeline.vip", "timeline.worker", "mail.worker")]
    assert depths == [1, 0, 1]


async def test_policies_and_operator_policies(installation, pipeline):
    await pipeline.declare()
    harmful = {"overflow": "drop-head", "queue-leader-locator": "balanced"}
    await installation.http("PUT", "policies", "mine", pattern=r"\.worker$", definition=harmful)
    await installation.http(
        "PUT", "operator-policies", "ops", pattern="worker", definition={"expires": 10**8}
    )
    elsewhere = {"alternate-exchange": "elsewhere"}
    await installation.http("PUT", "policies", "catch", pattern="^posts$", definition=elsewhere)

    found = {each.argument: each for each in (await installation.plan()).faults}
    assert found.keys() == {"overflow", "expires", "alternate-exchange"}
    assert (found["overflow"].found, found["overflow"].wanted) == ("drop-head", "reject-publish")
    assert "policy mine" in found["overflow"].problem
    assert "operator policy ops" in found["expires"].problem


@pytest.mark.parametrize(
    ("queue", "key", "value", "version", "harmful"),
    [
        ("c.worker", "consumer-timeout", 60_000, "4.2.5", True),
        ("c.worker", "consumer-timeout", 1_800_000, "4.2.5", False),
        ("c.worker", "message-ttl", 10**9, "4.2", True),
        ("c.retry.1s", "message-ttl", 999, "4.2", True),
        ("c.retry.1s", "message-ttl", 1000, "4.2", False),
        ("c.worker", "delivery-limit", 20, "4.2", True),
        ("c.worker", "delivery-limit", -1, "4.2", False),
        ("c.worker", "delivery-limit", -1, "3.13.7", True),
        ("c.worker", "max-length", 10, "4.2", False),
        ("c.worker", "overflow", "reject-publish", "4.2", False),
        ("c.worker", "dead-letter-exchange", "other", "4.2", False),
        ("c.retry.1s", "dead-letter-routing-key", "other", "4.2", True),
    ],
)
def test_which_policies_do_harm(queue, key, value, version, harmful):
    queues = {each.name: each for each in Layout().of("c", [1000]).queues}
    assert (key in harm(queues[queue], {key: value}, version, held_seconds=95)) == harmful


async def test_leftovers_are_shown_but_are_no_fault(installation, pipeline):
    await pipeline.declare()
    await installation.old_queue("timeline.retry.5m")
    pipeline.configure(retry_delays=("2s",))
    await pipeline.declare()
    plan = await installation.plan()
    assert summary(plan) == {("keep", "queue", f"timeline.retry.{d}") for d in ("1s", "5m")}
    assert plan.faults == []


async def test_registered_consumers_and_types_without_a_handler(installation, pipeline):
    pipeline.write_app(APP.replace('"timeline"', '"mail"'), "mail.py")
    await pipeline.declare()
    pipeline.write_app(APP.replace('"post.created"', '"post.created", "post.liked"'), "old.py")
    await pipeline.declare()
    pipeline.write_app(APP)
    await installation.amqp("queue_delete", "mail.vip")

    orphan, queue = map(str, (await installation.plan()).faults)
    assert "`fanline consumers retire timeline --type post.liked`" in orphan
    assert queue.startswith("The queue mail.vip is missing.")


async def test_exported_definitions_import(installation, pipeline):
    no_servers = dict.fromkeys((f"FANLINE_{s}_URL" for s in ("DATABASE", "AMQP", "REDIS")), "")
    exported = await pipeline.cli("topology", "export", "--vhost", pipeline.vhost, **no_servers)
    async with pipeline.management() as api:
        (await api.post("/api/definitions", json=json.loads(exported.out))).raise_for_status()
    assert summary(await installation.plan()) == {("create", "subscription", "timeline")}
