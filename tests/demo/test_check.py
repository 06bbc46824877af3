"""The demo's expected values are right, and its check notices what differs from them."""

from datetime import UTC, datetime

import aiohttp
import msgspec
import pytest
from standardwebhooks import Webhook

from fanline.errors import UsageError
from fanline.producers.demo import graph as graphs
from fanline.producers.demo import plan as plans
from fanline.producers.demo.check import check_pages, check_pushes, check_stores
from fanline.producers.demo.graph import Graph, power_law_pairs
from fanline.producers.demo.plan import Plan, mark, text_of
from fanline.producers.demo.receiver import Receiver

PAIRS = [(a * 7, b * 7) for a, b in power_law_pairs(users=150, follows_each=4)]


@pytest.fixture
def plan():
    return Plan(Graph(reversed(PAIRS)), 300)


def test_the_plan_agrees_with_a_plain_model(monkeypatch):
    monkeypatch.setattr(plans, "CELEBRITY_FOLLOWERS", 30)
    plan, follows = Plan(Graph(reversed(PAIRS)), 300), set(PAIRS)
    authors = {post: plan.author_id(post) for post in range(1, 301)}
    famous = {a for a in authors.values() if sum(b == a for _, b in follows) >= 30}
    assert famous and plan.graph.follows == len(follows) < len(PAIRS)

    pages = dict(plan.first_pages())
    for user, user_id in enumerate(plan.graph.ids):
        followed = [post for post, author in authors.items() if (user_id, author) in follows]
        seen = sorted(followed + [post for post, author in authors.items() if author == user_id])
        stored = [post for post in seen if authors[post] not in famous]
        pushed = followed if user in plan.devices else []
        assert plan.timelines.of(user) == (len(stored), sum(map(mark, stored)))
        assert plan.pushes.of(user) == (len(pushed), sum(map(mark, pushed)))
        if user_id in pages:
            assert pages[user_id] == seen[::-1][:50]


def test_a_graph_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(graphs, "MAX_ROWS", 100)
    with pytest.raises(UsageError, match="up to 100 follows"):
        Graph(PAIRS)


async def test_the_check_of_the_stores_can_fail(db, plan):
    async def failed():
        checks = await check_stores(db, plan, lambda _: None)
        # No push is sent here and nothing dies, so those are left out of this test.
        return {c.name for c in checks if not c.passed} - {"dead letters", "pushes counted by hour"}

    plan.devices = frozenset()
    ids = list(range(1, 301))
    authors = list(map(plan.author_id, ids))
    await db.execute(
        "SELECT fanline.import_follows(%s::bigint[], %s::bigint[], NULL)",
        list(map(list, zip(*PAIRS, strict=True))),
    )
    await db.execute(
        "SELECT fanline.create_post(a, 'x', p) FROM unnest(%s::bigint[], %s::bigint[]) t (a, p)",
        [authors, ids],
    )
    await db.execute("SELECT fanline.fan_out_posts(%s::bigint[])", [ids])
    await db.execute(
        "SELECT fanline.count_activity(%s::bigint[], NULL, %s::text[])", [authors, ["posts"] * 300]
    )
    assert await failed() == set()

    entries, author = "fanline.timeline_entries", authors[0]
    for damage, expected in [
        (f"DELETE FROM {entries} WHERE user_id = {author}", "timeline rows"),
        (f"UPDATE {entries} SET post_id = 999 WHERE post_id = 1", "timeline rows"),
        (f"UPDATE {entries} SET user_id = 1 WHERE user_id = {author}", "timeline rows"),
        ("UPDATE fanline.author_totals SET pushes = 1", "posts counted by author"),
        ("UPDATE fanline.hourly_totals SET posts = posts + 1", "posts counted by hour"),
        (
            "SELECT fanline.set_aside(outbox, 'x') FROM fanline.outbox LIMIT 1",
            "dead letters still open",
        ),
    ]:
        async with db.transaction(force_rollback=True):
            await db.execute(damage)
            assert await failed() == {expected}, damage


def test_a_page_in_another_order_fails():
    assert check_pages([(7, [2, 1], [2, 1])]).passed
    assert not check_pages([(7, [2, 1], [1, 2])]).passed


@pytest.mark.parametrize("fault", [None, "lost", "repeated", "signature", "text"])
async def test_the_check_of_the_pushes_can_fail(plan, fault):
    receiver, secret = Receiver(plan), "whsec_" + "A" * 32
    receiver.mend()
    for user in plan.devices:
        receiver.expect(user, secret)

    async def push(post, user, key=secret, text=None):
        ids = {"post_id": post, "author_id": plan.author_id(post), "user_id": plan.graph.ids[user]}
        body, now = msgspec.json.encode(ids | {"body": text or text_of(post)}), datetime.now(UTC)
        headers = {
            "webhook-id": "id",
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": Webhook(key).sign("id", now, body),
        }
        async with http.post(receiver.url_of(user), data=body, headers=headers) as reply:
            return reply.status

    first, *others = [
        (post, user)
        for post in range(1, 301)
        for user in plan.devices
        if user in plan.graph.followers(plan.author(post))
    ]
    firsts = {
        None: [{}],
        "lost": [],
        "repeated": [{}, {}],
        "signature": [{}, {"key": "whsec_" + "B" * 32}],
        "text": [{"text": "another"}],
    }[fault]
    async with receiver.listening(), aiohttp.ClientSession() as http:
        for target, options in [(first, o) for o in firsts] + [(each, {}) for each in others]:
            if await push(*target, **options) == 500:
                await push(*target, **options)
    assert check_pushes(plan, receiver.tally, receiver.forged).passed == (fault is None)
