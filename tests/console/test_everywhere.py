"""Every page in both browsers: behind nginx on a sub-path, by keyboard alone, and on a phone."""

import httpx
import pytest

from tests.console.using import focused, is_usable, press, sees, tab_to
from tests.support.waiting import eventually

pytestmark = pytest.mark.browser


@pytest.mark.parametrize("page", ["chromium", "firefox"], indirect=True)
async def test_a_night_on_call(billing, nginx, page, db):
    billing.work()
    for command in (["dlq", "archive"], ["scheduler"]):
        billing.pipeline.start(*command)
    url = await nginx(await billing.serve(FANLINE_ADMIN_TOKEN="sesame"))
    await page.goto(f"{url}/console/")
    await sees(page, "Sign in")
    await is_usable(page, "sign-in")
    await page.keyboard.type("sesame")
    await page.keyboard.press("Enter")
    await sees(page, "Live", "running")

    ids = await billing.pay(range(8), currency="XXX")
    await sees(page, "8 dead")
    await is_usable(page, "pipeline")
    await press(page, "8 dead")
    await sees(page, "8 letters")
    await is_usable(page, "letters")
    await press(page, "Inspect letter #8")
    await sees(page, "Letter 8", "Body")
    await page.keyboard.press("Escape")
    await eventually(lambda: focused(page), "Inspect letter #8")
    await billing.mend()
    await press(page, "Replay all", "Shift+Tab")
    await sees(page, "Replay 8 letters?")
    await tab_to(page, "Events per second", "Shift+Tab")
    await page.keyboard.type("5")
    async with db.transaction():
        await db.execute("LOCK ledger")  # The trial lasts until its progress has been seen.
        await page.keyboard.press("Enter")
        await sees(page, "Replaying", "Sent 5 of 8")  # The proxy holds no progress back.
    await sees(page, "Replay finished")
    await page.keyboard.press("Escape")
    await sees(page, "No letter matches")

    await page.keyboard.press("/")
    await page.keyboard.type("order=3")
    await page.keyboard.press("Enter")
    await sees(page, "Events with the field order=3", "1 event")
    await press(page, ids[3])
    await sees(page, "emitted", "dead", "replay", "done")
    await is_usable(page, "trace-replayed")
    await page.go_back()
    await sees(page, "Events with the field order=3")
    await press(page, "Failing now", "Shift+Tab")
    await sees(page, "Nothing is failing")
    await press(page, "Jobs")
    await sees(page, "close_books")
    await is_usable(page, "jobs")

    await billing.server.terminate()
    await press(page, "Pipeline", "Shift+Tab")
    await sees(page, "The state is not known", "The server does not answer", "Offline")


async def test_without_a_token_nothing_passes_the_proxy(billing, nginx):
    url = await nginx(await billing.serve())
    async with httpx.AsyncClient(trust_env=False) as http:
        refused = await http.get(f"{url}/retry/status")
        assert (refused.status_code, "Set the token" in refused.text) == (403, True)
        assert (await http.get(f"{url}/docs")).status_code == 404
