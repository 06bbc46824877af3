"""Whether Redis is recent enough, and keeps the leases that it is given."""

from collections.abc import AsyncIterator, Collection, Iterator, Mapping
from typing import Any

import redis

from fanline import Consumer, tls
from fanline.maintenance.doctor.finding import Finding, supported
from fanline.settings import Settings
from fanline.worker.redis_keys import redis_client

OLDEST = "7"
_NEARLY_FULL = 0.9


async def check_redis(settings: Settings, app: Collection[Consumer]) -> AsyncIterator[Finding]:
    try:
        async with redis_client(settings) as client:
            if client is None:
                yield _without_redis(app)
                return
            await client.ping()
            yield Finding("redis", "ok", "It answers.")
            try:
                info = await client.info()
            except redis.ResponseError as error:
                detail = (
                    f"INFO is refused: {error}. Check the version and maxmemory-policy by hand."
                )
                yield Finding.of("redis.version", "warning", detail)
                return
    except (redis.RedisError, ValueError, TypeError) as error:  # The last two: a wrong URL option.
        yield Finding.of(
            "redis",
            "failed",
            f"Cannot reach Redis: {str(error).rstrip('.')}. "
            + tls.remedy(error, "FANLINE_REDIS_URL"),
        )
        return
    for finding in judge_info(info):
        yield finding


def judge_info(info: Mapping[str, Any]) -> Iterator[Finding]:
    yield supported("redis.version", str(info.get("redis_version")), OLDEST)
    if info.get("role") == "slave":
        detail = "It is a replica. Point FANLINE_REDIS_URL at the primary."
        yield Finding("redis.writable", "failed", detail)
    policy, limit = info.get("maxmemory_policy"), info.get("maxmemory")
    # A lease is renewed every second, so it is the last key that an LRU policy would take.
    if limit and policy not in ("noeviction", "volatile-lru", "allkeys-lru"):
        yield Finding.of(
            "redis.eviction",
            "warning",
            f"maxmemory-policy {policy} can evict a lease, and an external handler then runs "
            "twice. Set it to volatile-lru.",
        )
    elif limit and policy == "noeviction" and info["used_memory"] > limit * _NEARLY_FULL:
        detail = "It is nearly full, and external handlers wait when it is. Raise maxmemory."
        yield Finding("redis.eviction", "warning", detail)
    else:
        yield Finding.of("redis.eviction", "ok", policy if limit else "It has no memory limit.")


def _without_redis(app: Collection[Consumer]) -> Finding:
    needy = [
        consumer.name
        for consumer in app
        if not all(handler.transactional for handler in consumer.handlers.values())
    ]
    if not needy:
        return Finding("redis", "ok", "There is none, and no handler needs it.")
    detail = f"External handlers need it: those of {', '.join(needy)}. Set FANLINE_REDIS_URL."
    return Finding("redis", "failed", detail)
