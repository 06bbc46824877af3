"""With real processes, and no archiver."""

from datetime import UTC, datetime

import pytest
import redis

from fanline import dead_letters
from fanline.app import load_consumers
from fanline.errors import UsageError
from fanline.jobs import manual
from fanline.jobs.graph import job_graph
from fanline.worker.crashes import FATAL_MARKS
from tests.support.jobs import set_clock
from tests.support.waiting import eventually

TICK = datetime(2020, 1, 1, tzinfo=UTC)
APP = """
    import asyncio, os
    from fanline import Consumer, Retry

    reports = Consumer("reports")

    @reports.cron("0 * * * *")
    async def extract(run, db):
        await db.execute("INSERT INTO extracted VALUES (%s)", [run.tick])

    @reports.cron("0 * * * *", after=[extract])
    async def mail(run):
        pass

    @reports.cron("0 0 29 2 *", timeout="300ms", retry=Retry.never())
    async def hang(run):
        await asyncio.Event().wait()

    reports.cron("0 0 29 2 *", name="after_hang", after="hang")(mail)

    @reports.cron("0 0 29 2 *")
    async def crash(run):
        if (run.checkpoint or 0) < 3:
            await run.save((run.checkpoint or 0) + 1)
            os._exit(1)
"""


@pytest.fixture
async def app(pipeline):
    await pipeline.rows("CREATE TABLE extracted (tick timestamptz)")
    pipeline.write_app(APP)
    return load_consumers(pipeline.settings.app)


@pytest.fixture
def request_run(pipeline, app, db):
    graph = job_graph(app.values())
    return lambda name: manual.request_run(pipeline.settings, db, graph[name], TICK, actor="test")


@pytest.fixture
def result(pipeline, app):
    return lambda run, timeout=60: manual.wait_for(pipeline.settings, app, run, timeout, print)


async def test_jobs_run_on_schedule_and_by_hand(pipeline, db, request_run):
    await set_clock(db, "00:00", speed=50)
    await pipeline.run("reports")
    scheduler = pipeline.start("scheduler")
    await scheduler.logged("Scheduling")
    await set_clock(db, "01:00")
    done = "SELECT array_agg(job ORDER BY job) FROM fanline.job_runs WHERE status = 'succeeded'"
    await pipeline.until(done, ["extract", "housekeeping.expire", "mail"])
    assert await scheduler.terminate() == 0
    assert await pipeline.value("SELECT count(*) FROM extracted") == 1
    assert not await pipeline.value("SELECT bool_or(broadcast) FROM fanline.consumers")

    by_hand = await pipeline.cli("jobs", "run", "housekeeping.expire", "--wait", "--json")
    assert by_hand.json["status"] == "succeeded"

    failed = await pipeline.cli("jobs", "run", "hang", "--tick", "2020-01-01", "--wait", code=1)
    assert "past its time limit" in failed.err
    assert (await request_run("after_hang")).status == "held"
    await dead_letters.discard(db, dead_letters.Selection(), actor="test")
    listed = {job["name"]: job for job in (await pipeline.cli("jobs", "list", "--json")).json}
    assert [run["status"] for run in listed["hang"]["runs"]] == ["discarded"]
    assert [run["status"] for run in listed["after_hang"]["runs"]] == ["skipped"]
    assert listed["mail"]["next_tick"] == "2030-01-01T02:00:00Z"
    assert "housekeeping.trim" not in listed


async def test_a_job_that_kills_its_workers_fails_and_resumes_when_replayed(
    pipeline, request_run, result
):
    await pipeline.declare()
    run = await request_run("crash")
    assert (await result(run, timeout=0.3)).status == "queued"
    await pipeline.relay_once()
    async with pipeline.channel() as channel:  # Only a redelivery gets marked.
        queue = await channel.get_queue("reports.vip")
        await (await eventually(lambda: queue.get(fail=False))).reject(requeue=True)
    for _ in range(FATAL_MARKS):
        assert await pipeline.start("consume", "reports").exit_code() == 1
        with redis.Redis.from_url(pipeline.settings.redis_url) as leases:
            leases.flushdb()  # Rather than wait for the dead worker's lease to end.
    pipeline.start("consume", "reports")
    run = await result(run)
    assert (run.status, run.error.partition(":")[0], run.checkpoint) == ("failed", "crash", 3)

    run = await request_run("crash")
    assert (run.status, run.finished_at) == ("queued", None)
    await pipeline.relay_once()
    run = await result(run)
    assert (run.status, run.error, run.attempts) == ("succeeded", None, 4)


@pytest.mark.parametrize("text", ["", "yesterday", "0001-01-01T00:00+10:00", "9999-12-31"])
def test_a_bad_tick_is_refused(text):
    with pytest.raises(UsageError, match="no tick"):
        manual.parse_tick(text)
