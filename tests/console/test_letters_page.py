"""The dead-letter page: its filters, its ticks, its address and its editor."""

import json
import re
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from playwright.async_api import expect

from fanline import dead_letters
from tests.console.using import button, dialog, is_usable, look_again, sees, text_of
from tests.dead_letters.archive import Archive, death, envelope
from tests.dead_letters.outside import Outside
from tests.support.waiting import eventually

pytestmark = [pytest.mark.browser, pytest.mark.filterwarnings("ignore:BlockingConnection")]


async def exported(page):
    async with page.expect_download() as download:
        await button(page, "Export JSON").click()
    lines = (await (await download.value).path()).read_text().splitlines()
    return [json.loads(line)["event_id"] for line in lines]


async def test_filters_ticks_and_pages_live_in_the_address(billing, page, db):
    archive, now = Archive(db), datetime.now(UTC)
    await archive.arrive("old1", "old2", headers=death(at=now - timedelta(hours=5)))
    await archive.arrive(envelope("refund", event_type="order.refunded"), "a", "b", "c")
    await archive.arrive("slow", headers=death(error_type="Timeout", error="the bank"))
    await page.goto(f"{await billing.serve()}/console#/dead-letters")

    async def filter_by(label, text):
        await page.get_by_label(label, exact=True).fill(text)
        await page.keyboard.press("Enter")

    await page.get_by_role("link", name="KeyError price").click()
    await sees(page, "1 cause", "6 letters")
    await filter_by("Type", "order.paid")
    await sees(page, "1 cause", "5 letters")  # The cause is kept, or "slow" would count.
    await filter_by("Died since", "2h")
    await sees(page, "3 letters")
    await filter_by("Died since", "soon")
    await expect(page.get_by_role("alert")).to_contain_text("is no time")
    await expect(page.get_by_role("table")).to_have_count(0)
    await page.go_back()
    await page.go_back()
    await sees(page, "5 letters")
    await expect(page.get_by_label("Died since")).to_have_value("")
    local = f"{(now - timedelta(hours=4)).astimezone(ZoneInfo('Asia/Kolkata')):%Y-%m-%d %H:%M}"
    await filter_by("Died before", local)
    await sees(page, "2 letters")
    await page.reload()
    await expect(page.get_by_label("Died before")).to_have_value(f"{local}:00")
    await sees(page, "2 letters", "Show all causes")
    assert await exported(page) == ["old1", "old2"]

    await page.get_by_role("navigation").get_by_role("link", name="Dead letters").click()
    for letter in (4, 5, 6):
        await page.get_by_label(f"Select letter {letter}").check()
    await archive.arrive(*(f"new{n}" for n in range(60)), headers=death(error_type="Flood"))
    await look_again(page)
    await sees(page, "67 letters", "Discard 3 selected")
    await expect(page.get_by_label("Select letter 6")).to_be_focused()
    await button(page, "Show 25+ newer").click()
    await sees(page, "3 on other pages")
    await button(page, "Older").click()
    await page.reload()
    await sees(page, "26–50", "Discard 3 selected")
    await expect(button(page, "Discard all")).to_have_count(0)
    assert await exported(page) == ["a", "b", "c"]

    await billing.pipeline.cli("dlq", "discard", "6", "--yes")
    await look_again(page)
    await sees(page, "1 resolved meanwhile")
    await button(page, "Discard 2 selected").click()
    await sees(page, "Discard 2 letters?", "Only #4, #5.", "2 KeyError price")
    await is_usable(page, "question")
    await button(page, "Discard").last.click()
    await button(dialog(page, "Discard"), "Close").click()
    states = await archive.states()
    assert {each for each in states if states[each] != "open"} == {"a", "b", "c"}

    await page.get_by_role("navigation").get_by_role("link", name="Dead letters").click()
    cause = page.get_by_role("link", name="Timeout the bank")
    await cause.focus()
    await archive.arrive(
        *map(str, range(70)), headers=death(error_type="Timeout", error="the bank")
    )
    await look_again(page)
    await expect(page.locator(".causes li").first).to_contain_text("71")
    await expect(cause).to_be_focused()  # It has moved from the last place to the first.
    await (row := page.get_by_role("link", name="Inspect letter #137")).focus()
    await archive.arrive(*(f"more{n}" for n in range(30)))
    await look_again(page)
    await sees(page, "164 letters")
    await expect(row).to_be_focused()


