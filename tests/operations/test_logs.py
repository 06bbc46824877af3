import json
import subprocess
import sys

PROGRAM = """
import logging, structlog
from operations.logs import configure_logs
configure_logs("info", "worker")
for n in range(1000):
    structlog.get_logger().warning("Waiting", error="amqp://u:s3cret@h \\x1b[2J", n=n)
logging.getLogger("library").error("Cannot reach %s", "redis://:s3cret@h")
"""


def test_logs_are_json_without_floods_passwords_or_escapes():
    logged = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True).stderr
    *waiting, foreign = map(json.loads, logged.splitlines())
    assert [line["n"] for line in waiting] == [0, 1, 2, 3, 4]
    assert [key for key in waiting[0] if key.startswith("_")] == []
    assert waiting[0]["error"] == "amqp://u:***@h \\x1b[2J"
    assert (foreign["event"], foreign["process"]) == ("Cannot reach redis://:***@h", "worker")
