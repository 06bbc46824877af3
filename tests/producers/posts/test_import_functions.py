import pytest


@pytest.mark.parametrize("order", [1, -1], ids=["follows first", "posts first"])
async def test_history_builds_timelines_and_counts_without_an_event(feeds, order):
    await feeds.configure(celebrity_followers=3, timeline_cap=2, backfill_posts=2)
    imports = [
        ("import_follows", [1, 1, 2, 3], [8, 9, 9, 9], "{2020-01-01T10:10Z,NULL,NULL,NULL}"),
        ("import_posts", [10, 20, 30, 40, 50], [8, 9, 8, 8, 1], "{a,b,c,d,e}", None),
    ]
    for call in imports[::order]:
        assert await feeds.call(*call) == []
    for call in imports:
        assert {verdict for _, verdict in await feeds.call(*call)} == {"duplicate"}

    assert await feeds.take() == []
    assert await feeds.timeline(1, 2) == [50, 40, 30, 20, 10]
    assert await feeds.timeline(3) == await feeds.timeline(9) == [20]
    assert (1, 10) not in await feeds.stored()
    assert (await feeds.counts(8), await feeds.counts(9)) == ((3, 0, 1, 0, 0), (1, 0, 3, 0, 0))
    dated = "SELECT author_id FROM fanline.author_hours WHERE follows_gained > 0"
    assert await feeds.column(dated) == [8]
    assert await feeds.post(9) == 51
    assert await feeds.column("SELECT id FROM fanline.posts WHERE pulled ORDER BY id") == [20, 51]


async def test_every_follow_that_is_left_out_is_named(feeds):
    await feeds.call("follow", 1, 2)
    await feeds.call("block", 3, 4)
    await feeds.call("erase_user", 5)
    pairs = [(1, 2), (2, 1), (2, 1), (3, 4), (4, 3), (1, 5), (6, 6), (None, 1), (7, 8), (7, 8)]
    times = "{" + "NULL," * 8 + "infinity,NULL}"
    assert await feeds.call("import_follows", *map(list, zip(*pairs, strict=True)), times) == [
        (1, "duplicate"),
        (3, "duplicate"),
        (4, "one of the two users blocks the other"),
        (5, "one of the two users blocks the other"),
        (6, "user 5 was erased"),
        (7, "a user cannot follow themselves"),
        (8, "a user id must be a whole number from 0"),
        (9, "the time must be in the years 1970 to 9998"),
    ]
    follows = await feeds.rows("SELECT follower_id, followee_id FROM fanline.follows ORDER BY 1")
    assert follows == [(1, 2), (2, 1), (7, 8)]


async def test_every_post_that_is_left_out_is_named_and_a_deleted_one_stays_deleted(feeds):
    await feeds.call("delete_post", await feeds.post(1, "a", id=1))
    await feeds.call("erase_user", 5)
    ids, authors = [1, 1, 2, 2, 2, 3, 4, None], [1, 2, 1, 1, 1, 5, 1, 1]
    bodies = ["a", "a", "b", "b", "c", "d", "x" * 10_001, "e"]
    assert await feeds.call("import_posts", ids, authors, bodies, None) == [
        (1, "duplicate"),
        (2, "a different post has this id"),
        (4, "duplicate"),
        (5, "a different post has this id"),
        (6, "user 5 was erased"),
        (7, "the body is longer than 10,000 characters"),
        (8, "the post id is missing"),
    ]
    assert await feeds.timeline(1) == [2]


@pytest.mark.parametrize("verb", ["block", "mute"])
async def test_imported_blocks_and_mutes_hide_posts(feeds, verb):
    await feeds.audience(2, [1])
    await feeds.call("import_posts", [1], [2], "{a}", None)
    assert await feeds.call(f"import_{verb}s", [1, 1, 3], [2, 2, 3]) == [
        (2, "duplicate"),
        (3, f"a user cannot {verb} themselves"),
    ]
    assert await feeds.call(f"import_{verb}s", [1], [2]) == [(1, "duplicate")]
    assert await feeds.timeline(1) == []


async def test_imported_users_keep_what_a_row_leaves_out(feeds):
    await feeds.call("set_user", 1, True)
    await feeds.call("erase_user", 3)
    batch = ([1, 2, 2, 2, 3], "{NULL,t,t,f,t}", "{f,NULL,NULL,NULL,t}")
    left_out = [
        (3, "duplicate"),
        (4, "an earlier row gives this user other values"),
        (5, "user 3 was erased"),
    ]
    assert await feeds.call("import_users", *batch) == left_out
    again = await feeds.call("import_users", *batch)
    assert again == [(1, "duplicate"), (2, "duplicate"), *left_out]
    users = await feeds.rows("SELECT verified, push FROM fanline.users ORDER BY id")
    assert users == [(True, False), (True, True), (False, False)]
