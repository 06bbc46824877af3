"""`python -m benchmarks.compare.peers.on_dbos install`, or with a worker's concurrency."""

import asyncio
import os
import sys

import uvloop
from dbos import DBOS, DBOSConfig, run_dbos_database_migrations

from benchmarks.compare.peers.gatherer import Gatherer
from benchmarks.compare.peers.job import DATABASE_URL

_POLL_SECONDS = 0.05
# If one of its own commits is lost, the workflow only runs again. The effect's commit waits.
_ENGINE = {"pool_pre_ping": False, "connect_args": {"options": "-c synchronous_commit=off"}}
_gatherer = Gatherer()


@DBOS.workflow(name="count")
async def count(data: dict[str, int]) -> None:
    """The inbox row makes a repeat harmless, so it needs no step and no checkpoint."""
    await _gatherer.count(str(DBOS.workflow_id), data["n"])


async def work(concurrency: int) -> None:
    # Without a key for its Conductor or an endpoint for traces, it connects only to PostgreSQL.
    config: DBOSConfig = {
        "name": "bench",
        "system_database_url": DATABASE_URL,
        "application_version": "1",
        "executor_id": str(os.getpid()),
        "enable_otlp": False,
        "run_migrations": False,
        "log_level": "WARNING",
        "max_executor_threads": 2,
        "db_engine_kwargs": _ENGINE,
    }
    DBOS(config=config)
    DBOS.launch()
    await DBOS.register_queue_async(
        "counted", worker_concurrency=concurrency, polling_interval_sec=_POLL_SECONDS
    )
    await asyncio.Event().wait()


if __name__ == "__main__":
    if sys.argv[1] == "install":
        run_dbos_database_migrations(DATABASE_URL)
    else:
        uvloop.run(work(int(sys.argv[1])))
