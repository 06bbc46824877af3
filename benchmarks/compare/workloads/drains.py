"""`light`, `retry` and `external`: one consumer drains a queue that its relay has filled."""

import json

from benchmarks.compare.measured import Measured, per_thousand
from benchmarks.compare.run import Disqualified, Run

WEBHOOK_SECONDS = 0.02
_WARM_UP_SHARE = 0.1
_LATEST_START = 0.6

FILL = """
    INSERT INTO fanline.outbox (event_type, payload)
    SELECT %s, json_build_object('n', n) FROM generate_series(1, %s) n
"""
_RELAYED = "SELECT {events} - count(*) FROM fanline.outbox"
COUNTED = "SELECT sum(events) FROM counters"
_RECORDED = "SELECT count(*) FROM fanline.inbox"
_AT_THIS_MOMENT = "SELECT ({})::bigint, extract(epoch FROM statement_timestamp())::float"
_NOT_FAILED = "SELECT events FROM counters WHERE key = 37"
WRONG_COUNTERS = """
    SELECT count(*) FROM (
        SELECT n %% 100, count(*), sum(n) FROM generate_series(1, %s) n GROUP BY 1
        EXCEPT TABLE counters) wrong
"""
LAST_COMMIT = "SELECT extract(epoch FROM max(pg_xact_commit_timestamp(xmin)))::float FROM {table}"


async def counted(run: Run, events: int, *, is_filled: bool = False) -> Measured:
    if not is_filled:
        await run.db.execute(FILL, ["counted", events])
    measured = await _drain(run, events, COUNTED, "counters")
    await run.require_none("counters are wrong", WRONG_COUNTERS, events)
    return measured


async def called(run: Run, events: int) -> Measured:
    run.webhook.seconds = WEBHOOK_SECONDS
    await run.db.execute(FILL, ["called", events])
    measured = await _drain(run, events, _RECORDED, "fanline.inbox")
    numbers = sorted(json.loads(request.body)["n"] for request in run.webhook.requests)
    if numbers != list(range(1, events + 1)):
        raise Disqualified(f"{len(numbers):,} calls are not one for each of {events:,} events")
    return measured


async def _drain(run: Run, events: int, done: str, table: str) -> Measured:
    """Timed from the first tenth, when every process has started, to the last commit."""
    await run.start_relay()
    await run.wake_relay(run.db)
    await run.until("Relayed events", _RELAYED.format(events=events), events, every=0.3)
    await run.db.execute("VACUUM fanline.outbox")
    run.start_workers()
    await run.until("Events", done, round(events * _WARM_UP_SHARE), every=0.02)
    if run.job == "retry":  # A second has not passed yet, or else they wait behind the others.
        await run.require_none("events were counted that had to fail first", _NOT_FAILED)
    cpu = run.cpu_seconds()
    [(before, began)] = await (await run.db.execute(_AT_THIS_MOMENT.format(done))).fetchall()
    if before > events * _LATEST_START:
        raise Disqualified(f"{events:,} events are too few to time. Raise --size.")
    await run.until("Events", done, events, every=0.2)
    cpu = run.cpu_seconds() - cpu
    seconds = await run.value(LAST_COMMIT.format(table=table)) - began
    return Measured({run.job: (events - before) / seconds}, per_thousand(cpu, events - before))
