"""The bytes that the servers have written, and those that they keep."""

from collections import Counter

import psutil
import redis

from benchmarks.compare.run import Run

_WAL = "SELECT (pg_current_wal_insert_lsn() - '0/0')::bigint"
# A row leaves these two queues when it is done, and a vacuum gives its room back.
_STORED = """
    SELECT sum(pg_total_relation_size(relid))::bigint FROM pg_stat_user_tables
    WHERE relname NOT IN ('outbox', 'pgqueuer')
"""
KINDS = ("written to the WAL", "written by RabbitMQ", "kept in tables", "kept in Redis")


async def bytes_so_far(run: Run) -> Counter[str]:
    broker = psutil.Process(run.servers.rabbitmq.pid).io_counters().write_bytes
    with redis.Redis.from_url(run.settings.redis_url) as client:
        in_redis = client.info("memory")["used_memory"]
    figures = (await run.value(_WAL), broker, await run.value(_STORED), in_redis)
    return Counter(dict(zip(KINDS, figures, strict=True)))