async def test_an_edit_is_never_dropped_unasked_and_is_undone_whole(billing, page, db):
    await Archive(db).arrive(b'{"event_id": "e1", "password": "hunter22", ', headers={})
    await page.goto(f"{await billing.serve()}/console#/dead-letters")
    await page.get_by_role("link", name="Inspect letter #1").click()
    letter, question = dialog(page, "Letter 1"), dialog(page, "Drop your edit?")
    await page.go_back()
    await expect(letter).to_have_count(0)
    await page.go_forward()

    async def edit(event_id):
        await button(letter, "Edit").click()
        await letter.get_by_role("textbox").fill(envelope(event_id).decode())

    await edit("mistyped")
    for leave in (
        button(letter, "Close").click,
        button(letter, "Cancel").click,
        lambda: page.keyboard.press("Escape"),
        lambda: page.keyboard.press("Escape"),
        page.go_back,
    ):
        await leave()
        await button(question, "Keep editing").click()
    await expect(letter.get_by_role("textbox")).to_have_value(envelope("mistyped").decode())
    assert page.url.endswith("letter=1")
    await button(letter, "Save").click()
    await expect(letter.get_by_role("link", name="mistyped")).to_be_visible()
    original = letter.get_by_role("group", name="Original body")
    await expect(original).to_contain_text('{"event_id": "e1", "password": "[masked')
    await is_usable(page, "letter")

    await button(letter, "Undo edits").click()
    await button(page, "Undo the edits").click()
    await sees(page, "The original body is back.")
    assert "mistyped" not in await text_of(page)
    await edit("e1")
    await button(letter, "Save").click()
    await expect(letter.get_by_role("link", name="e1")).to_be_visible()

    await edit("draft")
    await page.go_back()
    await button(question, "Drop it").click()
    await expect(letter).to_have_count(0)
    assert page.url.endswith("#/dead-letters")

    await Archive(db).arrive("taken", headers=death("billing", reason="id_reused"))
    await page.goto(f"{page.url}?letter=2")
    letter = dialog(page, "Letter 2")
    await expect(letter).to_contain_text("Give it a new one")
    await expect(button(letter, "Replay")).to_be_disabled()
    await button(letter, "Edit").click()
    text = await letter.get_by_role("textbox").input_value()
    await letter.get_by_role("textbox").fill(text.replace("taken", "fresh"))
    await button(letter, "Save").click()
    await expect(letter.get_by_role("link", name="fresh")).to_be_visible()
    await expect(button(letter, "Replay")).to_be_enabled()


async def test_labels_and_replays_say_what_is_true(billing, page, db):
    pipeline, outside = billing.pipeline, Outside(billing.pipeline.settings.amqp_urls[0])
    billing.work()
    pipeline.start("dlq", "archive")
    await billing.pay([1, 2], currency="XXX", why="The card has expired")
    await billing.pay([3], currency="XXX", why="The shop is closed")
    await billing.until_open(3)
    await Archive(db).arrive(b"no envelope", headers=death("billing", "Malformed"))
    outside.declare("celery")
    outside.send("celery", b"\xff pickled")
    outside.take("celery", reject=True)
    await eventually(lambda: pipeline.depth("parked"), 1)
    await dead_letters.archive_queue(pipeline.settings, db, "parked")
    await page.goto(f"{await billing.serve()}/console#/dead-letters")
    await sees(page, "2 Permanent The card has expired", "1 Permanent The shop is closed")
    progress = dialog(page, "Replay")

    async def replay(cause, ending):
        await button(page.locator(".causes li").filter(has_text=cause), "Replay").click()
        await button(page.get_by_role("dialog"), "Replay").click()
        await expect(progress.get_by_role("heading")).to_have_text(ending)
        await expect(progress.locator(".good")).to_have_count(0)
        shown = await text_of(page)
        await button(progress, "Close").click()
        return shown

    assert "it died again" in await replay("is closed", "Replay failed")
    assert "Skipped 1 letter" in await replay("Malformed", "Nothing was replayed")
    await page.get_by_role("link", name="Inspect letter #3").click()
    await page.get_by_text("Traceback", exact=True).click()
    frames = re.findall(r'File "(.*)"', await page.locator("details pre").first.inner_text())
    assert frames[0].endswith("app.py")
    await page.keyboard.press("Escape")

    await page.get_by_label("Source").select_option("queue celery")
    await page.get_by_role("link", name="Inspect letter #5").click()
    await sees(page, "Source queue celery", "Returns to celery", "pickled")
    with outside.consuming("celery", bool) as accepted:
        await button(dialog(page, "Letter 5"), "Replay").click()
        await sees(page, "Returned to their queue", "Returned 1")
    assert (accepted, "Done" in await text_of(page)) == ([b"\xff pickled"], False)
    await button(progress, "Close").click()
    await sees(page, "Letter 5 returned")
