"""Whether Redis is recent enough, and keeps the leases that it is given."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from fanline import Consumer
from fanline.maintenance.doctor.finding import Finding, Findings, failed, ok, supported, warning
from fanline.settings import Settings
from fanline.worker.redis_keys import Leases
from fanline.worker.redis_link import FAILURES, RedisLink

OLDEST = "7"
_NEARLY_FULL = 0.9


async def check_redis(settings: Settings, app: Collection[Consumer]) -> Findings:
    if not settings.has_redis:
        yield _without_redis(app)
        return
    async with RedisLink(settings) as link:
        # As each worker will: a cluster or an access rule may treat one name unlike another.
        for name in [each.name for each in app] or ["doctor"]:
            await Leases.connect(settings, link, name)
        yield ok("redis", "It gives leases.")
        try:
            for finding in judge_info(await (await link.client()).info()):
                yield finding
        except FAILURES as error:
            remedy = "Check the version and maxmemory-policy by hand."
            yield warning("redis.version", f"INFO is refused: {error}. {remedy}")


def judge_info(info: Mapping[str, Any]) -> Iterator[Finding]:
    yield supported("redis.version", str(info.get("redis_version")), OLDEST)
    policy, limit = info.get("maxmemory_policy"), info.get("maxmemory")
    # A lease is renewed every second, so it is the last key that an LRU policy would take.
    if limit and policy not in ("noeviction", "volatile-lru", "allkeys-lru"):
        harm = "can evict a lease, and an external handler then runs twice"
        yield warning(
            "redis.eviction", f"maxmemory-policy {policy} {harm}. Set it to volatile-lru."
        )
    elif limit and policy == "noeviction" and info["used_memory"] > limit * _NEARLY_FULL:
        detail = "It is nearly full, and external handlers wait when it is. Raise maxmemory."
        yield warning("redis.eviction", detail)
    else:
        yield ok("redis.eviction", policy if limit else "It has no memory limit.")


def _without_redis(app: Collection[Consumer]) -> Finding:
    needy = [each.name for each in app if not all(h.transactional for h in each.handlers.values())]
    if not needy:
        return ok("redis", "There is none, and no handler needs it.")
    detail = f"External handlers need it: those of {', '.join(needy)}. Set FANLINE_REDIS_URL."
    return failed("redis", detail)
