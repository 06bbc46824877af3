"""A lease lasts as long as its worker holds it, and no longer."""

import threading

import pytest

from fanline.lifecycle import in_background
from fanline.worker import redis_keys
from fanline.worker.redis_link import RedisLink
from tests.support.waiting import eventually


@pytest.fixture
async def link(pipeline):
    async with RedisLink(pipeline.settings) as link:
        yield link


@pytest.fixture
async def leases(pipeline, link, monkeypatch):
    monkeypatch.setattr(redis_keys, "_RENEW_SECONDS", 0.02)
    leases = await redis_keys.Leases.connect(pipeline.settings, link, "shop")
    async with in_background(leases.keep_renewed()):
        yield leases


async def test_a_renewal_does_not_bring_back_a_released_lease(leases, link, monkeypatch):
    run, renewing, released = RedisLink.run, [], threading.Event()

    async def run_late(self, script, kind, consumer, ids, *arguments):
        if self is not link:
            renewing.append(ids)
            released.wait(30)
        return await run(self, script, kind, consumer, ids, *arguments)

    monkeypatch.setattr(RedisLink, "run", run_late)
    await leases.acquire(["retried"])
    await eventually(lambda: renewing, [["retried"]])
    await leases.release(["retried"])
    await leases.acquire(["next"])
    released.set()
    await eventually(lambda: ["next"] in renewing)
    assert await leases.acquire(["retried"]) == {"retried"}


async def test_a_lease_that_redis_has_lost_is_taken_again(leases, link):
    await leases.acquire(["running"])
    redis, [key] = await link.client(), await link.keys("lease", "shop", ["running"])
    assert await redis.delete(key) == 1
    await eventually(lambda: redis.exists(key))
