"""The headline tells the truth, and says what it does not know."""

import re

import pytest
from playwright.async_api import expect

from tests.chaos.proxy import Proxy
from tests.console.using import button, dialog, is_usable, sees, text_of
from tests.support.waiting import eventually

pytestmark = pytest.mark.browser

APP = """
    from fanline import Consumer

    mailer = Consumer("mailer")

    @mailer.external("user.joined")
    async def greet(event): ...
"""


@pytest.fixture
async def proxies():
    made = {name: Proxy() for name in ("database", "amqp", "redis")}
    yield made
    for proxy in made.values():
        proxy.close()


async def test_each_absence_is_named_and_nothing_unknown_is_well(pipeline, serve, proxies, page):
    pipeline.write_app(APP)
    await pipeline.declare()
    through = {
        f"FANLINE_{name.upper()}_URL": await proxy.in_front_of(
            getattr(pipeline.settings, f"{name}_url")
        )
        for name, proxy in proxies.items()
    }
    await page.goto(f"{await serve(**through)}/console")
    concerns, live = page.get_by_role("list", name="Concerns"), page.locator("#live")

    await sees(page, "No relay is", "No archiver is", "No scheduler is", "No worker of mailer")
    relay = concerns.get_by_role("listitem").filter(has_text="No relay")
    await expect(relay).to_contain_text(re.compile(r"Run fanline relay.*since \d\d:\d\d:\d\d"))
    await relay.get_by_role("link", name="Runbook").click()
    await expect(dialog(page, "Runbook").locator("pre").first).to_contain_text("fanline relay")
    await is_usable(page, "runbook")
    await page.go_back()
    for command in (["relay"], ["dlq", "archive"], ["scheduler"], ["consume", "mailer"]):
        pipeline.start(*command)
    await sees(page, "All is well", "Live")

    # In a wide font too, a lane's name is one word.
    await page.evaluate("document.body.style.fontFamily = 'DejaVu Sans, Verdana'")
    lane = page.get_by_role("article", name="mailer").get_by_text("normal")
    assert await lane.evaluate("it => it.scrollWidth <= it.clientWidth && it.offsetHeight < 25")

    proxies["redis"].close()
    with proxies["amqp"].stalled():
        await sees(page, "RabbitMQ is not available", "Redis is not available")
        assert not re.search(r"pika|AMQP[A-Z]|object at 0x", await text_of(page))

    with proxies["database"].stalled():
        await sees(page, "PostgreSQL is not available", "The figures are from")
        await expect(live).to_have_text("Out of date")
        assert "fanline serve" not in await text_of(page)
        await is_usable(page, "away")
        await page.get_by_role("link", name="Dead letters", exact=True).click()
        await sees(page, "PostgreSQL is not available", "See what to do")
        proxies["database"].close()

    await page.get_by_role("link", name="See what to do").click()
    await expect(concerns.get_by_text("Cannot reach PostgreSQL")).to_contain_text("refuse")
    await expect(live).to_have_text("Out of date")


async def test_steering_shows_what_happened_and_is_marked(billing, page):
    pipeline = billing.pipeline
    pipeline.shorten("fanline.maintenance.control.consumers.STOP_SECONDS", 1)
    pipeline.start("scheduler")
    billing.work()
    worker = pipeline.processes[-1]
    await page.goto(f"{await billing.serve(FANLINE_ALLOW_DRILLS='1')}/console")
    card = page.get_by_role("article", name="billing")
    await expect(card).to_contain_text("running")

    await button(card, "Pause: billing").press("Enter")
    await sees(page, "Paused billing.")
    await billing.pay(range(42))
    await expect(card.get_by_title("billing.worker")).to_have_text("normal42")
    await expect(button(card, "Resume: billing")).to_be_focused()  # Updates have not taken it.
    await page.keyboard.press("Enter")
    await eventually(billing.ledger, list(range(42)))

    await button(card, "Drill: billing").click()
    await button(page, "Start the drill").click()
    await sees(page, "The breaker of billing is open", "A drill")
    await button(card, "Reset breaker: billing").click()
    await expect(card).to_contain_text("breaker closed")

    await billing.pay([42])
    await eventually(billing.ledger, list(range(43)))
    worker.freeze()
    await button(card, "Pause: billing").click()
    await expect(page.locator(".toast.warn")).to_contain_text("a worker has not stopped")
    await expect(card).to_contain_text("pausing")

    await page.get_by_label("Consumer", exact=True).select_option("billing")
    marks = page.get_by_role("list", name="Marks").get_by_role("listitem")
    await expect(marks).to_contain_text(["Paused by", "Resumed", "Paused by", "Workers of version"])
    handler_time = page.get_by_role("figure", name="Handler time")
    await expect(handler_time.locator(".line")).to_have_attribute("d", re.compile(r"^M\d"))
    await expect(page.get_by_role("figure")).to_contain_text(["Done", "Failures", "Handler", "Lag"])
    await page.get_by_role("figure", name="Lag").press("Home")
    await expect(handler_time.locator("figcaption")).to_contain_text(re.compile(r"\d\d:\d\d:\d\d"))
    await is_usable(page, "history")
    async with page.expect_response(re.compile("history.span=day")):
        await page.get_by_role("link", name="Day").click()
    assert page.url.endswith("#/?consumer=billing&span=day")
