import re

import pytest
from playwright.async_api import expect

from tests.console.using import button, is_usable, look_again, press, sees

pytestmark = pytest.mark.browser

APP = """
    from fanline import Consumer, Permanent

    reports = Consumer("reports")

    @reports.cron("0 3 1 1 *")
    async def roll_up(run, db):
        if not (await db.execute("SELECT FROM mended")).rowcount:
            raise Permanent("no totals")
        if not run.checkpoint:
            run.continue_with({"orders": 7})

    @reports.cron("0 3 1 1 *", after=[roll_up])
    async def announce(run, db): ...
"""
TICK = "2020-01-01T03:00:00Z"
STATUSES = "SELECT array_agg(status ORDER BY job) FROM fanline.job_runs WHERE consumer = 'reports'"


async def test_a_run_by_hand_offers_the_replay_of_a_failed_tick(pipeline, serve, page):
    pipeline.write_app(APP)
    await pipeline.rows("CREATE TABLE mended ()")
    await pipeline.declare()
    for command in (["relay"], ["dlq", "archive"], ["scheduler"]):
        pipeline.start(*command)
    for job in ("roll_up", "announce"):
        await pipeline.cli("jobs", "run", job, "--tick", TICK)
    await page.goto(f"{await serve()}/console#/jobs")
    await sees(page, "queued", "reports has no worker", "It waits for roll_up")

    pipeline.start("consume", "reports")
    await pipeline.until(STATUSES, ["held", "failed"])
    await press(page, "Run now: announce")
    await sees(page, "goes ahead without roll_up", "Replay roll_up of 2020-01-01 08:30:00")
    await is_usable(page, "run-now")
    await page.keyboard.press("Enter")  # The focus starts on the answer that changes nothing.
    await pipeline.rows("INSERT INTO mended DEFAULT VALUES")
    await press(page, "Run now: roll_up")
    await sees(page, "leaves it failed, and announce held")
    await press(page, "Replay roll_up")
    await pipeline.until(STATUSES, ["succeeded", "succeeded"])

    await button(page, "Run now: announce").click()
    await button(page, "Run").click()
    await pipeline.until(STATUSES, ["succeeded"] * 3)
    await look_again(page)
    await expect(page.get_by_role("row", name="announce")).to_contain_text("2 succeeded")
    await press(page, "roll_up")
    await page.reload()
    await sees(page, "Runs of roll_up", "2020-01-01 08:30:00", 'Result {"orders":7}')
    await expect(page.get_by_role("dialog")).to_contain_text(re.compile(r"Finished\d\d:\d\d:\d\d"))
    await is_usable(page, "runs")
