"""Real Celery and Dramatiq workers make the dead letters, and run the replayed tasks."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.support.waiting import eventually

pytestmark = [pytest.mark.compatibility, pytest.mark.filterwarnings("ignore:BlockingConnection")]

WORK = """
import os
from pathlib import Path

URL = os.environ["BROKER"]

def work(number, unit):
    if not Path("fixed").exists() or unit != "EUR":
        raise ValueError(f"cannot charge order {number}")
    with open("charged", "a") as charged:
        print(number, file=charged)
"""
CELERY = """
from celery import Celery
from celery.exceptions import Reject
from kombu import Queue

app = Celery(broker=URL)
onward = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "celery.dead"}
app.conf.task_queues = [Queue("celery", routing_key="celery", queue_arguments=onward)]
app.conf.worker_enable_remote_control = False

@app.task(name="charge", acks_late=True)
def charge(number, unit):
    try:
        work(number, unit)
    except ValueError as error:
        raise Reject(error, requeue=False)

send = charge.delay
"""
DRAMATIQ = """
import dramatiq
from dramatiq.brokers.rabbitmq import RabbitmqBroker

dramatiq.set_broker(RabbitmqBroker(url=URL, confirm_delivery=True))

@dramatiq.actor(max_retries=1, min_backoff=10, max_backoff=20)
def charge(number, unit):
    work(number, unit)

send = charge.send
"""
SEND = "from tasks import send\nfor n in range(12): send(n, unit='EUR' if n else 'eur')"


@contextmanager
def running(command, **where):
    worker = subprocess.Popen([sys.executable, "-m", *command], start_new_session=True, **where)
    try:
        yield
    finally:
        os.killpg(worker.pid, signal.SIGKILL)
        worker.wait()


@pytest.mark.parametrize(
    ("source", "command", "queue", "dead", "unit", "label"),
    [
        (CELERY, "celery -A tasks worker --pool solo", "celery", "celery.dead", "/1/unit",
         "rejected: It died in celery, and carries no error."),
        (DRAMATIQ, "dramatiq tasks -p 1 -t 2", "default", "default.XQ", "/kwargs/unit",
         "ValueError: cannot charge order …"),
    ],
    ids=["Celery", "Dramatiq"],
)  # fmt: skip
async def test_their_workers_run_the_replayed_tasks(
    pipeline, outside, source, command, queue, dead, unit, label
):
    home, cli = pipeline.directory, pipeline.cli
    (home / "tasks.py").write_text(WORK + source)
    where = {"cwd": home, "env": os.environ | {"BROKER": outside.url}}
    if source is CELERY:
        outside.declare(dead=dead)
    subprocess.run([sys.executable, "-c", SEND], check=True, **where)
    with running(command.split(), **where):
        await eventually(lambda: pipeline.depth(dead), 12)
        await cli("dlq", "archive", "--queue", dead, "--once")
        [group] = (await cli("dlq", "groups", "--json")).json
        assert (group["count"], group["event_type"]) == (12, "charge")
        assert group["source"] == f"queue {queue}"
        assert f"{group['error_type']}: {group['error']}" == label

        halted = (await cli("dlq", "replay", "--all", "--watch", "30s", "--json", code=1)).json
        assert (halted["outcome"], halted["replayed"]) == ("halted", 5)
        archiver = pipeline.start("dlq", "archive", "--queue", dead)
        states = "SELECT array_agg(state) FROM fanline.dead_letters"
        await pipeline.until(states, ["open"] * 12)
        await archiver.terminate()

        (home / "fixed").touch()
        patch = f'[{{"op": "replace", "path": "{unit}", "value": "EUR"}}]'
        edits = (await cli("dlq", "edit", "--type", "charge", "--patch", patch, "--json")).json
        assert (edits["edited"], edits["unchanged"]) == (1, 11)
        replayed = await cli("dlq", "replay", "--group", group["group"], "--watch", "500ms")

        assert replayed.out == "Replayed 12 letters: 12 returned, 0 died again, 0 waiting.\n"
        charged = home / "charged"
        await eventually(lambda: sorted(map(int, charged.read_text().split())), list(range(12)))
