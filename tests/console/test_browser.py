"""The console in a real browser, on real processes."""

import asyncio
import json
import re
from datetime import UTC, datetime, timedelta

import pytest
from playwright.async_api import expect

from tests.admin.billing import OPEN
from tests.console.using import MARKUP, button, dialog, look_again
from tests.dead_letters.archive import Archive, death

pytestmark = pytest.mark.browser

BIG = 2**63 + 1  # JavaScript would round it.


async def test_a_failing_consumers_letters_are_found_edited_and_replayed(billing, page):
    billing.work()
    url = await billing.serve(FANLINE_ADMIN_TOKEN="sésame")
    billing.pipeline.start("dlq", "archive")
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    await billing.pay([1, 2, 3], currency="EUR")
    await billing.pay([4], currency="XXX")
    await billing.pay([BIG], currency="XXX", why=MARKUP)

    await page.goto(f"{url}/console")
    await page.get_by_label("Admin token").fill("wrong")
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("alert")).to_have_text("The server refused that token.")
    await page.get_by_label("Admin token").fill("sésame")
    await page.keyboard.press("Enter")
    await page.get_by_role("article", name="billing").get_by_role("link", name="2 dead").click()

    await page.get_by_label("Error contains").fill("onerror")
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("heading", name="1 letter")).to_be_visible()
    await expect(page.get_by_role("cell", name=MARKUP)).to_be_visible()
    await page.get_by_role("link", name="Inspect letter").click()
    letter = page.get_by_role("dialog", name="Letter")
    await expect(letter).to_contain_text(f"Permanent {MARKUP}")
    assert await page.locator("main img, dialog img").count() == 0

    await button(letter, "Edit").click()
    text = await letter.get_by_role("textbox").input_value()
    await letter.get_by_role("textbox").fill(text[:-5])
    await button(letter, "Save").click()
    await expect(letter.get_by_role("alert")).to_contain_text("It must be JSON")
    await letter.get_by_role("textbox").fill(text.replace("XXX", "EUR"))
    await button(letter, "Save").click()
    await expect(letter).to_contain_text("The original is kept")
    await button(letter, "Replay").click()
    await expect(dialog(page, "Replay")).to_contain_text("Replay finished")
    assert await billing.ledger() == [1, 2, 3, BIG]
    await button(dialog(page, "Replay"), "Close").click()

    await letter.get_by_role("link").click()
    story = page.get_by_role("list", name="What happened").locator("strong")
    await expect(story).to_contain_text(["emitted", "published", "dead", "edit", "replay", "done"])

    await page.get_by_role("navigation").get_by_role("link", name="Dead letters").click()
    async with page.expect_download() as download:
        await button(page, "Export JSON").click()
    exported = json.loads((await (await download.value).path()).read_text())
    assert json.loads(exported["body"])["data"]["order"] == 4
    await page.get_by_label("Select this page").check()
    await button(page, "Discard 1 selected").click()
    await button(dialog(page, "Discard 1 letter?"), "Discard").click()
    await button(dialog(page, "Discard"), "Close").click()
    await expect(page.get_by_text("No open dead letters")).to_be_visible()

    assert all(each.startswith(url) and "same" not in each for each in asked)
    assert "same" not in billing.server.log
    await button(page, "Sign out").click()
    await page.reload()
    await expect(page.get_by_label("Admin token")).to_be_focused()


async def test_a_long_replay_halts_by_itself_and_can_be_cancelled(billing, page):
    billing.work()
    await billing.dead_letter(range(300))
    await page.goto(f"{await billing.serve()}/console#/dead-letters")
    await button(page, "Older").click()
    await expect(page.get_by_text("26–50")).to_be_visible()
    progress = dialog(page, "Replay")

    async def replay_all(rate=""):
        await button(page, "Replay all").click()
        await dialog(page, "Replay 300 letters?").get_by_label("Events per second").fill(rate)
        await page.keyboard.press("Enter")

    await replay_all()
    await expect(progress).to_contain_text("Replay halted")
    await expect(progress).to_contain_text("5 of 300")
    await billing.until_open(300)
    await button(progress, "Close").click()

    await billing.mend()
    await page.reload()
    await replay_all(rate="5")
    await expect(progress).to_contain_text(re.compile("Done[1-9]"))
    await button(progress, "Cancel").click()
    await expect(progress).to_contain_text("Replay cancelled")
    await billing.until_no_replay_runs()
    assert await billing.pipeline.value(OPEN) > 200
    await billing.until_the_replayed_are_done()


async def test_a_discard_takes_what_the_page_shows_and_names_it(billing, page, db):
    archive, old = Archive(db), datetime.now(UTC) - timedelta(hours=1)
    await archive.arrive(*(f"price{n}" for n in range(30)))
    await archive.arrive("t1", "t2", headers=death(error="Timeout"))
    await page.goto(f"{await billing.serve()}/console#/dead-letters")
    await expect(page.get_by_role("heading", name="32 letters")).to_be_visible()

    # The answer for the typed filter comes only after the click.
    clicked = asyncio.Event()

    async def after_the_click(route):
        await clicked.wait()
        await route.continue_()

    await page.route(re.compile("error=timeout"), after_the_click)
    await page.get_by_label("Error contains").press_sequentially("timeout")
    await button(page, "Discard all").click()
    clicked.set()
    question = dialog(page, "Discard 2 letters?")
    await expect(question).to_contain_text("whose error contains “timeout”")
    await archive.arrive("t3", headers=death(error="Timeout", at=old))
    await button(question, "Discard").click()
    await expect(dialog(page, "Discard")).to_contain_text("2 of 2 letters")
    await button(dialog(page, "Discard"), "Close").click()
    states = await archive.states()
    assert {event_id for event_id in states if states[event_id] != "open"} == {"t1", "t2"}

    await page.get_by_label("Error contains").fill("")
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("heading", name="31 letters")).to_be_visible()

    # The page turns back by itself when it is left empty, and that must not end a dialog's work.
    await page.goto(f"{page.url}?before=2")
    await expect(page.get_by_text("26–26")).to_be_visible()
    await button(page, "Replay all").click()
    await expect(dialog(page, "Replay 31 letters?")).to_contain_text("with no filter")
    await archive.complete("price0")
    await look_again(page)
    await expect(page).not_to_have_url(re.compile("before"))
    await expect(dialog(page, "Replay 31 letters?")).to_be_visible()
