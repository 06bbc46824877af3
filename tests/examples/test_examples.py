"""Projects that use the pytest plugin, each tested by a pytest of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_pytest(project, servers=None):
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("FANLINE_", "PYTEST_"))}
    if servers:
        environment["FANLINE_TEST_HOME"] = str(servers.home)
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    command += ["--disable-plugin-autoload", "-p", "fanline"]  # The others are slow to load.
    ended = subprocess.run(command, cwd=project, env=environment, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


@pytest.mark.slow
@pytest.mark.embedded
@pytest.mark.parametrize(
    ("name", "tests"), [("django_orders", 1), ("fastapi_orders", 2), ("food_delivery", 3)]
)
def test_the_example_passes_its_own_tests(name, tests, servers):
    assert f"{tests} passed" in run_pytest(EXAMPLES / name, servers)


@pytest.mark.slow
@pytest.mark.embedded
def test_a_flows_clock_moves_jobs_and_chains_of_timers(tmp_path, servers):
    (tmp_path / "pytest.ini").write_text("[pytest]\nfanline_app = reminders.py")
    (tmp_path / "reminders.py").write_text(
        """
from fanline import Consumer, Permanent, emit

mail = Consumer("mail", ordered=True)

@mail.transactional("remind")
def remind(events, db):
    for event in events:
        if event.data == "dies":
            raise Permanent("no")
        db.execute("INSERT INTO seen VALUES ('reminder')")
        emit(db, "remind", 1, delay="1d", timer="daily")

@mail.cron("0 */6 * * *")
def report(run, db):
    db.execute("INSERT INTO seen VALUES ('report')")
"""
    )
    (tmp_path / "test_it.py").write_text(
        """
import psycopg
from fanline import emit, emit_many

def test_it(fanline_flow, fanline_database):
    with psycopg.connect(fanline_database) as db:
        db.execute("CREATE TABLE seen (what text)")
        emit(db, "remind", 1, delay="23h", timer="daily")
        emit_many(db, "remind", ["dies", "is held"], key="k")
        db.commit()
        fanline_flow.advance("3d")
        seen = db.execute("SELECT what, count(*) FROM seen GROUP BY 1").fetchall()
    assert dict(seen) == {"reminder": 3, "report": 12}
"""
    )
    assert "1 passed" in run_pytest(tmp_path, servers)


def test_the_unused_plugin_loads_nothing(tmp_path):
    (tmp_path / "test_it.py").write_text(
        """
import sys

def test_it():
    ours = [name for name in sys.modules if name.startswith(("fanline", "psycopg"))]
    assert sorted(ours) == ["fanline", "fanline.testing_plugin"]
"""
    )
    assert "1 passed" in run_pytest(tmp_path)


@pytest.mark.embedded
def test_the_plugin_works_beside_a_projects_modules_of_the_same_names(tmp_path, servers):
    for name in ("migrations", "operations", "consumers"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text("THEIRS = True")
    (tmp_path / "pytest.ini").write_text("[pytest]\nfanline_app = consumers.billing")
    (tmp_path / "operations/orders.py").write_text("PAID = 'order.paid'")
    (tmp_path / "consumers/billing.py").write_text(
        """
import os
from fanline import Consumer, Unavailable
from operations.orders import PAID

billing = Consumer("billing")

@billing.external(PAID)
def charge(event):
    if event.data == "exit":
        os._exit(7)
    raise Unavailable(destination="bank")
"""
    )
    (tmp_path / "test_it.py").write_text(
        """
import consumers, migrations, operations, psycopg, pytest
from fanline import emit
from fanline.errors import FanlineError
from fanline.testing import emitted

def test_connection(fanline_connection):
    assert consumers.THEIRS and migrations.THEIRS and operations.THEIRS
    assert fanline_connection.execute("SELECT to_regclass('fanline.posts')").fetchone() == (None,)
    emit(fanline_connection, "order.paid", 1)
    assert [event.data for event in emitted(fanline_connection)] == [1]

def test_what_keeps_a_flow_from_draining(fanline_flow, fanline_database, monkeypatch):
    monkeypatch.delenv("FANLINE_APP")
    with pytest.raises(FanlineError, match="Set `fanline_app`"):
        fanline_flow.drain()
    monkeypatch.setenv("FANLINE_APP", "consumers.billing")
    with psycopg.connect(fanline_database) as db:
        assert emitted(db) == []
        emit(db, "order.paid", "wait")
        db.commit()
        with pytest.raises(FanlineError, match="still wait after 0.1 s: 1 for"):
            fanline_flow.drain(0.1)
        emit(db, "order.paid", "exit")
    with pytest.raises(FanlineError, match="`fanline consume billing` exited with 7"):
        fanline_flow.drain()
"""
    )
    assert "2 passed" in run_pytest(tmp_path, servers)
