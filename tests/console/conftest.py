"""Headless Chromium, for the tests that are marked `browser`."""

import shutil

import pytest

from tests.admin.conftest import billing  # noqa: F401

BROWSERS = ("chromium", "chromium-browser", "google-chrome")
FLAGS = (
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
)


@pytest.fixture
async def page():
    """It fails the test if a script throws, or the page breaks its own security policy."""
    from playwright.async_api import async_playwright, expect

    found = next(filter(None, map(shutil.which, BROWSERS)), None)
    if not found:
        pytest.fail("There is no chromium on PATH. Install it: `apt-get install chromium`.")
    expect.set_options(timeout=30_000)
    faults = []

    def note(message):
        if message.type == "error" and "Failed to load resource" not in message.text:
            faults.append(message.text)

    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=found, args=FLAGS)
        opened = await browser.new_page(
            viewport={"width": 1280, "height": 900}, reduced_motion="reduce"
        )
        opened.on("pageerror", lambda error: faults.append(error.stack))
        opened.on("console", note)
        yield opened
        await browser.close()
    assert faults == []
