"""Random histories, with events repeated and reordered, against a model."""

import random
from collections import Counter

import pytest

from fanline.consumers.analytics import analytics
from fanline.consumers.timeline import timeline
from fanline.consumers.timeline.trim import trim_step

USERS = range(6)
STEPS = {
    "post": 30, "import_post": 4, "delete": 6, "follow": 20, "import_follow": 4, "unfollow": 8,
    "block": 2, "import_block": 1, "unblock": 4, "mute": 3, "unmute": 3, "erase": 0.4,
    "deliver": 20, "trim": 3, "read": 6,
}  # fmt: skip


class Model:
    def __init__(self):
        self.posts, self.follows, self.blocks, self.mutes = {}, set(), set(), set()

    def timeline(self, reader):
        heard = {reader} | {b for a, b in self.follows - self.mutes if a == reader}
        return sorted(
            (post for post, author in self.posts.items() if author in heard), reverse=True
        )


class History:
    """Does each step to both the database and the model."""

    def __init__(self, feeds, seed):
        self.feeds, self.random, self.model = feeds, random.Random(seed), Model()
        self.users, self.queue, self.uncounted = list(USERS), [], []
        self.posted, self.last_id = Counter(), 0

    async def step(self, kind):
        feeds, model = self.feeds, self.model
        a, b = pair = tuple(self.random.sample(self.users, 2))
        both = {(a, b), (b, a)}
        match kind:
            case "post" | "import_post":
                if kind == "post":
                    self.last_id = await feeds.post(a)
                else:
                    self.last_id += 10
                    assert await feeds.call("import_posts", [self.last_id], [a], "{x}", None) == []
                model.posts[self.last_id] = a
                self.posted[a] += 1
            case "delete" if model.posts:
                post = self.random.choice(list(model.posts))
                await feeds.call("delete_post", post)
                del model.posts[post]
            case "follow" if not both & model.blocks:
                await feeds.call("follow", a, b)
                model.follows.add(pair)
            case "import_follow":
                await feeds.call("import_follows", [a], [b], None)
                model.follows |= set() if both & model.blocks else {pair}
            case "unfollow":
                await feeds.call("unfollow", a, b)
                model.follows.discard(pair)
            case "block" | "import_block":
                await feeds.call(*(("block", a, b) if kind == "block" else (f"{kind}s", [a], [b])))
                model.blocks.add(pair)
                model.follows -= both
            case "mute":
                await feeds.call("mute", a, b)
                model.mutes.add(pair)
            case "unblock" | "unmute":
                await feeds.call(kind, a, b)
                (model.blocks if kind == "unblock" else model.mutes).discard(pair)
            case "erase" if len(self.users) > 4:
                await feeds.call("erase_user", a)
                self.users.remove(a)
                model.posts = {post: author for post, author in model.posts.items() if author != a}
                model.follows = {follow for follow in model.follows if a not in follow}
            case "deliver":
                await self.deliver()
            case "trim":
                await trim_step(feeds.db, self.random.choice([None, a]), entries=7)
            case "read":
                seen = await feeds.timeline(a, page_size=3)
                # Posts may still be on their way, but nothing shows that should not.
                assert seen == [post for post in model.timeline(a) if post in seen]

    async def deliver(self):
        sent = await self.feeds.take()
        self.queue += sent + [event for event in sent if self.random.random() < 0.3]
        self.uncounted += sent  # The inbox keeps repeats from the analytics.
        for queue, consumer in ((self.queue, timeline), (self.uncounted, analytics)):
            self.random.shuffle(queue)
            size = self.random.randint(1, 5)
            await self.feeds.handle(queue[:size], [consumer])
            del queue[:size]

    async def settle(self):
        outbox = "SELECT 1 FROM fanline.outbox"
        while self.queue or self.uncounted or await self.feeds.rows(outbox):
            await self.deliver()


@pytest.mark.parametrize("seed", range(12))
async def test_every_timeline_and_count_matches_the_model(feeds, seed):
    await feeds.rows("SET synchronous_commit = off")
    await feeds.configure(
        celebrity_followers=3 + seed % 2,
        chunk_followers=1 + seed % 3,
        timeline_cap=4,
        backfill_posts=2 + seed % 4,
    )
    history = History(feeds, seed)
    for _ in range(4):
        for kind in history.random.choices(list(STEPS), list(STEPS.values()), k=60):
            await history.step(kind)
        await history.settle()
        for user in USERS:
            assert await feeds.timeline(user, 2 + seed % 5) == history.model.timeline(user)

    followers = Counter(followee for _, followee in history.model.follows)
    live = Counter(history.model.posts.values())
    counted = dict(await feeds.rows("SELECT user_id, followers FROM fanline.follower_counts"))
    assert Counter(counted) == followers
    for user in history.users:
        posts, deletes, gained, lost, _ = await feeds.counts(user)
        assert (posts, posts - deletes, gained - lost) == (
            history.posted[user],
            live[user],
            followers[user],
        )
    for user in set(USERS) - set(history.users):
        assert await feeds.counts(user) is None
        assert user not in {reader for reader, _ in await feeds.stored()}
    sums = "SELECT sum(posts), sum(deletes), sum(follows_gained), sum(follows_lost) FROM fanline."
    assert await feeds.rows(sums + "hourly_totals") == await feeds.rows(sums + "author_totals")
