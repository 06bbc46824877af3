from fanline.worker import redis_keys
from fanline.worker.redis_link import RedisLink


async def test_keys_that_redis_is_too_slow_for_are_dropped(pipeline, monkeypatch):
    monkeypatch.setattr(redis_keys, "_MOST_UNWRITTEN", 2)
    async with RedisLink(pipeline.settings) as client:
        keys = redis_keys.ProcessedKeys(client, "shop", lambda: "inbox")
        keys.remember({"t": ["a", "b"]})
        keys.remember({"t": ["c"]})
        await keys.write()
        keys.remember({"t": ["d"]})
        await keys.write()
        assert await keys.known("t", ["a", "b", "c", "d"]) == {"a", "b", "d"}
        assert await keys.known("other", ["a"]) == set()
