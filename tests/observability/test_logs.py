import json
import os
import pty
import subprocess
import sys

PROGRAM = """
import logging
from fanline.logs import log
from fanline.observability.logs import configure_logs
configure_logs("info", "worker")
for n in range(1000):
    log.warning("Waiting", error="amqp://u:s3cret@h \\x1b[2J", n=n)
logging.getLogger("library").error("Cannot reach %s", "redis://:s3cret@h")
"""


def test_logs_are_json_without_floods_passwords_or_escapes():
    logged = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True).stderr
    *waiting, foreign = map(json.loads, logged.splitlines())
    assert [line["n"] for line in waiting] == [0, 1, 2, 3, 4]
    assert [key for key in waiting[0] if key.startswith("_")] == []
    assert waiting[0]["error"] == "amqp://u:***@h \\x1b[2J"
    assert (foreign["event"], foreign["process"]) == ("Cannot reach redis://:***@h", "worker")


OUTAGE = """
import time, structlog
from fanline.logs import log
from fanline.observability.logs import configure_logs
configure_logs("info", "worker")
structlog.contextvars.bind_contextvars(consumer="shop", event_id="e\\x1b[2J", attempt=2)
real = time.monotonic
for n in range(101):
    time.monotonic = lambda: real() + 60 * (n == 100)
    cause = [OSError("redis://:s3cret@h")]
    log.warning("An order failed", cause=cause)
"""


def test_a_flood_is_held_back_and_counted():
    logged = subprocess.run([sys.executable, "-c", OUTAGE], capture_output=True, text=True).stderr
    *first, later = map(json.loads, logged.splitlines())
    assert (len(first), later["suppressed"], later["consumer"]) == (5, 95, "shop")
    assert later["cause"] == ["OSError('redis://:***@h')"]


def test_every_error_reaches_the_apps_handlers_but_no_flood_of_them_reaches_ours():
    for setup, lines in (("", 5), ("import logging; logging.basicConfig()", 1000)):
        program = [sys.executable, "-c", setup + PROGRAM.replace("log.warning", "log.error")]
        assert subprocess.run(program, capture_output=True).stderr.count(b"Waiting") == lines


def test_a_terminal_gets_plain_lines():
    screen, terminal = pty.openpty()
    environment = os.environ | {"NO_COLOR": "1"}
    subprocess.run([sys.executable, "-c", OUTAGE], stderr=terminal, env=environment, check=True)
    shown = os.read(screen, 4096).decode()
    os.close(screen)
    os.close(terminal)
    assert "An order failed" in shown and "attempt=2" in shown and "consumer=shop" in shown
    assert "\x1b" not in shown and "s3cret" not in shown and "{" not in shown
