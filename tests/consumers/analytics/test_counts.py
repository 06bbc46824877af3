import asyncio
from datetime import UTC, datetime

import pytest

from fanline import Permanent
from fanline.consumers.analytics import analytics
from tests.support.feeds import Sent

NOTHING = {"posts": 0, "deletes": 0, "follows_gained": 0, "follows_lost": 0, "pushes": 0}


async def test_each_kind_is_counted_for_its_author(api, feeds):
    await feeds.call("delete_post", await feeds.post(1))
    await feeds.post(1)
    await feeds.post(2)
    for follower in (2, 3, 4, 4):
        await feeds.call("follow", follower, 1)
    await feeds.call("block", 1, 3)
    await feeds.drain()
    await feeds.handle([Sent.of("push.sent", by_author=[[1, 5]])] * 2)

    counts = {"posts": 2, "deletes": 1, "follows_gained": 3, "follows_lost": 1, "pushes": 10}
    author = (await api.get("/analytics/authors/1")).json()
    hours = author.pop("hours")
    assert author == {"author_id": "1", **counts}
    assert {name: sum(hour[name] for hour in hours) for name in counts} == counts
    summary = (await api.get("/analytics/summary")).json()
    assert {name: summary[name] for name in counts} == counts | {"posts": 3}
    unknown = (await api.get("/analytics/authors/9")).json()
    assert unknown == {"author_id": "9", "hours": [], **NOTHING}


async def test_hours_are_in_utc_and_follow_the_posts_own_time(api, feeds):
    await feeds.rows("SET timezone = 'Asia/Kolkata'")
    for time in ("09:59:59.999", "10:00", "10:59", "12:00"):
        await feeds.post(1, created_at=f"2020-05-01T{time}Z")
    await feeds.drain()
    at = datetime(2020, 5, 1, 10, 30, tzinfo=UTC)
    await feeds.handle([Sent.of("push.sent", at, by_author=[["1", 4]])])
    for path in ("/analytics/authors/1", "/analytics/summary"):
        response = await api.get(path, params={"until": "2020-05-01T13:30:00+02:00", "hours": 3})
        assert response.json()["posts"] == 4
        assert response.json()["hours"] == [
            NOTHING | {"hour": "2020-05-01T09:00:00Z", "posts": 1},
            NOTHING | {"hour": "2020-05-01T10:00:00Z", "posts": 2, "pushes": 4},
        ]


async def test_top_authors(api, feeds):
    for author in (1, 2, 2, 3, 3):
        await feeds.post(author)
    for _ in range(2):
        await feeds.post(1, created_at="2020-01-01T00:00Z")
    await feeds.call("follow", 1, 3)
    await feeds.drain()

    async def top(**query):
        authors = (await api.get("/analytics/top-authors", params=query)).json()["authors"]
        return [(author["author_id"], author["posts"]) for author in authors]

    assert await top() == [("1", 3), ("2", 2), ("3", 2)]
    assert await top(hours=2, limit=2) == [("2", 2), ("3", 2)]
    assert await top(until="2020-01-01T05:00Z") == [("1", 2)]
    assert await top(by="follows_gained") == [("3", 2)]


async def test_an_erased_authors_counts_are_hidden_before_the_purge(api, feeds):
    await feeds.post(1)
    await feeds.post(2)
    await feeds.drain()
    await api.delete("/users/1")
    author = (await api.get("/analytics/authors/1")).json()
    assert author == {"author_id": "1", "hours": [], **NOTHING}
    for window in ({}, {"hours": 2}):
        top = (await api.get("/analytics/top-authors", params=window)).json()["authors"]
        assert [each["author_id"] for each in top] == ["2"]


async def test_an_erasure_waits_for_a_count_that_has_not_committed(api, feeds, other):
    await feeds.audience(1, [5, 6])
    await feeds.post(1)
    await feeds.post(2)
    sent = await feeds.take()
    async with feeds.db.transaction():
        await feeds.handle(sent, [analytics])
        await other.call("erase_user", 1)
        purge = asyncio.create_task(other.drain())
        await feeds.until_another_waits()
    await purge
    assert await feeds.column("SELECT author_id FROM fanline.author_hours") == [2]
    assert await feeds.counts(1) is None
    summary = (await api.get("/analytics/summary")).json()
    assert {name: summary[name] for name in NOTHING} == NOTHING | {"posts": 1}


async def test_an_event_without_its_author_is_not_retried(feeds):
    with pytest.raises(Permanent, match="lacks followee_id"):
        await feeds.handle([Sent.of("follow.created", author_id=1)], [analytics])


async def test_every_id_and_time_that_decodes_is_counted(feeds):
    times = ["9999-12-31T23:00:00-05:00", "0001-01-01T00:00:00+23:00", "1969-12-31T23:59:59.9Z"]
    sent = [Sent.of("post.created", author_id="012\n", created_at=at) for at in times]
    await feeds.handle(sent, [analytics])
    assert await feeds.rows("SELECT author_id, posts FROM fanline.author_totals") == [(12, 3)]
