"""The demo and a core of the tests on the oldest servers that fanline supports.

python -m tests.compatibility.versions              # with this Python
python -m tests.compatibility.versions 3.12 3.15    # with each of these, from conda-forge
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psycopg
import pytest
import redis

from fanline.cli.app import main as fanline
from fanline.embedded.install import install
from fanline.embedded.postgres import Postgres
from fanline.embedded.rabbitmq import Epmd, RabbitNode
from fanline.embedded.redis import Redis
from fanline.maintenance.doctor import postgres as postgres_checks
from fanline.maintenance.doctor import rabbitmq as rabbitmq_checks
from fanline.maintenance.doctor import redis as redis_checks

ROOT = Path(__file__).parents[2]
# What `fanline doctor` accepts is what is run.
OLDEST = (postgres_checks.OLDEST, rabbitmq_checks.OLDEST, f"{redis_checks.OLDEST}.0")
# What depends most on a server's version: the SQL, the queues' arguments, retries, leases, the API.
CORE = [
    "tests/compatibility/test_shared_broker.py",
    "tests/dead_letters/test_archiving.py",
    "tests/worker/test_outcomes.py",
    "tests/maintenance/accounting/test_audit.py",
    "tests/maintenance/housekeeping/test_housekeeping.py",
    "tests/jobs/test_runs.py",
    "tests/topology/test_declare.py",
    "tests/topology/test_identity.py",
    "tests/topology/test_management.py",
]
TEST_TOOLS = ["aio-pika", "hypercorn", "hypothesis", "pytest-asyncio", "pytest-timeout", "trustme"]


class OnOldest:
    """A pytest plugin that makes sure of the servers' versions, and prints them."""

    summary = "no servers"

    @pytest.fixture(scope="session", autouse=True)
    @classmethod
    def _are_the_oldest(cls, embedded_servers):
        with psycopg.connect(embedded_servers.urls.database) as db:
            postgres = db.info.parameter_status("server_version")
        with redis.Redis.from_url(embedded_servers.urls.redis) as client:
            redis_version = client.info()["redis_version"]
        rabbitmq = embedded_servers.rabbitmqctl("eval", "rabbit_misc:version().").strip('"\n')
        found = (postgres, rabbitmq, redis_version)
        assert all(map(str.startswith, found, OLDEST)), found
        cls.summary = "PostgreSQL {}, RabbitMQ {}, Redis {}".format(*found)

    def pytest_terminal_summary(self, terminalreporter):
        terminalreporter.write_line(f"Python {sys.version.split()[0]}, {self.summary}")


def run_here(tests):
    postgres, rabbitmq, redis_version = OLDEST
    Postgres.specs = (f"postgresql={postgres}",)
    RabbitNode.specs = Epmd.specs = (f"rabbitmq-server={rabbitmq}",)
    Redis.specs = (f"redis-server={redis_version}",)
    for name in ("FANLINE_TEST_HOME", "FANLINE_TEST_SERVERS"):
        os.environ.pop(name, None)
    options = ["-q", "-m", "not compatibility", "-W", "ignore::pytest.PytestAssertRewriteWarning"]
    if failed := pytest.main([*options, *tests], plugins=[OnOldest()]):
        sys.exit(failed)
    sys.argv = ["fanline", "demo", "--posts", "300"]
    fanline()


def run_with(version, tests):
    """Returns whether it passed."""
    base = install("python", [f"python={version}"], print) / "bin/python"
    with tempfile.TemporaryDirectory(prefix="fanline-python-") as venv:
        python = f"{venv}/bin/python"
        pip = [python, "-m", "pip", "install", "--quiet", "--no-compile", "-c", "constraints.txt"]
        steps = [
            [base, "-m", "venv", venv],
            [*pip, "--editable", ".", *TEST_TOOLS],
            [python, "-m", "tests.compatibility.versions", "--tests", *tests],
        ]
        return all(subprocess.run(step).returncode == 0 for step in steps)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("pythons", nargs="*", metavar="PYTHON", help="such as 3.13")
    parser.add_argument("--tests", nargs="+", default=CORE, help="to run in place of the core")
    arguments = parser.parse_args()
    os.chdir(ROOT)
    if not arguments.pythons:
        run_here(arguments.tests)
    elif failed := [each for each in arguments.pythons if not run_with(each, arguments.tests)]:
        sys.exit(f"It failed with Python {', '.join(failed)}.")


if __name__ == "__main__":
    main()
