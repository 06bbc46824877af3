"""The dead-letter page: its filters, its ticks, its address and its editor."""

import json
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from playwright.async_api import expect

from tests.console.using import button, dialog, is_usable, look_again, sees
from tests.dead_letters.archive import Archive, death, envelope

pytestmark = pytest.mark.browser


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
    # ORIGINAL
    await is_usable(page, "letter")

    await button(letter, "Undo edits").click()
    await button(page, "Undo the edits").click()
    await sees(page, "The original body is back.")
    # UNDO
    await edit("draft")
    await page.go_back()
    await button(question, "Drop it").click()
    await expect(letter).to_have_count(0)
    assert page.url.endswith("#/dead-letters")
