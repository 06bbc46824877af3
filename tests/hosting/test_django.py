"""A Django project, set up as the manual says, driven through its manage.py."""

import asyncio
import subprocess
import sys
import textwrap
from importlib.util import find_spec

import pytest
from psycopg.conninfo import conninfo_to_dict

from tests.docs.manual import page
from tests.support import sandbox
from tests.support.sentry import sentry_collector
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

INSTALL, CONSUMERS, BACKEND = page("docs/how-to/django.md").blocks("py")
PACKAGE = "django.tasks" if find_spec("django.tasks") else "django_tasks"
FILES = {
    "manage.py": """
        import os, sys
        from django.core.management import execute_from_command_line
        os.environ.setdefault("DJANGO_SETTINGS_MODULE", "project_settings")
        execute_from_command_line(sys.argv)
    """,
    "orders/__init__.py": "",
    "orders/consumers.py": CONSUMERS,
    "orders/models.py": """
        from django.db import models
        class Invoice(models.Model):
            order_id = models.IntegerField()
    """,
    "orders/tasks.py": f"""
        import os, time
        from django.db import connection
        from {PACKAGE} import task

        @task
        def add(a, b=0):
            return a + b
        @task
        async def add_async(a):
            return a + 1
        @task
        def fail(token):
            if not os.path.exists("mended"):
                raise KeyboardInterrupt(token)
        @task
        def no_json():
            return object()
        @task(takes_context=True)
        def own_id(context):
            return [context.task_result.id, context.attempt]
        @task
        def leave_state():
            with connection.cursor() as cursor:
                cursor.execute("SHOW search_path")
                [path] = cursor.fetchone()
                cursor.execute("SET search_path = nowhere")
            return [path, len(connection.queries)]
    """,
}
TESTS = f"""
from django.db import connection, transaction
from django.test import TestCase
from {PACKAGE} import default_task_backend as backend, exceptions, signals
from fanline import emit
from fanline.testing import emitted, run_event
from orders import consumers, models, tasks

class Orders(TestCase):
    def test_a_handler(self):
        emit(connection, "order.paid", {{"id": 7}})
        [event] = emitted(connection)
        assert run_event(consumers.billing, event.as_event(), connection).outcome == "done"
        assert models.Invoice.objects.get().order_id == 7

    def test_a_new_result(self):
        heard = []
        hear = lambda task_result, **_: heard.append(task_result)
        signals.task_enqueued.connect(hear)
        result = tasks.add.using(priority=5).enqueue(1, b=(2,))
        assert heard == [result] == [tasks.add.get_result(result.id)]
        assert (result.status, result.args, result.kwargs) == ("READY", [1], {{"b": [2]}})
        assert (result.is_finished, result.started_at, result.attempts) == (False, None, 0)
        self.assertRaises(ValueError, lambda: result.return_value)
        self.assertRaises(exceptions.TaskResultMismatch, tasks.fail.get_result, result.id)
        assert [(each.vip, each.target) for each in emitted(connection)] == [(True, "tasks")]

    async def test_from_async_code(self):
        result = await tasks.add.aenqueue(1)
        assert await backend.aget_result(result.id) == result

    def test_a_rollback_takes_the_task_back(self):
        with transaction.atomic():
            result = tasks.add.enqueue(1)
            transaction.set_rollback(True)
        assert emitted(connection) == []
        for missing in (result.id, "\\0", "x" * 999):
            self.assertRaises(exceptions.TaskResultDoesNotExist, backend.get_result, missing)

    def test_what_is_refused(self):
        self.assertRaises(TypeError, tasks.add.enqueue, object())
        self.assertRaisesRegex(Exception, "Queue 'x'", lambda: tasks.add.using(queue_name="x"))
        self.assertRaisesRegex(Exception, "priority", lambda: tasks.add.using(priority=101))
        assert emitted(connection) == [] == list(backend.check())
"""
STORY = """
import datetime, pathlib, subprocess, sys, time
from django.db import connection, transaction
from django.utils import timezone
from fanline import emit
from orders import models, tasks

def ended(result, status="SUCCESSFUL"):
    while result.status != status:
        time.sleep(0.02)
        result.refresh()
    return result

with transaction.atomic():
    emit(connection, "order.paid", {"id": 7})
result = ended(tasks.add.enqueue(1, b=2))
assert (result.return_value, result.attempts, result.errors) == (3, 1, [])
assert result.enqueued_at <= result.started_at <= result.finished_at
assert ended(tasks.add_async.using(queue_name="mail").enqueue(1)).return_value == 2
result = ended(tasks.own_id.enqueue())
assert result.return_value == [result.id, 1]
later = timezone.now() + datetime.timedelta(seconds=1)
assert ended(tasks.add.using(run_after=later).enqueue(1)).started_at >= later
first, second = (ended(tasks.leave_state.enqueue()).return_value for _ in range(2))
assert first == second and first[0] == "public", (first, second)
assert "no JSON" in ended(tasks.no_json.enqueue(), "FAILED").errors[0].traceback

assert "missing a required" in ended(tasks.add.enqueue(), "FAILED").errors[0].traceback
result = ended(tasks.fail.enqueue(token="t0k3n"), "FAILED")
[error] = result.errors
assert error.exception_class is KeyboardInterrupt and "in fail" in error.traceback
pathlib.Path("mended").touch()
while subprocess.call([sys.executable, "manage.py", "fanline", "dlq", "replay", result.id]):
    pass
assert ended(result).attempts == 2
assert models.Invoice.objects.get().order_id == 7
"""


