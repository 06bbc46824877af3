import asyncio

import psycopg
import pytest

from fanline import Consumer, Permanent
from fanline.errors import NotNow, UsageError
from fanline.jobs.manual import request_run
from fanline.jobs.scheduler import plan_due
from fanline.store import jobs as job_store
from tests.support.jobs import at

HOURLY = "0 * * * *"


async def nothing(run, db): ...


def reports(**jobs):
    consumer = Consumer("reports")
    for name, options in jobs.items():
        function = options.pop("function", nothing)
        consumer.cron(options.pop("cron", HOURLY), name=name, **options)(function)
    return consumer


async def latest(jobs, name):
    [run] = await job_store.runs(jobs.db, name, limit=1)
    return run


async def test_racing_schedulers_plan_a_tick_once(jobs, pool):
    await jobs.load(reports(report={}))
    assert (await jobs.plan("00:59:57")).pause == 3
    await jobs.set_clock("01:00")

    async def plan():
        async with pool.connection() as db:
            return (await plan_due(db, jobs.graph)).planned

    async with jobs.db.transaction():
        await jobs.db.execute("SELECT fanline.lock_jobs()")
        racing = asyncio.gather(plan(), plan(), plan())
        await jobs.until_blocked(3)
    assert sorted(await racing) == [[], [], [("report", at("01:00"))]]
    assert await jobs.take() == ("job:report:20300101T010000Z", "fanline.job.report", "reports")
    assert await jobs.take() is None


async def test_of_missed_ticks_the_latest_runs_or_with_catch_up_all_in_order(jobs):
    await jobs.load(reports(latest={}, every={"catch_up": True}))
    while (await jobs.plan("03:30")).planned:
        await jobs.work()
    assert await jobs.statuses("latest") == {"03:00": "succeeded"}
    assert (await latest(jobs, "latest")).missed_since == at("01:00")
    runs = await job_store.runs(jobs.db, "every", limit=9)
    in_order = sorted(runs, key=lambda run: run.started_at)
    assert [run.tick for run in in_order] == [at("01:00"), at("02:00"), at("03:00")]


async def test_a_tick_waits_for_the_run_before_it(jobs):
    await jobs.load(reports(report={}))
    await jobs.plan("01:00")
    assert await jobs.plan("02:00") == await jobs.plan("03:00") == ([], 0.5)
    await jobs.work()
    await jobs.plan("03:10")
    assert await jobs.statuses("report") == {"01:00": "succeeded", "03:00": "queued"}


async def test_a_restart_keeps_missed_ticks_and_a_new_schedule_has_none(jobs):
    await jobs.load(reports(same={}, changed={}))
    await jobs.load(reports(same={}, changed={"cron": "5 * * * *"}), now="02:30")
    assert (await jobs.plan("02:30")).planned == [("same", at("02:00"))]


async def test_a_parent_runs_the_missed_tick_that_its_child_needs(jobs):
    await jobs.load(reports(hourly={}, daily={"cron": "0 2 * * *", "after": "hourly"}))
    await jobs.plan("05:30")
    await jobs.work()
    assert await jobs.statuses("hourly") == {"02:00": "succeeded", "05:00": "succeeded"}
    assert await jobs.statuses("daily") == {"02:00": "succeeded"}


async def test_parents_that_end_together_start_their_child_once(jobs):
    await jobs.load(reports(left={}, right={}, child={"after": ["left", "right"]}))
    await jobs.plan("01:00")
    assert await jobs.take("child") is None
    await asyncio.gather(jobs.work("left"), jobs.work("right"))
    assert await jobs.work("child") == 1


async def test_a_failed_parent_holds_only_the_children_of_its_tick(jobs):
    await jobs.load(reports(parent={}, child={"after": "parent"}, last={"after": "child"}))
    await jobs.plan("01:00")
    await jobs.bury(*(dead := await jobs.take()))
    await jobs.plan("02:00")
    await jobs.work()
    assert await jobs.statuses("parent") == {"01:00": "failed", "02:00": "succeeded"}
    assert await jobs.statuses("last") == {"01:00": "held", "02:00": "succeeded"}
    await jobs.handle(*dead)
    await jobs.work()
    assert await jobs.statuses("last") == {"01:00": "succeeded", "02:00": "succeeded"}


