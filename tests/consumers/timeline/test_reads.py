import pytest


def ids(response):
    return [int(post["id"]) for post in response.json()["posts"]]


async def test_paging_has_no_gap_or_repeat_while_posts_arrive(api, feeds):
    await feeds.configure(celebrity_followers=2)
    await feeds.audience(1, [0])
    await feeds.audience(2, [0, 3])
    posts = [await feeds.post(number % 3) for number in range(12)]
    pages, query = [], {"limit": 4}
    while query.get("cursor", "") is not None:
        await feeds.drain()
        response = await api.get("/users/0/timeline", params=query)
        pages.append(ids(response))
        query["cursor"] = response.json()["next_cursor"]
        await feeds.post(1)
        await feeds.post(2)
    assert pages == [posts[:7:-1], posts[7:3:-1], posts[3::-1]]


@pytest.mark.parametrize("threshold", [1, 100], ids=["pulled", "stored"])
@pytest.mark.parametrize(
    ("method", "path"),
    [
        ("DELETE", "/posts/1"),
        ("DELETE", "/users/2/following/1"),
        ("PUT", "/users/2/blocks/1"),
        ("PUT", "/users/1/blocks/2"),
        ("PUT", "/users/2/mutes/1"),
        ("DELETE", "/users/1"),
    ],
)
async def test_a_removal_shows_on_the_next_read(api, feeds, method, path, threshold):
    await feeds.configure(celebrity_followers=threshold)
    await api.put("/users/2/following/1")
    post = (await api.post("/posts", json={"author_id": 1, "body": "hi"})).json()
    del post["event_id"]
    await feeds.drain()
    assert (await api.get("/users/2/timeline")).json() == {"posts": [post], "next_cursor": None}
    assert (await api.request(method, path)).status_code == 204
    assert (await api.get("/users/2/timeline")).json() == {"posts": [], "next_cursor": None}


async def test_a_follow_that_slipped_past_a_block_shows_nothing(feeds, other):
    await feeds.post(1)
    async with feeds.db.transaction():
        await feeds.call("follow", 2, 1)
        await other.call("block", 1, 2)
    await feeds.drain()
    assert await feeds.timeline(2) == []


async def test_a_long_run_of_muted_posts_neither_ends_nor_shortens_a_page(api, feeds):
    await feeds.audience(1, [0])
    await feeds.audience(2, [0])
    wanted = [await feeds.post(1) for _ in range(3)]
    await feeds.rows("SELECT fanline.create_post(2, 'noise') FROM generate_series(1, 999)")
    await feeds.drain()
    await api.put("/users/0/mutes/2")
    assert ids(await api.get("/users/0/timeline")) == wanted[::-1]
    await api.delete("/users/0/mutes/2")
    assert ids(await api.get("/users/0/timeline")) == list(range(1002, 982, -1))


async def test_the_largest_and_smallest_ids_work(api, feeds):
    user = 2**63 - 1
    await feeds.configure(celebrity_followers=1)
    await feeds.audience(user, [0])
    await feeds.audience(0, [user])
    await feeds.post(0, id=0)
    await feeds.post(user, id=9 * 10**18)
    for reader in (0, user):
        assert ids(await api.get(f"/users/{reader}/timeline?cursor={user}")) == [9 * 10**18, 0]
    assert ids(await api.get("/users/0/timeline?cursor=0")) == []
