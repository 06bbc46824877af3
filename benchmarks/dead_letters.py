"""The dlq commands on a million letters, a bad deploy's 40,000, and 100,000 foreign ones.

Run it as `python -m benchmarks.dead_letters [commands|bad-deploy|foreign] [--quick]`. It starts
servers of its own, and exits non-zero if a result is wrong.
"""

import argparse
import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psycopg
from pika import BasicProperties

from fanline.amqp.connection import connected
from fanline.amqp.entities import Queue
from fanline.amqp.publisher import Message, Publisher
from fanline.embedded import Embedded
from fanline.processes.environment import as_environment, on_embedded
from fanline.settings import Settings

FANLINE = [sys.executable, "-P", "-m", "fanline"]
ALLOWED_MEGABYTES = 150
DEADLINE_SECONDS = 900
FOREIGN_SECONDS = 60
FOREIGN_GROWTH = 1.25
"""Of the peak memory, from a tenth of the letters to all."""

# The bad deploy has two bugs. It demands a field that most orders lack, which kills those at once,
# and it divides by zero on the others, which are retried first.
# The handler's table has no key, so that a doubled effect would show.
APP = """
import os
import msgspec
from fanline import Consumer

BUG = "BUG" in os.environ
shop = Consumer("shop")

class Order(msgspec.Struct):
    price: int
    discount: int | None = msgspec.NODEFAULT if BUG else None

@shop.transactional("order.paid", data=Order)
async def record(events, db):
    ids = [event.event_id for event in events]
    prices = [event.data.price // (event.data.discount if BUG else 1) for event in events]
    insert = "INSERT INTO sales SELECT unnest(%s::text[]), unnest(%s::int[])"
    await db.execute(insert, [ids, prices])
"""
EMIT = """
    INSERT INTO fanline.outbox (event_type, payload)
    SELECT 'order.paid', CASE WHEN n <= %(events)s / 10
        THEN json_build_object('price', n, 'discount', 0) ELSE json_build_object('price', n) END
    FROM generate_series(1, %(events)s) n
"""
# Rows of about 1.3 kB in twenty groups, and an inbox of as many other events.
FILL = """
    WITH others AS (
        INSERT INTO fanline.inbox (consumer, event_id)
        SELECT 'shop', 'e' || lpad(n::text, 34, '0') || 'x' FROM generate_series(1, %(rows)s) n
    )
    INSERT INTO fanline.dead_letters (
        consumer, event_id, event_type, reason, error_type, error, place, attempts, traceback,
        history, body, data_from, data_bytes)
    SELECT 'shop', id, 'order.paid', 'exhausted', 'KeyError', 'no price for order ' || n || '.',
           'app.py:' || mod(n, 20) || ' in record', 7, repeat(md5(n::text), 15),
           jsonb_build_array(jsonb_build_object(
               'attempt', 1, 'at', now(), 'error', repeat(md5(id), 10))),
           convert_to('{"data":{"price":1},"event_type":"order.paid","event_id":"' || id || '"}',
                      'UTF8'), 9, 11
    FROM generate_series(1, %(rows)s) n, LATERAL (SELECT 'e' || lpad(n::text, 35, '0')) one (id)
"""


def require(what: str, found: object, expected: object) -> None:
    if found != expected:
        sys.exit(f"Wrong: {what} is {found}, not {expected}.")


