"""`python -m benchmarks.compare.peers.on_pgqueuer install`, or with a worker's batch size."""

import sys
from datetime import timedelta

import asyncpg  # type: ignore[import-untyped, unused-ignore]
import msgspec
import uvloop
from pgqueuer import AsyncpgDriver, Job, Queries, QueueManager

from benchmarks.compare.peers.gatherer import Gatherer
from benchmarks.compare.peers.job import DATABASE_URL

_SESSION = {
    # A plan made for an empty queue would not suit a backlog.
    "plan_cache_mode": "force_custom_plan",
    # If one of its own commits is lost, the job only runs again. The effect's commit waits.
    "synchronous_commit": "off",
}


async def main(role: str) -> None:
    queries = Queries(AsyncpgDriver(await asyncpg.connect(DATABASE_URL, server_settings=_SESSION)))
    if role == "install":
        await queries.install()
        return
    manager, gatherer = QueueManager(queries), Gatherer()

    @manager.entrypoint("counted")
    async def count(job: Job) -> None:
        await gatherer.count(str(job.id), msgspec.json.decode(job.payload or b"")["n"])

    await manager.run(batch_size=int(role), log_aggregation_interval=timedelta(0))


if __name__ == "__main__":
    uvloop.run(main(sys.argv[1]))
