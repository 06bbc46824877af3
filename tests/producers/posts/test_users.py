import asyncio

import psycopg
import pytest


async def test_settings_change_one_at_a_time_and_verified_means_vip(api, feeds):
    assert (await api.put("/users/1", json={"verified": True})).json()["push"] is True
    user = (await api.put("/users/1", json={"push": False})).json()
    assert user == {"id": "1", "verified": True, "push": False}
    await feeds.call("delete_post", await feeds.post(1))
    assert [event.vip for event in await feeds.take()] == [True, True]


async def test_only_a_change_emits_an_event(api, feeds):
    for method in ("PUT", "PUT", "DELETE", "DELETE"):
        assert (await api.request(method, "/users/0/following/1")).status_code == 204
    types = [event.event_type for event in await feeds.take()]
    assert types == ["follow.created", "follow.deleted"]


async def test_a_block_ends_and_refuses_follows_both_ways(api, feeds):
    paths = ("/users/1/following/2", "/users/2/following/1")
    for path in paths:
        await api.put(path)
    await api.put("/users/1/blocks/2")
    assert await feeds.rows("SELECT 1 FROM fanline.follows") == []
    assert [(await api.put(path)).status_code for path in paths] == [409, 409]
    await api.delete("/users/1/blocks/2")
    assert [(await api.put(path)).status_code for path in paths] == [204, 204]


async def test_nobody_relates_to_themselves(api):
    for relation in ("following", "blocks", "mutes"):
        assert (await api.put(f"/users/1/{relation}/1")).status_code == 422


async def test_an_erasure_leaves_only_the_tombstone_whatever_is_replayed(api, feeds):
    user, device = 4242, {"provider": "fcm", "address": "a" * 40}
    for path in ("following/1", "blocks/2", "mutes/3"):
        await api.put(f"/users/{user}/{path}")
    for path in ("1/following", "3/blocks", "2/mutes"):
        await api.put(f"/users/{path}/{user}")
    assert (await api.post(f"/users/{user}/devices", json=device)).status_code == 201
    await feeds.post(user, idempotency_key="k")
    kept = await feeds.post(1)
    history = await feeds.take()
    await feeds.handle(history)

    assert [(await api.delete(f"/users/{user}")).status_code for _ in range(2)] == [204, 204]
    await feeds.drain()
    assert await feeds.counts(1) == (1, 0, 1, 1, 0)
    await feeds.handle(history)

    holders = [
        table
        for table, column in await feeds.rows(
            """SELECT table_name, column_name FROM information_schema.columns
               WHERE table_schema = 'fanline' AND data_type = 'bigint'"""
        )
        if await feeds.rows(f'SELECT 1 FROM fanline.{table} WHERE "{column}" = {user}')
    ]
    assert holders == ["users"]
    assert await feeds.stored() == {(1, kept)}
    for response in (
        await api.post("/posts", json={"author_id": user, "body": "back"}),
        await api.post(f"/users/{user}/devices", json=device),
        await api.put(f"/users/{user}", json={}),
        await api.put(f"/users/{user}/following/1"),
        await api.put(f"/users/1/mutes/{user}"),
    ):
        assert response.status_code == 410


async def test_an_erasure_takes_a_write_that_was_under_way_with_it(feeds, other):
    async with feeds.db.transaction():
        await feeds.post(1)
        erasing = asyncio.create_task(other.call("erase_user", 1))
        await feeds.until_another_waits()
    await erasing
    assert await feeds.rows("SELECT 1 FROM fanline.posts") == []


async def test_a_write_that_waited_for_an_erasure_is_refused(feeds, other):
    async with feeds.db.transaction():
        await feeds.call("erase_user", 1)
        following = asyncio.create_task(other.call("follow", 2, 1))
        await feeds.until_another_waits()
    with pytest.raises(psycopg.DatabaseError, match="User 1 was erased"):
        await following


@pytest.mark.parametrize("has_row", [True, False])
async def test_an_older_snapshot_cannot_write_for_an_erased_user(feeds, other, has_row):
    if has_row:
        await feeds.call("set_user", 1)
    async with feeds.db.transaction(force_rollback=True):
        await feeds.rows("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        await feeds.rows("SELECT 1")
        await other.call("erase_user", 1)
        with pytest.raises(psycopg.errors.SerializationFailure):
            await feeds.post(1)