@dataclass
class Bench:
    db: psycopg.Connection[Any]
    environment: dict[str, str]
    directory: Path
    peak_megabytes: float = 0
    last_seconds: float = 0
    last_megabytes: float = 0

    def prepare(self) -> None:
        app = self.directory / "shop.py"
        app.write_text(APP)
        self.environment |= {"FANLINE_APP": str(app), "FANLINE_RETRY_DELAYS": "100ms"}
        self.db.execute("CREATE TABLE sales (event_id text, price integer)")
        for command in (["migrate"], ["topology", "declare"]):
            subprocess.run(
                [*FANLINE, *command], env=self.environment, check=True, stdout=subprocess.DEVNULL
            )

    def dlq(self, *arguments: object, code: int = 0) -> Any:
        """Times one command from its start to its exit, and returns its JSON."""
        words = list(map(str, arguments))
        with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
            started = time.perf_counter()
            process = subprocess.Popen(
                [*FANLINE, "dlq", *words, "--json"],
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
            )
            # Unlike Popen.wait, it tells this one child's peak memory.
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode = os.waitstatus_to_exitcode(status)
            seconds, megabytes = time.perf_counter() - started, usage.ru_maxrss / 1024
            print(f"{seconds:7.1f} s {megabytes:4.0f} MB  dlq {' '.join(words):.70}", flush=True)
            output.seek(0)
            errors.seek(0)
            require(f"the exit code after {errors.read()[-500:]!r}", process.returncode, code)
            self.peak_megabytes = max(self.peak_megabytes, megabytes)
            self.last_seconds, self.last_megabytes = seconds, megabytes
            return json.loads(output.read() or "null")

    @contextmanager
    def running(self, *arguments: str, **environment: str) -> Iterator[None]:
        with (self.directory / f"{arguments[0]}.log").open("ab") as log:
            process = subprocess.Popen(
                [*FANLINE, *arguments], env=self.environment | environment, stdout=log, stderr=log
            )
        try:
            yield
        finally:
            process.terminate()
            process.wait()

    def until(self, query: str, expected: int) -> None:
        deadline = time.monotonic() + DEADLINE_SECONDS
        while (found := self.db.execute(query).fetchall()[0][0]) != expected:
            if time.monotonic() > deadline:
                require(query, found, expected)
            time.sleep(0.2)


