"""One database owns a virtual host and namespace, and the runbook hands it to another."""

import asyncio
import os
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from fanline.amqp.management import Management
from fanline.dead_letters import catch_up
from fanline.embedded.ports import free_ports
from fanline.embedded.postgres import Postgres
from fanline.errors import FanlineError
from fanline.maintenance.control import take_over as steps
from fanline.maintenance.control.retirement import retire
from fanline.maintenance.doctor import examine
from fanline.postgres import database
from fanline.topology.declare import is_whole
from fanline.topology.identity import NotTheOwner
from fanline.topology.layout import Layout
from fanline.topology.migrate import migrate_app
from tests.compatibility import story
from tests.docs.manual import page
from tests.support import sandbox
from tests.support.pipeline import Pipeline
from tests.support.waiting import eventually
from tests.topology.installation import APP, Installation

RUNBOOK = page("docs/how-to/runbook.md")
[RESTORE] = [block for block in RUNBOOK.blocks("sh") if "pg_restore" in block]
[MOVE] = [block for block in RUNBOOK.blocks("sh") if "--moved" in block]
[SEND_ORPHANS] = [block for block in RUNBOOK.blocks("sql") if "orphans" in block]
DUMP = 'pg_dump --format custom --file shop.dump "$FANLINE_DATABASE_URL"'
LOAD = RESTORE.splitlines()[0]
ANOTHER, COPY = "Another installation.*FANLINE_NAMESPACE", "a copy or a restored dump.*take-over"


