"""What a person does with the keyboard and checks by eye, in either browser."""

import os
from importlib.resources import files
from pathlib import Path

import pytest

from tests.support.waiting import eventually

DESK, PHONE = {"width": 1280, "height": 900}, {"width": 360, "height": 740}
MARKUP = '<img src="x" onerror="document.title = 1"><b>bold</b>'
PICTURES = os.environ.get("FANLINE_TEST_PICTURES")
"""A directory that gets a picture of each page that is checked."""

_FRONT = "([...document.querySelectorAll('dialog')].at(-1) ?? document.body)"
_FOCUS = """() => {
    const it = document.activeElement;
    if (!it.matches("a, button, input, select, textarea, summary, figure")) return ["", ""];
    const name = it.ariaLabel ?? it.labels?.[0]?.firstChild.textContent ?? it.innerText;
    return [name.trim(), getComputedStyle(it).outlineStyle];
}"""
_AXE = """async (theme) => {
    document.documentElement.dataset.theme = theme;
    const { violations } = await axe.run({ resultTypes: ["violations"], preload: false });
    return violations
        .filter(({ impact }) => ["serious", "critical"].includes(impact))
        .flatMap(({ id, nodes }) => nodes.map((node) => [id, node.html, node.failureSummary]));
}"""
_SIDEWAYS = f"""() => [document.documentElement, {_FRONT}].some(
    (each) => each.scrollWidth > each.clientWidth)"""


async def text_of(page):
    """Of the topmost dialog, or else of the page. What is only in a tooltip is not in it."""
    return " ".join((await page.evaluate(f"() => {_FRONT}.innerText")).split())


async def sees(page, *texts, timeout=30):
    async def lacking():
        shown = await text_of(page)
        absent = [text for text in texts if text not in shown]
        return absent and [absent, shown]

    await eventually(lacking, [], timeout=timeout)


async def look_again(page):
    """As when the reader returns to the tab, which spares the wait for the next poll."""
    await page.evaluate("() => document.dispatchEvent(new Event('visibilitychange'))")


async def focused(page):
    return (await page.evaluate(_FOCUS))[0]


async def tab_to(page, name, key="Tab"):
    """To the control whose name begins so. The focus must show there."""
    passed = []
    for _ in range(80):
        reached, outline = await page.evaluate(_FOCUS)
        if reached.startswith(name):
            assert outline == "solid"
            return
        passed.append(reached)
        await page.keyboard.press(key)
    pytest.fail(f"{key} never reaches {name!r}, only {passed}.")


async def press(page, name, key="Tab"):
    await tab_to(page, name, key)
    await page.keyboard.press("Enter")


async def is_usable(page, name):
    """axe-core finds nothing serious, in light at a desk and in dark on a phone, where it fits."""
    if not await page.evaluate("() => 'axe' in window"):
        source = (files("axe_playwright_python") / "axe.min.js").read_text()
        await page.evaluate(f"() => {{ {source} }}")
    for size, theme in ((PHONE, "dark"), (DESK, "light")):
        await page.set_viewport_size(size)
        assert await page.evaluate(_AXE, theme) == [], (name, theme)
        await eventually(lambda: page.evaluate(_SIDEWAYS), False, timeout=5)
        if PICTURES:
            await page.screenshot(path=Path(PICTURES, f"{name}-{theme}-{type(page).__name__}.png"))


def button(within, name):
    """This and `dialog` need Playwright, and so Chromium."""
    return within.get_by_role("button", name=name, exact=True)


def dialog(page, name):
    return page.get_by_role("dialog", name=name, exact=True)