def commands(bench: Bench, rows: int) -> None:
    bench.db.execute(FILL, {"rows": rows})
    bench.db.execute("VACUUM ANALYZE")
    dlq, part = bench.dlq, rows // 20
    require("a page", len(dlq("list", "--limit", 50)), 50)
    require("a deep page", len(dlq("list", "--limit", 50, "--before", 100)), 50)
    require("a search", len(dlq("list", "--error", "order 77.")), 1)
    require("the letter shown", dlq("show", rows // 2)["id"], rows // 2)
    groups = dlq("groups")
    require("the groups", [group["count"] for group in groups], [part] * 20)
    first, second, third = (("--group", group["group"]) for group in groups[:3])
    patch = '[{"op":"replace","path":"/data/price","value":2}]'
    require("edited", dlq("edit", *first, "--patch", patch)["edited"], part)
    require("replayable", dlq("replay", "--all", "--dry-run")["replayed"], rows)
    require("replayed", dlq("replay", *second, "--no-wait")["replayed"], part)
    require("discarded", dlq("discard", *third, "--yes")["discarded"], part)
    require("purged", dlq("purge", "--all", "--yes")["purged"], 2 * part)
    dlq("export", "-o", file := bench.directory / "letters.jsonl")
    with file.open("rb") as lines:
        require("exported", sum(1 for _ in lines), rows - 2 * part)


def bad_deploy(bench: Bench, events: int) -> None:
    still_open = "SELECT count(*) FROM fanline.dead_letters WHERE state = 'open'"
    with bench.running("relay"), bench.running("dlq", "archive"):
        with bench.running("consume", "shop", BUG="yes"):
            started = time.perf_counter()
            bench.db.execute(EMIT, {"events": events})
            bench.until(still_open, events)
            print(f"{time.perf_counter() - started:7.1f} s until {events:,} are dead and archived")
            require(
                "the groups",
                [(group["error_type"], group["count"]) for group in bench.dlq("groups")],
                [("InvalidData", events - events // 10), ("ZeroDivisionError", events // 10)],
            )
            halted = bench.dlq("replay", "--all", code=1)
            require("the first replay", (halted["outcome"], halted["replayed"]), ("halted", 5))
            bench.until(still_open, events)
        with bench.running("consume", "shop"):
            bench.until("SELECT count(*) FROM fanline.workers", 1)
            require("done after the fix", bench.dlq("replay", "--all")["done"], events)
            require("replayed again", bench.dlq("replay", "--all")["replayed"], 0)
    sales = "SELECT count(*), count(DISTINCT event_id), sum(price) FROM sales"
    exact = (events, events, events * (events + 1) // 2)
    require("the sales", bench.db.execute(sales).fetchone(), exact)
    sent = bench.db.execute("SELECT count(*) FROM fanline.event_log WHERE target = 'shop'")
    require("the replays published", sent.fetchone(), (events + halted["replayed"],))
    require("open letters", bench.db.execute(still_open).fetchone(), (0,))
    print(f"The replay halted after 5, and after the fix all {events:,} were applied once.")


def _celery_task(number: int) -> Message:
    task_id, arguments = str(uuid.uuid4()), [number, "x" * 300]
    headers = {"lang": "py", "task": f"shop.task{number % 4}", "id": task_id, "root_id": task_id}
    headers |= {"argsrepr": repr(arguments), "kwargsrepr": "{}", "origin": "gen1@shop"}
    properties = BasicProperties("application/json", "utf-8", headers, 2, correlation_id=task_id)
    return Message("", "celery", json.dumps([arguments, {}, {}]).encode(), properties=properties)


async def _let_tasks_expire(settings: Settings, tasks: int) -> None:
    """The broker dead-letters them, so their x-death is real."""
    onward = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "celery.dead"}
    async with connected(settings) as broker, Publisher(settings) as publisher:
        await broker.declare(Queue("celery.dead"))
        await broker.declare(Queue("celery", {**onward, "x-message-ttl": 0}))
        for start in range(0, tasks, 1000):
            batch = list(map(_celery_task, range(start, min(start + 1000, tasks))))
            require("all taken", all(await publisher.publish(batch)), True)
        async with asyncio.timeout(DEADLINE_SECONDS):
            while await broker.inspect("celery.dead") != (tasks, 0):
                await asyncio.sleep(0.2)


def foreign(bench: Bench, letters: int, settings: Settings) -> None:
    megabytes = []
    for size in (letters // 10, letters):
        bench.db.execute("TRUNCATE fanline.dead_letters")
        asyncio.run(_let_tasks_expire(settings, size))
        print(f"{size:,} foreign dead letters:")
        require(
            "archived", bench.dlq("archive", "--queue", "celery.dead", "--once")["archived"], size
        )
        seconds = bench.last_seconds
        megabytes.append(bench.last_megabytes)
        require("the groups", [group["count"] for group in bench.dlq("groups")], [size // 4] * 4)
    if seconds > FOREIGN_SECONDS or megabytes[1] > FOREIGN_GROWTH * megabytes[0]:
        sys.exit(f"Missed: {FOREIGN_SECONDS} s, in at most {FOREIGN_GROWTH} times the memory.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = {"commands": 1_000_000, "bad-deploy": 40_000, "foreign": 100_000}
    parser.add_argument("mode", nargs="?", choices=list(sizes), default="commands")
    parser.add_argument("--quick", action="store_true", help="a twentieth of the letters")
    given = parser.parse_args()
    size = sizes[given.mode] // (20 if given.quick else 1)
    with tempfile.TemporaryDirectory() as directory, Embedded.throwaway() as servers:
        settings = on_embedded(Settings.model_construct(), servers)
        with psycopg.connect(settings.database_url, autocommit=True) as db:
            bench = Bench(db, os.environ | as_environment(settings), Path(directory))
            bench.prepare()
            if given.mode == "foreign":
                foreign(bench, size, settings)
            else:
                (commands if given.mode == "commands" else bad_deploy)(bench, size)
    if bench.peak_megabytes > ALLOWED_MEGABYTES:
        sys.exit(f"A command took more than {ALLOWED_MEGABYTES} MB.")


if __name__ == "__main__":
    main()
