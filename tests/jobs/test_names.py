"""Jobs that share a name, move to another consumer, or leave the code."""

import asyncio
from contextlib import AsyncExitStack

import psycopg
import pytest

from fanline import Consumer
from fanline.app import load_consumers
from fanline.errors import UsageError
from fanline.jobs.graph import job_graph
from fanline.jobs.manual import find_job, summaries
from fanline.maintenance.housekeeping import HOUSEKEEPING, with_housekeeping
from fanline.store import jobs as job_store
from tests.support.jobs import Jobs, set_clock

HOURLY = "0 * * * *"
APP = """
    from fanline import Consumer

    consumer = Consumer("{name}")

    @consumer.cron("0 * * * *", catch_up=True)
    def cleanup(run, db):
        db.execute("INSERT INTO ran VALUES ('{name}', %s)", [run.job])
"""


@pytest.fixture
async def deploy(db, lent_pool):
    """Starts an app's scheduler and workers. Those of earlier calls go on."""
    await db.execute("CREATE TABLE ran (consumer text, what text)")
    async with AsyncExitStack() as stack:

        async def start(*consumers, now="00:00"):
            app = await stack.enter_async_context(Jobs(db, lent_pool))
            await app.load(*consumers, now=now)
            return app

        yield start


def consumer(name, **jobs):
    made = Consumer(name)

    async def record(run, db):
        await db.execute(
            "INSERT INTO ran VALUES (%s, %s)", [name, f"{run.job} {run.tick.hour}.{run.step}"]
        )
        if run.job == "long" and not run.checkpoint:
            run.continue_with("half")

    for job, after in jobs.items():
        made.cron(HOURLY, name=job, after=after)(record)
    return made


async def ran(db):
    return await (await db.execute("TABLE ran")).fetchall()


async def mend(app):
    await app.db.execute("SELECT fanline.mend_job_runs(%s, %s)", [[*app.consumers], [*app.graph]])


async def test_two_apps_each_run_their_own_job_of_one_name(pipeline, db):
    await db.execute("CREATE TABLE ran (consumer text, what text)")
    await set_clock(db, "00:00", speed=50)
    schedulers = []
    for name in ("billing", "shop"):
        pipeline.write_app(APP.format(name=name), f"{name}.py")
        schedulers.append(pipeline.start("scheduler"))
        pipeline.start("consume", name)
    pipeline.start("relay")
    for scheduler in schedulers:
        await scheduler.logged("Scheduling")
    await set_clock(db, "03:00", speed=50)
    await pipeline.until("SELECT count(*) FROM ran", 6)

    run = (await pipeline.cli("jobs", "run", "cleanup", "--wait", "--json")).json
    assert (run["job"], run["consumer"]) == ("cleanup", "shop")
    assert sorted(await ran(db)) == [("billing", "cleanup")] * 3 + [("shop", "cleanup")] * 4
    shop = job_graph(load_consumers(pipeline.settings.app).values())
    listed = {job.name: len(job.runs) for job in await summaries(db, shop, recent=9)}
    assert (listed["cleanup"], listed["billing:cleanup"]) == (4, 3)
    with pytest.raises(UsageError, match="Say billing:cleanup or shop:cleanup"):
        await find_job(db, {}, "cleanup")


@pytest.mark.parametrize("shop", ["shop", "s" * 64])
async def test_one_app_has_a_name_twice_and_a_child_waits_for_the_one_it_names(deploy, db, shop):
    name = "cleanup" * 9
    await deploy(consumer("billing", **{name: ()}))
    app = await deploy(
        consumer(shop, **{name: ()}, report=f"{shop}:{name}"), consumer("billing", **{name: ()})
    )
    await app.plan("01:00")
    events = {event[2]: event for event in (await app.take(), await app.take())}
    assert events["billing"][0] == f"job:{name}:20300101T010000Z"
    await app.handle(*events["billing"])
    assert await app.take() is None
    await app.handle(*events[shop])
    await app.work()
    assert await ran(db) == [
        ("billing", f"{name} 1.0"),
        (shop, f"{name} 1.0"),
        (shop, "report 1.0"),
    ]


