import asyncio
import json

import pytest

from fanline.consumers.timeline import timeline
from fanline.consumers.timeline.trim import trim_step
from tests.support.feeds import Sent


async def test_a_post_is_stored_for_its_author_and_followers_once(feeds):
    await feeds.audience(1, [0, 2])
    post = await feeds.post(1)
    sent = await feeds.take()
    await feeds.handle([*sent, Sent.of("post.created", post_id=post)], [timeline])
    await feeds.handle(sent, [timeline])
    assert await feeds.stored() == {(0, post), (1, post), (2, post)}


async def test_a_large_audience_goes_in_chunks_that_keep_their_lane_and_id(feeds):
    await feeds.configure(chunk_followers=10)
    await feeds.call("set_user", 100, True)
    await feeds.audience(100, range(25))
    await feeds.post(100)
    sent, sizes = await feeds.take(), []
    while sent:
        await feeds.handle(sent + sent, [timeline])
        await feeds.handle(sent, [timeline])
        sizes.append(len(await feeds.stored()))
        sent = await feeds.take()
        assert len({event.event_id for event in sent}) <= 1
        assert all(event.vip and event.target == "timeline" for event in sent)
        sent = sent[:1]
    assert sizes == [1, 11, 21, 26]


async def test_a_batch_of_middling_audiences_is_bounded_and_does_the_small_ones_first(feeds):
    await feeds.configure(chunk_followers=10)
    await feeds.audience(100, range(10))
    await feeds.audience(101, [50])
    for _ in range(8):
        await feeds.post(100)
    small = await feeds.post(101)
    await feeds.handle(await feeds.take())
    assert (50, small) in await feeds.stored()
    assert len(await feeds.stored()) == 9 + 1 + 4 * 10
    await feeds.drain()
    assert len(await feeds.stored()) == 9 + 1 + 8 * 10


async def test_an_audience_that_an_import_has_not_counted_yet_goes_in_chunks(feeds):
    await feeds.configure(chunk_followers=10)
    await feeds.rows("""
        SELECT fanline.import_follows(array_agg(n), array_agg(100::bigint), array_agg(now()), true)
        FROM generate_series(1::bigint, 25) n""")
    await feeds.post(100)
    await feeds.handle(await feeds.take())
    assert len(await feeds.stored()) == 1
    await feeds.drain()
    assert len(await feeds.stored()) == 26


async def test_nothing_vanishes_when_an_author_crosses_the_threshold_either_way(feeds):
    await feeds.configure(celebrity_followers=2)
    await feeds.call("follow", 1, 9)
    before = await feeds.post(9)
    await feeds.call("follow", 2, 9)
    famous = await feeds.post(9)
    assert famous in await feeds.timeline(1)  # With no event handled.
    await feeds.call("unfollow", 2, 9)
    after = await feeds.post(9)
    await feeds.drain()
    assert {post for _, post in await feeds.stored()} == {before, after}
    assert await feeds.timeline(1, 1) == await feeds.timeline(9) == [after, famous, before]
    assert await feeds.timeline(2) == []


@pytest.mark.parametrize("order", [1, -1])
async def test_a_post_deleted_midway_through_its_fan_out_ends_in_no_timeline(feeds, order):
    await feeds.configure(chunk_followers=300)
    await feeds.audience(0, range(1, 1001))
    post = await feeds.post(0)
    for _ in range(3):
        await feeds.handle(await feeds.take())
    assert len(await feeds.stored()) == 601
    await feeds.call("delete_post", post)
    assert await feeds.timeline(1) == []
    await feeds.handle((await feeds.take())[::order])
    await feeds.drain()
    assert await feeds.stored() == set()


async def test_a_create_that_comes_after_its_delete_stores_nothing(feeds):
    await feeds.audience(0, range(1, 1001))
    post = await feeds.post(0)
    late = await feeds.take()
    await feeds.call("delete_post", post)
    await feeds.drain()
    await feeds.handle(late)
    assert await feeds.stored() == set()


