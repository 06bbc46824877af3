import subprocess
import sys

import pytest

from fanline.amqp.publisher import Publisher
from fanline.outbox_relay.batch import publish_batch
from fanline.outbox_relay.cursors import Cursors
from fanline.postgres import database
from tests.support.waiting import eventually
from tests.topology.installation import APP

RESENT = "SELECT count(*) FROM fanline.outbox WHERE target = 'timeline'"


async def test_an_event_is_not_published_while_nothing_is_bound(installation, pipeline):
    await installation.with_effects()
    await pipeline.declare()
    await installation.amqp("exchange_unbind", "timeline.lanes", "posts", "")
    ids = await pipeline.emit("post.created", {})
    settings = pipeline.settings
    async with database.connection(settings) as db, Publisher(settings) as publisher:
        assert (await publish_batch(settings, db, publisher, Cursors())).refused == 1
    assert await pipeline.value("SELECT count(*) FROM fanline.event_log") == 0

    await pipeline.cli("topology", "declare")
    await pipeline.relay_once()
    pipeline.start("consume", "timeline")
    await installation.applied_once(ids)


async def test_an_event_from_before_any_consumer_ran_is_applied(installation, pipeline):
    await installation.with_effects()
    ids = await pipeline.emit("post.created", {})
    pipeline.start("relay")
    await pipeline.until("SELECT count(*) FROM fanline.event_log", 1)
    pipeline.start("consume", "timeline")
    await installation.applied_once(ids)


async def test_a_worker_brings_back_the_queue_that_was_deleted_under_it(installation, pipeline):
    await installation.with_effects()
    await pipeline.declare()
    worker = pipeline.start("consume", "timeline")

    async def consumers():
        return (await pipeline.queue("timeline.worker")).consumer_count

    await eventually(consumers, 1)
    await installation.amqp("queue_delete", "timeline.worker")
    await worker.logged("cancelled the consumer of timeline.worker")
    await eventually(lambda: worker.log.count("Consuming") > 1)
    await eventually(consumers, 1)
    ids = await pipeline.emit("post.created", {})
    await pipeline.relay_once()
    await installation.applied_once(ids)


@pytest.mark.parametrize(
    "unbinding",
    [
        ("exchange_unbind", "timeline.lanes", "posts", ""),
        ("queue_unbind", "timeline.worker", "timeline.lanes.normal", ""),
    ],
)
async def test_a_missing_binding_starts_a_repair_and_a_whole_topology_none(
    installation, pipeline, unbinding
):
    await pipeline.declare()
    await installation.old_queue(
        "theirs"
    )  # With it, `posts` confirms whatever becomes of our copy.
    await installation.amqp("queue_bind", "theirs", "posts", "")
    await installation.watch_once()
    await pipeline.emit("post.created", {})
    await pipeline.relay_once()
    await installation.watch_once()
    assert await pipeline.value(RESENT) == 0

    await installation.amqp(*unbinding)
    await pipeline.emit("post.created", {})
    await pipeline.relay_once()
    await installation.watch_once()
    assert await pipeline.value(RESENT) == 2
    assert (await installation.plan()).differences == []


async def test_without_the_api_bindings_are_still_mended(installation, pipeline):
    await pipeline.declare()
    await installation.amqp("exchange_unbind", "timeline.lanes", "posts", "")
    await installation.amqp("queue_bind", "timeline.worker", "posts", "timeline.worker")
    url = pipeline.settings.management_url
    pipeline.configure(management_url=f"{url}/no/such/place")
    await pipeline.declare()
    assert "HTTP 404" in (await installation.plan()).unchecked
    pipeline.configure(management_url=url)
    assert (await installation.plan()).differences == []


async def test_without_fanline_app_no_consumer_joins_an_installation_of_its_own(
    installation, pipeline
):
    pipeline.write_app(APP.replace('"timeline"', '"mail"'))
    await pipeline.declare()
    await installation.amqp("queue_delete", "mail.vip")
    said = await pipeline.cli("topology", "declare", FANLINE_APP="")
    assert "Declared the registered consumers" in said.out
    assert await pipeline.rows("SELECT name FROM fanline.consumers") == [("mail",)]
    assert await pipeline.depth("mail.vip") == 0
    assert "timeline" not in (await pipeline.cli("topology", "export", FANLINE_APP="")).out


def test_the_http_client_and_aio_pika_are_loaded_only_when_they_are_used():
    code = (
        "import sys, fanline.outbox_relay.relay, fanline.worker.worker;"
        "print({'httpx', 'aio_pika'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-P", "-c", code], text=True) == "set()\n"
