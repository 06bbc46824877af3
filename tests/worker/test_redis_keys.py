from fanline.worker import redis_keys
from fanline.worker.redis_link import RedisLink


async def test_keys_beyond_the_rate_are_dropped(pipeline, monkeypatch):
    monkeypatch.setattr(redis_keys, "_KEYS_IN_A_BURST", 2)
    monkeypatch.setattr(redis_keys, "_KEYS_PER_SECOND", 0)
    async with RedisLink(pipeline.settings) as client:
        keys = redis_keys.ProcessedKeys(client, "shop", lambda: "inbox")
        keys.remember({"t": ["a", "b"]})
        keys.remember({"t": ["c"]})
        await keys.write()
        monkeypatch.setattr(redis_keys, "_KEYS_PER_SECOND", 1e9)
        keys.remember({"t": ["d"]})
        await keys.write()
        assert await keys.known("t", ["a", "b", "c", "d"]) == {"a", "b", "d"}
        assert await keys.known("other", ["a"]) == set()