@pytest.mark.parametrize("removal", ["delete_post", "erase_user"])
async def test_a_purge_waits_for_a_fan_out_that_has_not_committed(feeds, other, removal):
    await feeds.audience(1, [2, 3])
    assert await feeds.post(1) == 1
    sent = await feeds.take()
    async with feeds.db.transaction():
        await feeds.handle(sent, [timeline])
        await other.call(removal, 1)
        purge = asyncio.create_task(other.drain())
        await feeds.until_another_waits()
    await purge
    assert await feeds.stored() == set()


async def test_a_follow_renewed_during_its_purge_keeps_its_posts(feeds, other):
    await feeds.call("follow", 2, 1)
    post = await feeds.post(1)
    await feeds.drain()
    await feeds.call("unfollow", 2, 1)
    sent = await feeds.take()
    async with feeds.db.transaction():
        await feeds.handle(sent, [timeline])
        assert await feeds.stored() == {(1, post)}
        await other.call("follow", 2, 1)
        backfill = asyncio.create_task(other.drain())
        await feeds.until_another_waits()
    await backfill
    assert await feeds.timeline(2) == [post]


async def test_a_post_made_during_an_import_reaches_the_imported_follower(feeds, other):
    async with feeds.db.transaction():
        await feeds.audience(1, [2])
        post = await other.post(1)
        fan_out = asyncio.create_task(other.handle(await other.take(), [timeline]))
        await feeds.until_another_waits()
    await fan_out
    assert await feeds.timeline(2) == [post]


async def test_a_follow_made_during_an_import_gets_the_imported_post(feeds, other):
    async with feeds.db.transaction():
        await feeds.call("import_posts", [7], [1], "{old}", None)
        await other.call("follow", 2, 1)
        backfill = asyncio.create_task(other.handle(await other.take(), [timeline]))
        await feeds.until_another_waits()
    await backfill
    assert await feeds.timeline(2) == [7]


async def test_a_follow_stores_only_the_newest_posts_but_shows_them_all(feeds):
    await feeds.configure(backfill_posts=3)
    posts = [await feeds.post(1) for _ in range(8)]
    await feeds.drain()
    await feeds.call("follow", 2, 1)
    await feeds.drain()
    assert {post for reader, post in await feeds.stored() if reader == 2} == set(posts[-3:])
    assert await feeds.timeline(2, 2) == posts[::-1]


async def test_the_trim_pass_goes_in_steps_and_changes_no_read(feeds):
    await feeds.configure(timeline_cap=3)
    await feeds.audience(0, range(1, 5))
    posts = [await feeds.post(0) for _ in range(6)]
    await feeds.drain()
    await feeds.call("delete_post", posts.pop())
    steps = [await trim_step(feeds.db, entries=7)]
    while steps[-1].resume_after is not None:
        steps.append(await trim_step(feeds.db, steps[-1].resume_after, entries=7))
    assert [(step.timelines, step.removed) for step in steps] == [(2, 6), (2, 6), (1, 3)]
    assert await feeds.stored() == {(user, post) for user in range(5) for post in posts[-3:]}
    assert await feeds.timeline(4, 2) == posts[::-1]


async def test_the_trim_command(feeds, pipeline):
    await feeds.configure(timeline_cap=1)
    await feeds.post(0)
    newest = await feeds.post(0)
    await feeds.drain()
    result = await pipeline.cli("timelines", "trim", "--json")
    assert result.json == {"timelines": 1, "removed": 1}
    assert await feeds.stored() == {(0, newest)}


async def test_an_erasure_event_for_a_user_who_is_not_erased_removes_nothing(feeds):
    post = await feeds.post(1)
    await feeds.drain()
    await feeds.handle([Sent.of("user.erased", user_id="1")])
    assert await feeds.timeline(1) == [post]
    assert await feeds.counts(1) == (1, 0, 0, 0, 0)


@pytest.mark.parametrize("post_id", [-1, 2**63, str(2**63), "1,2", "", 1.5, None, "１"])
def test_what_is_no_id_fails_to_decode(post_id):
    with pytest.raises(ValueError, match="post_id"):
        timeline.handlers["post.created"].decode(json.dumps({"post_id": post_id}))
