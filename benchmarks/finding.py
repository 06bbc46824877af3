"""Searches and traces with 10 million events in the log, and a tenth as many in the outbox.

Run it as `python -m benchmarks.finding [--events N]`. It starts servers of its own, and exits
non-zero if a result is wrong, or if a search by id or key takes 100 ms in the median.
"""

import argparse
import os
import random
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import httpx
import psycopg

from benchmarks.dead_letters import Bench, require
from fanline.embedded import Embedded
from fanline.processes.environment import as_environment, on_embedded
from fanline.settings import Settings

ALLOWED_MS = 100
CALLS = 50
EVENTS_OF_A_KEY = 5
FILL_ROWS = 500_000
DAYS = 13

# Event n has the UUIDv7 of its time, and shares its key with its neighbours.
EVENTS = f"""
    SELECT n, at, 'order:' || n / {EVENTS_OF_A_KEY} AS key,
           (lpad(to_hex(floor(extract(epoch FROM at) * 1000)::bigint), 12, '0') || '7'
            || left(md5(n::text), 3) || '8' || right(md5(n::text), 15))::uuid::text AS event_id,
           json_build_object('order', n, 'customer', json_build_object(
               'email', 'user' || n || '@example.com'), 'note', md5(n::text)) AS payload
    FROM generate_series(%(first)s::bigint, %(last)s) n,
         LATERAL (SELECT %(start)s::timestamptz + n * %(gap)s * interval '1 second') one (at)
"""
FILL_LOG = f"""
    WITH events AS MATERIALIZED ({EVENTS}), done AS (
        INSERT INTO fanline.inbox (consumer, event_id, event_type, done_at)
        SELECT 'shop', event_id, 'order.paid', at + '10 ms' FROM events)
    INSERT INTO fanline.event_log
        (id, published_at, occurred_at, bytes, vip, event_id, event_type, payload, key, seq)
    SELECT n, at, at, length(payload::text), false, event_id, 'order.paid', payload, key, n
    FROM events
"""
FILL_OUTBOX = f"""
    INSERT INTO fanline.outbox (available_at, occurred_at, event_id, event_type, payload, key, seq)
    SELECT at, at, event_id, 'order.paid', payload, key, n FROM ({EVENTS}) events
"""


def fill(db: psycopg.Connection[Any], logged: int, unsent: int) -> Callable[[int], str]:
    """Returns what gives the id of the event with a number."""
    [(start,)] = db.execute(f"SELECT now() - interval '{DAYS} days'")
    times = {"start": start, "gap": DAYS * 86_400 / (logged + unsent)}
    db.execute("UPDATE fanline.subscriptions SET since = %s", [start])
    began = time.monotonic()
    for statement, low, high in ((FILL_LOG, 0, logged), (FILL_OUTBOX, logged, logged + unsent)):
        for first in range(low, high, FILL_ROWS):
            end = min(first + FILL_ROWS, high)
            db.execute(statement, times | {"first": first, "last": end - 1})
            print(f"{time.monotonic() - began:7.1f} s  filled {end:,}", flush=True)
    db.execute("VACUUM ANALYZE")
    query = f"SELECT event_id FROM ({EVENTS}) events"
    return lambda n: str(db.execute(query, times | {"first": n, "last": n}).fetchall()[0][0])


def search(api: httpx.Client, **parameters: Any) -> list[str]:
    """To its end."""
    found, cursor = list[str](), dict[str, str]()
    while True:
        page = api.get("/retry/events", params=parameters | cursor).raise_for_status().json()
        found += [event["event_id"] for event in page["events"]]
        if not page["cursor"]:
            return found
        cursor = {"cursor": page["cursor"]}


def measure(api: httpx.Client, id_of: Callable[[int], str], logged: int, unsent: int) -> float:
    """Returns the slowest median of a search by id or key, in milliseconds."""

    def timed(label: str, numbers: list[int], call: Callable[[int, str], bool]) -> float:
        times = []
        for n in numbers:
            event_id, began = id_of(n), time.perf_counter()
            require(f"{label} for event {n}", call(n, event_id), True)
            times.append((time.perf_counter() - began) * 1000)
        median = statistics.median(times)
        print(f"{median:9.1f} ms median {max(times):9.1f} ms at most  {label}", flush=True)
        return median

    def by_id(_: int, event_id: str) -> bool:
        return search(api, id=event_id) == [event_id]

    def by_key(n: int, event_id: str) -> bool:
        found = search(api, key=f"order:{n // EVENTS_OF_A_KEY}")
        return event_id in found and len(found) == EVENTS_OF_A_KEY

    def traced(_: int, event_id: str) -> bool:
        answer = api.get("/retry/trace", params={"event_id": event_id})
        return bool(answer.json()["event_id"] == event_id)

    def key_traced(n: int, _: str) -> bool:
        answer = api.get("/retry/trace/key", params={"key": f"order:{n // EVENTS_OF_A_KEY}"})
        return len(answer.json()["events"]) == EVENTS_OF_A_KEY

    def by_field(n: int, event_id: str, **bound: str) -> bool:
        return search(api, where=f"customer.email=user{n}@example.com", **bound) == [event_id]

    nothing = "/retry/dead-letters/history"
    timed("a call that reads an empty table", [0] * CALLS, lambda *_: api.get(nothing).is_success)
    medians = []
    for place, numbers in (("log", range(logged)), ("outbox", range(logged, logged + unsent))):
        some = random.choices(numbers, k=CALLS)
        medians.append(timed(f"search by id, in the {place}", some, by_id))
        medians.append(timed(f"search by key, in the {place}", some, by_key))
        timed(f"trace, in the {place}", some[:10], traced)
        timed(f"trace of a key, in the {place}", some[:10], key_traced)
    timed("search for an id that no event has", [0], lambda *_: not search(api, id="none"))
    timed("search by field, last 2 days", [logged - 1], lambda *e: by_field(*e, since="2d"))
    timed("search by field, all", [1], by_field)
    timed("search by a short number", [7], lambda _, id_: search(api, where="order=7") == [id_])

    def erased(n: int, _: str) -> bool:
        answer = api.post("/retry/events/erase", json={"key": f"order:{n // EVENTS_OF_A_KEY}"})
        return bool(answer.json()["events"] == EVENTS_OF_A_KEY)

    timed("erasure by key", [logged // 2], erased)
    return max(medians)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=10_000_000, help="in the log")
    logged = max(parser.parse_args().events // 50, 1) * 50
    with tempfile.TemporaryDirectory() as directory, Embedded.throwaway() as servers:
        settings = on_embedded(Settings.model_construct(), servers)
        with psycopg.connect(settings.database_url, autocommit=True) as db:
            bench = Bench(db, os.environ | as_environment(settings), Path(directory))
            bench.prepare()
            id_of = fill(db, logged, logged // 10)
            with bench.running("serve", "--port", "0"):
                url = address_in(Path(directory, "serve.log"))
                with httpx.Client(base_url=url, timeout=900, trust_env=False) as api:
                    slowest = measure(api, id_of, logged, logged // 10)
    if slowest >= ALLOWED_MS:
        sys.exit(f"A search by id or key took {slowest:.0f} ms, above {ALLOWED_MS}.")


def address_in(log: Path) -> str:
    deadline = time.monotonic() + 60
    while not (found := re.search(r"http://127\.0\.0\.1:\d+", log.read_text())):
        if time.monotonic() > deadline:
            sys.exit(f"`fanline serve` did not start: {log.read_text()[-500:]}")
        time.sleep(0.1)
    return found[0]


if __name__ == "__main__":
    main()
