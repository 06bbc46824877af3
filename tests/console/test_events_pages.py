"""What is failing now, and finding, tracing and erasing events, across services too."""

import asyncio
import re

import pytest
from playwright.async_api import expect

from fanline import emit_async
from tests.admin.billing import Billing
from tests.console.using import MARKUP, button, dialog, is_usable, look_again, sees, text_of
from tests.services.conftest import service  # noqa: F401
from tests.services.estate import TAKES_ORDERS

pytestmark = pytest.mark.browser

APP = """
    from fanline import Consumer, emit_async

    orders = Consumer("orders", ordered=True)

    @orders.transactional("order.paid", retry=["50ms", "50ms", "1h"])
    async def pay(events, db):
        for event in events:
            if not (await db.execute("SELECT FROM mended")).rowcount:
                raise KeyError("price")
            await emit_async(db, "order.booked", {}, event_id=event.follow_up_id("book"))

    @orders.transactional("order.lost", retry=["1h"])
    async def lose(events, db):
        raise ValueError("no address")
"""
THIRD_ATTEMPTS = "SELECT count(*) FROM fanline.attempts WHERE attempt = 3"


async def search(page, text):
    await page.get_by_label("Find events").fill(text)
    await page.keyboard.press("Enter")


def story(page):
    return page.get_by_role("list", name="What happened").locator("strong")


async def test_failing_events_are_named_traced_retried_and_given_up(pipeline, serve, page, db):
    pipeline.write_app(APP)
    await pipeline.rows("CREATE TABLE mended ()")
    pipeline.shorten("fanline.maintenance.monitoring.verdict.FAILING_SECONDS", 0)
    await pipeline.run("orders")
    url = await serve()
    first, _ = await pipeline.emit("order.paid", {}, {}, key=MARKUP)
    await pipeline.emit("order.lost", {})
    async with db.transaction():
        await emit_async(db, "order.remind", {}, delay="2h", timer="remind:7")
    await pipeline.until(THIRD_ATTEMPTS, 1)

    await page.goto(f"{url}/console")
    concern = page.get_by_role("listitem").filter(has_text="orders is failing")
    await expect(concern).to_contain_text(re.compile("KeyError|ValueError"))
    states = page.get_by_role("article", name="orders").locator(".states .state")
    await expect(states).to_have_text(["failing", "breaker closed"])
    await concern.get_by_role("link", name="Failing now").click()
    await sees(
        page, "Retrying 2", "Held 1", "KeyError", "no address", "remind:7", "to be retried at"
    )
    await is_usable(page, "failing")
    await page.get_by_role("link", name=MARKUP).click()
    await sees(page, "2 events of <img", "held behind earlier events of its key")
    assert await page.locator("main img").count() == 0
    await is_usable(page, "trace-key")
    await page.get_by_role("link", name=first).first.click()
    await sees(page, "behind this event, which is retrying")
    await expect(story(page)).to_contain_text(["failed", "failed", "failed", "next try"])

    await page.get_by_role("link", name="Failing now").click()
    causes = page.get_by_role("region", name="Causes").get_by_role("listitem")
    await button(causes.filter(has_text="no address"), "Give up").click()
    await sees(page, "Give up on 1 event?", "1 ValueError: no address")
    await pipeline.emit("order.lost", {})  # It joins the cause after the count.
    await pipeline.until("SELECT count(*) FROM fanline.attempts WHERE error ~ 'address'", 2)
    await button(page.get_by_role("dialog"), "Give up").click()
    await sees(page, "Gave up on 1 event")
    await page.keyboard.press("Escape")
    assert await pipeline.value("SELECT count(*) FROM fanline.dead_letters") == 1

    await pipeline.rows("INSERT INTO mended DEFAULT VALUES")
    await button(causes.filter(has_text="KeyError"), "Retry now").click()
    await button(dialog(page, "Retry 1 event now?"), "Retry now").click()
    await sees(page, "Sent 1 event to be tried now")
    await page.keyboard.press("Escape")
    await pipeline.until("SELECT count(*) FROM fanline.event_log WHERE event_type ~ 'booked'", 2)
    await search(page, first)
    await expect(story(page)).to_contain_text(["failed", "failed", "failed", "retry now", "done"])
    await is_usable(page, "trace")
    await page.get_by_role("region", name="It caused").get_by_role("link").click()
    await page.get_by_role("region", name="Caused by").get_by_role("link").click()
    await sees(page, first)


async def test_a_person_is_found_and_erased_and_other_services_are_named(service, page):  # noqa: F811
    shop = await service("shop", 'app.transactional("stock.low", source="depot")(note)')
    billing = await service("billing", TAKES_ORDERS)
    await shop.start()
    await billing.start()
    shop.pipeline.shorten("fanline.maintenance.events.scanning.STEP_ROWS", 20)
    shop.pipeline.shorten("fanline.maintenance.events.finding.CALL_SECONDS", 0.001)
    url = await Billing(shop.pipeline).serve()
    await shop.until_subscribed()
    ada = {"customer": {"email": "ada@example.com"}, "note": "\0"}
    paid, _ = await shop.emit("order.paid", ada, ada, key="order:7")
    await shop.emit("own.event", *({"n": n} for n in range(200)))
    await shop.pipeline.until("SELECT count(*) FROM fanline.event_log", 202)

    await page.goto(f"{url}/console")
    others = page.get_by_role("table", name="Other services").get_by_role("row")
    await expect(others).to_contain_text(["not seen yet: stock.low", "billingit reads usconnected"])
    await is_usable(page, "services")

    await search(page, "order:7")
    await sees(page, "Events with the key order:7", "2 events")
    await search(page, "own.event since:1h")
    await button(page, "Show more").click()
    await sees(page, "Events with the type own.event since 1h ago", "100 events so far")
    await search(page, "since:soon")
    await expect(page.get_by_role("alert")).to_contain_text("is no time")
    await search(page, "nobody")
    await sees(page, "Nothing found")

    going = asyncio.Event()

    async def when_going(route):
        await going.wait()
        await route.continue_()

    await page.route(re.compile("cursor="), when_going)
    await search(page, "customer.email=ada@example.com")
    await sees(page, "Searching at")
    await button(page, "Stop").click()
    await sees(page, "Stopped at")
    going.set()
    await button(page, "Go on").click()
    await expect(page.get_by_role("status").filter(has_text="event")).to_have_text("2 events")
    await is_usable(page, "events")

    await shop.until_confirmed()
    await button(page, "Erase…").click()
    await sees(page, "Erase 2 events?", "2 order.paid", "billing has received 2 events")
    await is_usable(page, "erase")
    await button(page, "Erase").click()
    await sees(page, "Erased 2 events", "What this could not reach", "Backups", "billing has")
    await page.keyboard.press("Escape")
    await expect(page).to_have_url(f"{url}/console#/events")
    kept = "SELECT count(*) FROM fanline.event_log WHERE payload::text ~ 'ada@'"
    assert await shop.pipeline.value(kept) == 0
    await search(page, paid)
    await look_again(page)
    await expect(story(page)).to_contain_text(["emitted", "erased"])
    assert "ada@" not in await text_of(page)