async def test_a_moved_job_keeps_its_runs_and_goes_on_once(deploy, db):
    old = await deploy(consumer("first", long=(), child="long"))
    await old.plan("01:00")
    await old.handle(*await old.take())
    left_behind = await old.take()

    new = await deploy(consumer("first"), consumer("second", long=(), child="long"), now="02:30")
    await mend(new)
    await old.handle(*left_behind)
    await new.work()
    assert not (await old.plan("02:30")).planned
    await new.plan("02:30")
    await new.work()
    later = ["long 1.1", "child 1.0", "long 2.0", "long 2.1", "child 2.0"]
    assert await ran(db) == [("first", "long 1.0"), *(("second", what) for what in later)]
    assert await new.statuses("long") == {"01:00": "succeeded", "02:00": "succeeded"}


async def test_an_old_scheduler_that_starts_once_more_does_not_keep_a_moved_job(deploy, db):
    new = await deploy(consumer("first"), consumer("second", report=()))
    await deploy(consumer("first", report=()), consumer("second"))
    assert not (await new.plan("01:00")).planned
    await db.execute("UPDATE fanline.jobs SET seen_at = now() - interval '4 minutes'")
    await job_store.renew(db, new.graph.values())
    await new.plan("01:00")
    await new.work()
    assert await ran(db) == [("second", "report 1.0")]


async def test_a_call_that_was_taken_for_dead_cannot_commit_after_a_move(deploy, db):
    began, thaw = asyncio.Event(), asyncio.Event()
    frozen = Consumer("first")

    @frozen.cron(HOURLY)
    async def report(run, db):
        await db.execute("INSERT INTO ran VALUES ('first', 'late')")
        began.set()
        await thaw.wait()

    old = await deploy(frozen)
    await old.plan("01:00")
    call = asyncio.create_task(old.work())
    await began.wait()
    new = await deploy(consumer("first"), consumer("second", report=()))
    await db.execute("UPDATE fanline.job_runs SET changed_at = now() - interval '2 minutes'")
    await mend(new)
    assert await new.take() is None
    await mend(new)
    await new.work()
    thaw.set()
    with pytest.raises(psycopg.errors.SerializationFailure):
        await call
    assert await ran(db) == [("second", "report 1.0")]


async def test_a_removed_job_holds_nothing_up(deploy, db):
    old = await deploy(consumer("reports", parent=(), child="parent"))
    await old.plan("01:00")
    await old.take()
    other = await deploy(consumer("billing", invoice=()))
    new = await deploy(consumer("reports", child=()))
    await mend(new)
    await db.execute("UPDATE fanline.jobs SET seen_at = now() - interval '6 minutes'")
    await mend(other)
    assert await new.statuses("parent") == {"01:00": "queued"}

    await mend(new)
    await new.plan("02:00")
    await new.work()
    assert await new.statuses("parent") == {"01:00": "discarded"}
    assert await new.statuses("child") == {"01:00": "skipped", "02:00": "succeeded"}


async def test_apps_share_the_housekeeping(deploy, db, database_settings):
    def housekeeping(*app):
        return with_housekeeping(database_settings, load_consumers(app))[HOUSEKEEPING]

    posts = await deploy(housekeeping("timeline"))
    before = await job_store.definitions(db)
    other = await deploy(housekeeping(), consumer("billing"), now="04:00")
    assert await job_store.definitions(db) == before

    planned = [job for app in (other, posts) for job, _ in (await app.plan("04:00")).planned]
    assert sorted(planned) == sorted(posts.graph)
    await mend(other)
    assert await posts.statuses("housekeeping.trim") == {"03:43": "queued"}