async def shell(pipeline, script):
    programs = [Postgres(Path(), 0, "").prefix / "bin", Path(sys.executable).parent]
    path = os.pathsep.join([*map(str, programs), os.environ["PATH"]])
    ended = await asyncio.to_thread(
        subprocess.run,
        ["sh", "-ec", script.replace("\nfanline ", "\npython -P -m fanline ")],
        env=pipeline.environment | {"PATH": path},
        cwd=pipeline.directory,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert ended.returncode == 0, ended
    return ended.stdout


@pytest.fixture
def beside(installation, servers, template_for):
    """Makes another installation on the virtual host, with a migrated or an empty database."""
    with ExitStack() as stack:

        def make(template=None):
            template = template or template_for(servers.urls)
            url = stack.enter_context(sandbox.new_database(servers.urls, template))
            pipeline = Pipeline(installation.pipeline.settings, installation.pipeline.directory)
            stack.callback(pipeline.close)
            pipeline.configure(database_url=url)
            return Installation(pipeline, installation._api)

        yield make


def name_of(installation):
    return urlsplit(installation.pipeline.settings.database_url).path[1:]


async def on_broker(installation):
    exchanges = {
        each["name"]: each["arguments"] for each in await installation.http("GET", "exchanges")
    }
    return exchanges, await installation.http("GET", "bindings")


async def take_over(installation, **options):
    async with database.connection(installation.pipeline.settings) as db:
        return await steps.take_over(
            installation.pipeline.settings, db, installation.app, **options
        )


async def looks_whole(installation):
    settings = installation.pipeline.settings
    async with database.connection(settings) as db:
        return await is_whole(db, Layout(settings.prefix), Management(settings))


async def test_another_installation_is_refused_everywhere_and_changes_nothing(installation, beside):
    other = beside()
    own_namespace = beside()
    own_namespace.pipeline.configure(namespace="blue")
    await asyncio.gather(installation.pipeline.declare(), own_namespace.pipeline.declare())
    await installation.pipeline.publish(b"dead", exchange="posts.dlq")
    other.pipeline.configure(retry_delays=("7s",))
    settings, before = other.pipeline.settings, await on_broker(installation)
    await other.pipeline.rows("INSERT INTO fanline.consumers VALUES ('timeline', '{}')")

    relay = other.pipeline.start("relay")
    async with database.connection(settings) as db:
        for attempt in (
            other.pipeline.declare,
            other.watch_once,
            other.plan,
            lambda: migrate_app(settings, other.app, print, None),
            lambda: catch_up(settings, db),
            lambda: retire(settings, db, "timeline", drop_backlog=True),
        ):
            with pytest.raises(NotTheOwner, match=ANOTHER):
                await attempt()
    found = {finding.check: finding async for finding in examine(settings)}
    assert (found["identity"].status, found["topology"].status) == ("failed", "skipped")
    assert await relay.exit_code() == 1
    assert "Another installation" in relay.log and "Traceback" not in relay.log
    assert await on_broker(installation) == before
    assert await installation.pipeline.depth("posts.dlq") == 1


async def test_of_several_that_claim_at_once_one_wins_whatever_the_names_length(
    installation, beside
):
    installations = [installation, beside(), beside()]
    for each in installations:
        each.pipeline.configure(namespace="n" * 64)
    outcomes = await asyncio.gather(
        *(each.watch_once() for each in installations), return_exceptions=True
    )
    assert sorted(type(each).__name__ for each in outcomes) == ["NoneType", *["NotTheOwner"] * 2]


async def test_a_copy_needs_a_broker_of_its_own_and_a_lost_claim_is_made_again(
    installation, beside
):
    await installation.pipeline.declare()
    copy = beside(name_of(installation))
    with pytest.raises(NotTheOwner, match=COPY):
        await copy.pipeline.declare()
    copy.pipeline.configure(namespace="laptop")
    await copy.pipeline.declare()
    await copy.pipeline.emit("post.created", {})
    await copy.pipeline.relay_once()
    assert await copy.pipeline.depth("laptop.timeline.worker") == 1

    assert await looks_whole(installation)
    for name in ("installation", "database"):
        await installation.amqp("exchange_delete", f"posts.owner.{name}")
    assert (await installation.plan()).faults == []
    assert not await looks_whole(installation)
    await installation.watch_once()
    with pytest.raises(NotTheOwner, match=ANOTHER):
        await beside().pipeline.declare()


@pytest.mark.embedded
async def test_the_runbook_restores_an_older_dump(installation, beside):
    old, restored = installation.pipeline, beside("template0")
    old.write_app(APP.replace('"post.created"', '"post.created", "stock.low"'))
    await installation.with_effects()
    await old.declare()
    owed = await old.emit("post.created", *[{}] * 5)
    await old.relay_once()
    await installation.amqp("queue_purge", "timeline.worker")  # Handled, but only after the dump.
    owed += await old.emit("post.created", *[{}] * 300)
    await old.relay_once()
    owed += await old.emit("post.created", {})
    await shell(old, DUMP)
    later = await old.emit("post.created", *[{}] * 50)
    await old.relay_once()
    await old.publish({"event_id": "foreign", "event_type": "stock.low", "data": {"left": 1}})
    await old.publish(b"\xff", exchange="posts.dlq")

    new = restored.pipeline
    await shell(new, LOAD)
    with pytest.raises(NotTheOwner, match=COPY):
        await new.declare()
    said = await shell(new, RESTORE)
    assert "Dropped 301 " in said and "Set aside 52 " in said
    assert not await looks_whole(installation)
    with pytest.raises(NotTheOwner, match="another copy of this database"):
        await old.declare()

    orphans = await new.rows("SELECT event_id FROM fanline.orphans ORDER BY id")
    assert [event_id for (event_id,) in orphans] == [*later, "foreign", None]
    await new.rows(SEND_ORPHANS)
    sent = "SELECT target, payload FROM fanline.outbox WHERE event_id = 'foreign'"
    assert await new.rows(sent) == [("timeline", {"left": 1})]
    await new.run("timeline")
    await restored.applied_once([*owed, "foreign"])


@pytest.mark.embedded
async def test_a_restore_under_a_running_worker_stops_it_before_it_applies_anything(installation):
    pipeline = installation.pipeline
    await installation.with_effects()
    await pipeline.declare()
    await shell(pipeline, DUMP)
    worker = pipeline.start("consume", "timeline")

    async def consumers():
        return (await pipeline.queue("timeline.worker")).consumer_count

    await eventually(consumers, 1)
    with pytest.raises(FanlineError, match=r"still consumes timeline\.worker"):
        await take_over(installation, moved=False)

    await shell(pipeline, LOAD)
    await pipeline.publish({"event_id": "later", "event_type": "post.created", "data": {}})
    assert await worker.exit_code() == 1
    assert "a copy or a restored dump" in worker.log
    assert await pipeline.rows("SELECT * FROM effects") == []


async def test_an_idle_relay_that_reconnects_to_anothers_broker_publishes_nothing(
    installation, beside
):
    await installation.pipeline.declare()
    relay = installation.pipeline.start("relay")
    await installation.pipeline.emit("post.created", {})
    await installation.pipeline.until("SELECT count(*) FROM fanline.event_log", 1)
    relay.freeze()  # Or it might claim the empty broker first.
    await installation.http("DELETE", "vhosts")
    await installation.http("PUT", "vhosts")
    other = beside()
    await other.pipeline.declare()
    os.kill(relay.pid, signal.SIGCONT)

    await installation.pipeline.emit("post.created", {})
    assert await relay.exit_code() == 1
    assert "Another installation" in relay.log
    assert await other.pipeline.depth("timeline.worker") == 0


async def test_a_move_keeps_the_queues_and_an_interrupted_take_over_holds_everything(
    installation, beside
):
    await installation.pipeline.declare()
    await installation.pipeline.publish(*[b"foreign"] * 3)
    moved = beside(name_of(installation))
    await moved.pipeline.cli("topology", "take-over", code=2)
    done = await moved.pipeline.cli(*MOVE.split()[1:], "--json")
    assert done.json == {"kept": 3, "dropped": 0, "set_aside": 0}
    await moved.pipeline.declare()
    assert await moved.pipeline.depth("timeline.worker") == 3

    def interrupt(*_):
        raise InterruptedError

    with pytest.raises(InterruptedError):
        await take_over(installation, moved=False, report=interrupt)
    for each, why in ((installation, "has not finished"), (moved, "another copy")):
        with pytest.raises(NotTheOwner, match=why):
            await each.pipeline.declare()
    await take_over(installation, moved=False)
    assert await take_over(installation, moved=False) == steps.Messages()
    await installation.pipeline.declare()
    assert await installation.pipeline.value("SELECT count(*) FROM fanline.orphans") >= 3


async def test_a_database_that_went_back_in_time_is_refused_unless_it_is_only_a_standby(
    installation,
):
    async def as_it_was(minutes_ago):
        back = "UPDATE fanline.installation SET stamp = %s"
        await installation.pipeline.rows(back, [now - 60 * minutes_ago])

    await installation.watch_once()
    now = await installation.pipeline.value("SELECT stamp FROM fanline.installation")
    for minutes_ago in (20, 10, 10):  # The last is a standby that missed the newest stamp.
        await as_it_was(minutes_ago)
        await installation.watch_once()
    await as_it_was(20)
    with pytest.raises(NotTheOwner, match="an older state"):
        await installation.watch_once()
    with pytest.raises(FanlineError, match="Leave out --moved"):
        await take_over(installation, moved=True)
    await take_over(installation, moved=False)
    await installation.watch_once()


@pytest.mark.slow
async def test_a_promoted_standby_is_the_owner_and_the_claim_outlasts_a_restart(
    installation, beside, faults, tmp_path
):
    pipeline = installation.pipeline
    await pipeline.declare()
    primary = urlsplit(pipeline.settings.database_url)
    standby = Postgres(tmp_path / "standby", free_ports(1)[0], primary.password)
    backup = f'pg_basebackup -R --no-sync -c fast -d "$FANLINE_DATABASE_URL" -D {standby.data_dir}'
    await shell(pipeline, backup)
    await asyncio.to_thread(faults.kill, "rabbitmq")
    await asyncio.to_thread(faults.start)
    with pytest.raises(NotTheOwner, match=ANOTHER):
        await beside().pipeline.declare()

    try:
        await asyncio.to_thread(standby.start)
        address = primary.netloc.replace(f":{primary.port}", f":{standby.port}")
        pipeline.configure(database_url=primary._replace(netloc=address).geturl())
        assert await pipeline.value("SELECT pg_promote()")
        await pipeline.declare()
        await pipeline.emit("post.created", {})
        await pipeline.relay_once()
    finally:
        await asyncio.to_thread(standby.stop)


async def test_a_role_and_a_user_with_few_rights_can_claim(installation, servers):
    pipeline, name = installation.pipeline, sandbox.fresh_name()
    query = "SELECT fanline.database_identity()"
    in_full = await pipeline.value(query)
    await installation._api.put(f"/api/users/{name}", json={"password": name, "tags": ""})
    try:
        rights = dict.fromkeys(["configure", "write", "read"], r"^(blue\.|amq\.default$)")
        await installation.http("PUT", "permissions", name, **rights)
        amqp_url = story.with_login(pipeline.settings.amqp_url, f"{name}:{name}")
        pipeline.configure(amqp_url=amqp_url, namespace="blue")
        await pipeline.rows("INSERT INTO fanline.installation (database, stamp) VALUES ('', 1)")
        await pipeline.declare()
    finally:
        await installation._api.delete(f"/api/users/{name}")

    with story.new_role(servers.urls) as login:
        role = login.partition(":")[0]
        await pipeline.rows(f"ALTER FUNCTION fanline.database_identity OWNER TO {role}")
        try:
            await pipeline.rows(f"GRANT USAGE ON SCHEMA fanline TO {role}")
            assert await pipeline.value(query) == in_full
            await pipeline.rows("REVOKE EXECUTE ON FUNCTION pg_control_system FROM PUBLIC")
            assert await pipeline.value(query) == "0-" + in_full.partition("-")[2]
        finally:
            await pipeline.rows(f"DROP OWNED BY {role}")