@pytest.fixture
def manage(pipeline, servers, tmp_path):
    """Starts manage.py, in a project with an empty database."""
    environment = {k: v for k, v in pipeline.environment.items() if not k.startswith("FANLINE_")}
    started = []

    def start(*arguments):
        with (tmp_path / f"{len(started)}.log").open("w") as log:
            command = [sys.executable, "manage.py", *arguments]
            started.append(
                subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=log, stderr=log)
            )
        return started[-1]

    with sandbox.new_database(servers.urls) as url:
        given = conninfo_to_dict(url)
        database = {key.upper(): given[key] for key in ("host", "port", "user", "password")}
        database |= {"ENGINE": "django.db.backends.postgresql", "NAME": given["dbname"]}
        settings = f"""
SECRET_KEY, DEBUG, INSTALLED_APPS = "key", True, ["orders"]
FANLINE_DATABASE = "default"
DATABASES = {{"default": {database | {"CONN_MAX_AGE": None}}}}
LOGGING = {{"version": 1, "handlers": {{"all": {{"class": "logging.StreamHandler"}}}},
           "root": {{"handlers": ["all"]}}, "disable_existing_loggers": False}}
FANLINE_AMQP_URL = "{pipeline.settings.amqp_url}"
FANLINE_REDIS_URL = "{pipeline.settings.redis_url}"
{INSTALL}{BACKEND}
TASKS["default"]["QUEUES"] = ["default", "mail"]
"""
        (tmp_path / "orders").mkdir()
        for name, text in (FILES | {"project_settings.py": settings, "tests.py": TESTS}).items():
            (tmp_path / name).write_text(textwrap.dedent(text))
        yield start
        for number, process in enumerate(started):
            process.terminate()
            process.wait(60)
            print((tmp_path / f"{number}.log").read_text()[-5000:])


async def succeeds(process):
    assert await asyncio.to_thread(process.wait, 120) == 0


async def test_djangos_test_database_has_the_outbox_and_the_results(manage, tmp_path):
    await succeeds(manage("test", "tests", "--noinput"))
    assert "Ran 5 tests" in (tmp_path / "0.log").read_text()


async def test_one_line_of_settings_runs_consumers_and_tasks(manage, tmp_path):
    await succeeds(manage("migrate", "--run-syncdb"))
    up = manage("fanline", "up", "--port", "0")
    log = tmp_path / "1.log"
    await eventually(lambda: "fanline is up" in log.read_text() or up.poll() is not None)
    assert "billing, tasks, tasks-mail" in log.read_text()
    await succeeds(manage("shell", "-c", f"exec({STORY!r}, {{}})"))
    assert "state=FAILED" in log.read_text() and "t0k3n" not in log.read_text()


async def test_a_failed_task_is_one_event_in_sentry(manage, tmp_path):
    recipe = page("docs/how-to/middleware.md").blocks("py")[0]
    await succeeds(manage("migrate", "--run-syncdb"))
    await succeeds(manage("shell", "-c", "from orders import tasks; tasks.add.enqueue('a')"))
    with sentry_collector() as (dsn, events):
        with (tmp_path / "project_settings.py").open("a") as settings:
            settings.write(f"import os; os.environ['SENTRY_DSN'] = {dsn!r}\n{recipe}")
        up = manage("fanline", "up", "--port", "0")
        await eventually(lambda: "An event is dead" in (tmp_path / "2.log").read_text())
        up.terminate()
        await succeeds(up)
    [event] = events
    error = event["exception"]["values"][-1]
    assert (error["type"], error["stacktrace"]["frames"][-1]["function"]) == ("TypeError", "add")