async def test_a_replayed_run_waits_between_the_steps_of_another(jobs):
    async def two_steps(run, db):
        if not run.step:
            run.continue_with("half")

    await jobs.load(reports(report={"function": two_steps}))
    await jobs.plan("01:00")
    await jobs.bury(*(dead := await jobs.take()))
    await jobs.plan("02:00")
    await jobs.handle(*await jobs.take())
    with pytest.raises(NotNow):
        await jobs.handle(*dead)
    await jobs.work()
    await jobs.handle(*dead)
    await jobs.work()
    assert await jobs.statuses("report") == {"01:00": "succeeded", "02:00": "succeeded"}


async def test_a_step_commits_with_its_checkpoint_and_a_late_copy_does_nothing(jobs):
    failures = [OSError("disk")]

    async def count(run, db):
        await db.execute("INSERT INTO counted VALUES (%s)", [number := run.checkpoint or 0])
        if number < 2:
            run.continue_with(number + 1)
        if number == 1 and failures:
            raise failures.pop()

    await jobs.db.execute("CREATE TABLE counted (n integer)")
    await jobs.load(reports(count={"function": count}))
    await jobs.plan("01:00")
    await jobs.handle(*(first := await jobs.take()))
    with pytest.raises(OSError):
        await jobs.handle(*(second := await jobs.take()))
    run = await latest(jobs, "count")
    assert (run.status, run.error, run.checkpoint) == ("retrying", "OSError: disk", 1)
    for event in (second, first, second):
        await jobs.handle(*event)
    await jobs.work()
    assert await (await jobs.db.execute("TABLE counted")).fetchall() == [(0,), (1,), (2,)]
    run = await latest(jobs, "count")
    assert (run.status, run.error, run.step, run.attempts) == ("succeeded", None, 2, 4)


async def saves(run, db):
    await run.save(1)


async def rolls_back(run, db):
    await db.execute("ROLLBACK")


async def breaks_a_deferred_constraint(run, db):
    await db.execute("CREATE TABLE once (n integer UNIQUE DEFERRABLE INITIALLY DEFERRED)")
    await db.execute("INSERT INTO once VALUES (1), (1)")


@pytest.mark.parametrize(
    ("function", "error"),
    [
        (saves, Permanent),
        (rolls_back, RuntimeError),
        (breaks_a_deferred_constraint, psycopg.errors.UniqueViolation),
    ],
)
async def test_work_that_cannot_commit_is_no_success(jobs, function, error):
    await jobs.load(reports(report={"function": function}))
    await jobs.plan("01:00")
    with pytest.raises(error):
        await jobs.work()
    run = await latest(jobs, "report")
    assert (run.status, run.error.partition(":")[0]) == ("retrying", error.__name__)


async def test_the_scheduler_mends_what_nobody_reports(jobs):
    await jobs.load(reports(parent={}, child={"after": "parent"}))
    await jobs.plan("01:00")
    event_id, *_ = await jobs.take()
    await jobs.db.execute("SELECT fanline.start_job_step(%s, 'gone', 1)", [event_id])
    await jobs.db.execute("UPDATE fanline.job_runs SET changed_at = now() - interval '2 minutes'")
    await jobs.db.execute("SELECT fanline.mend_job_runs()")
    assert (await latest(jobs, "parent")).error == "Its worker died."

    await jobs.db.execute("UPDATE fanline.consumers SET retired_at = now()")
    await jobs.db.execute("SELECT fanline.mend_job_runs()")
    assert not (await jobs.plan("02:00")).planned
    assert await jobs.statuses("parent") == {"01:00": "discarded"}


async def test_a_manual_run_stands_alone_unless_it_names_a_tick(jobs, pipeline):
    await jobs.load(reports(parent={}, child={"after": "parent"}), now="00:30")
    parent, child = jobs.graph.values()
    runs = [
        await request_run(pipeline.settings, jobs.db, child, None, actor="test") for _ in range(2)
    ]
    assert [(run.tick, run.status) for run in runs] == [
        (at("00:30:00"), "queued"),
        (at("00:30:01"), "waiting"),
    ]
    assert await jobs.work() == 2

    with pytest.raises(UsageError, match="jobs run parent --tick 2030-01-01T01:00:00Z"):
        await request_run(pipeline.settings, jobs.db, child, at("01:00"), actor="test")
    for job in (parent, child, parent):
        await request_run(pipeline.settings, jobs.db, job, at("01:00"), actor="test")
    assert await jobs.work() == 2
    await jobs.plan("01:00")
    assert await jobs.work() == 0
