"""From a commit to its effect, relays included: within one service, and from one to another.

Between services the events are committed in a second database, which only the relay reads.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from statistics import median

from benchmarks.compare.footprint import bytes_so_far
from benchmarks.compare.measured import Measured, per_thousand
from benchmarks.compare.run import Run
from benchmarks.compare.workloads.drains import COUNTED, LAST_COMMIT, WRONG_COUNTERS
from fanline import emit_async
from fanline.amqp.connection import connected
from fanline.amqp.entities import Binding, Queue
from fanline.lifecycle import task_group
from fanline.postgres import database
from fanline.postgres.queries import fetch

EVENTS_PER_SECOND = 100
_WARM_UP = 500
_IDLE_SECONDS = 20
_WORKERS = "SELECT count(*) FROM fanline.workers"
_COMMITS = """
    SELECT split_part(event_id, ' ', 1), extract(epoch FROM pg_xact_commit_timestamp(xmin))::float
    FROM {}
"""


@asynccontextmanager
async def _flowing(run: Run) -> AsyncIterator[database.Connection]:
    """Yields the writers' connection, once some events have come through."""
    async with database.connection(run.source) as db:
        await run.start_relay()
        run.start_workers()
        async with db.transaction():
            await run.contender.enqueue(db, "counted", [{"n": n} for n in range(1, _WARM_UP + 1)])
        await run.until("Events", COUNTED, _WARM_UP)
        await run.until_quiet()
        yield db


async def throughput(run: Run, events: int) -> Measured:
    """Timed from the commit of all the events to the last commit of the consumer."""
    async with _flowing(run) as db:
        if run.job == "bystanders":
            await run.until("Workers", _WORKERS, len(run.commands.workers))
        receipts = await _Receipts.counted(run)
        footprint = await bytes_so_far(run)
        async with db.transaction():
            numbers = range(_WARM_UP + 1, _WARM_UP + events + 1)
            await run.contender.enqueue(db, "counted", [{"n": n} for n in numbers])
            cpu = run.cpu_seconds()
        began = time.time()
        await run.wake_relay(db)
        await run.until("Events", COUNTED, _WARM_UP + events, every=0.2)
    cpu = run.cpu_seconds() - cpu
    seconds = await run.value(LAST_COMMIT.format(table="counters")) - began
    await run.require_none("counters are wrong", WRONG_COUNTERS, _WARM_UP + events)
    figures = {"between_services" if run.job == "between" else run.job: events / seconds}
    if receipts:
        figures["receipts"] = 100 * await receipts.take() / events
    each = {kind: grown / events for kind, grown in (await bytes_so_far(run) - footprint).items()}
    return Measured(figures, per_thousand(cpu, events), bytes_each=each)


async def latency(run: Run, events: int) -> Measured:
    """A plain `emit` at each event's time, whatever has become of the earlier ones."""
    async with _flowing(run) as db:
        await db.execute("CREATE TABLE emitted (event_id text)")
        receipts = await _Receipts.counted(run)
        async with database.pool(run.source, size=8) as pool, task_group() as writing:

            async def write(n: int) -> None:
                async with pool.connection() as own, own.transaction():
                    event_id = await emit_async(own, "counted", {"n": _WARM_UP + n})
                    await own.execute("INSERT INTO emitted VALUES (%s)", [event_id])

            began = time.monotonic()
            for n in range(1, events + 1):
                await asyncio.sleep(began + n / EVENTS_PER_SECOND - time.monotonic())
                writing.create_task(write(n))
        await run.until("Events", COUNTED, _WARM_UP + events)
        emitted = dict(await fetch(db, _COMMITS.format("emitted")))
    await run.require_none("counters are wrong", WRONG_COUNTERS, _WARM_UP + events)
    done = dict(await fetch(run.db, _COMMITS.format("fanline.inbox")))
    milliseconds = median(1000 * (done[event_id] - at) for event_id, at in emitted.items())
    figures = {"between_p50" if run.job == "between" else "end_to_end_p50": milliseconds}
    if receipts:
        figures["receipts_slow"] = 100 * await receipts.take() / events
        await asyncio.sleep(_IDLE_SECONDS)
        figures["receipts_idle"] = await receipts.take() / _IDLE_SECONDS
    return Measured(figures)


class _Receipts:
    """Counts them with a queue of its own, which gets a copy of each."""

    def __init__(self, run: Run) -> None:
        self._settings = run.settings

    @classmethod
    async def counted(cls, run: Run) -> "_Receipts | None":
        if (run.contender.name, run.job) != ("fanline", "between"):
            return None
        async with connected(run.settings) as broker:
            await broker.declare(Queue("receipts"))
            await broker.bind(Binding("billing.posts.to.shop", "receipts", key="receipt"))
        return cls(run)

    async def take(self) -> int:
        async with connected(self._settings) as broker:
            return int((await broker.call("queue_purge", "receipts")).message_count)
