"""Headless Chromium and Firefox, and nginx, for the tests that are marked `browser`."""

import os
import re
import shutil
import signal
import socket
import subprocess
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from fanline.embedded.ports import free_ports
from tests.admin.billing import Billing
from tests.admin.conftest import billing  # noqa: F401
from tests.console import firefox
from tests.console.using import DESK
from tests.support.waiting import eventually

FLAGS = (
    "--headless",
    "--remote-debugging-port=0",
    "--no-startup-window",
    "--disable-default-apps",
    "--disable-extensions",
    "--disable-dev-shm-usage",
    "--disable-background-timer-throttling",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
)
_MANUAL = Path(__file__).parents[2] / "docs/reference/console.md"
_NGINX = """
    daemon off; master_process off; pid nginx.pid; events {}
    http {
        access_log off; client_body_temp_path .; proxy_temp_path .;
        fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
        server { listen 127.0.0.1:%d; %s }
    }
"""


def program(package, *names):
    path = os.pathsep.join([os.environ["PATH"], "/usr/sbin"])
    found = next(filter(None, (shutil.which(name, path=path) for name in names)), None)
    return found or pytest.fail(f"There is no {names[0]} on PATH: `apt-get install {package}`.")


@pytest.fixture(scope="session")
def chromium(tmp_path_factory):
    """One for all tests, which spares each a second. Gives the file that will name its port."""
    profile = tmp_path_factory.mktemp("chromium")
    found = program("chromium", "chromium", "chromium-browser", "google-chrome")
    flags = [*FLAGS, f"--user-data-dir={profile}", *["--no-sandbox"] * (os.geteuid() == 0)]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([found, *flags], start_new_session=True, **quiet) as process:
        yield profile / "DevToolsActivePort"
        os.killpg(process.pid, signal.SIGKILL)


@asynccontextmanager
async def _in_chromium(port_file, faults):
    from playwright.async_api import async_playwright, expect

    expect.set_options(timeout=30_000)

    def note(message):
        if message.type == "error" and "Failed to load resource" not in message.text:
            faults.append(message.text)

    async with async_playwright() as playwright:
        port, *_ = await eventually(lambda: port_file.exists() and port_file.read_text().split())
        browser = await playwright.chromium.connect_over_cdp(f"http://127.0.0.1:{port}")
        # A zone that is not UTC shows whether times are converted.
        opened = await browser.new_page(reduced_motion="reduce", timezone_id="Asia/Kolkata")
        opened.on("pageerror", lambda error: faults.append(error.stack))
        opened.on("console", note)
        yield opened
        await browser.close()


@pytest.fixture
async def page(request, chromium, tmp_path):
    """In Chromium, unless the test names Firefox. It fails the test if a script throws."""
    faults = []
    if getattr(request, "param", None) == "firefox":
        found = program("firefox-esr", "firefox-esr", "firefox")
        opening = firefox.launched(found, tmp_path / "firefox", faults)
    else:
        opening = _in_chromium(chromium, faults)
    async with opening as opened:
        await opened.set_viewport_size(DESK)
        yield opened
    assert faults == []


@pytest.fixture
def serve(pipeline):
    """Starts `fanline serve` for an app of the test's own, and returns its URL."""
    return Billing(pipeline).serve


@pytest.fixture
def nginx(tmp_path):
    """Starts it with the manual's text in front of a URL, and returns the URL of the sub-path."""
    started = []

    async def in_front_of(url):
        [documented] = re.findall(r"```nginx\n(.*?)```", _MANUAL.read_text(), re.DOTALL)
        [port] = free_ports(1)
        (home := tmp_path / f"nginx-{port}").mkdir()
        locations = documented.replace("http://127.0.0.1:8000", url)
        (home / "nginx.conf").write_text(_NGINX % (port, locations))
        arguments = ("-p", home, "-c", "nginx.conf", "-e", "stderr")
        started.append(subprocess.Popen([program("nginx-light", "nginx"), *arguments]))

        def listens():
            assert started[-1].poll() is None
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        await eventually(listens)
        return f"http://127.0.0.1:{port}/fanline"

    yield in_front_of
    for process in started:
        process.kill()
        process.wait()
