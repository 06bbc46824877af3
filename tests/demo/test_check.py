"""The demo's expected values are right, and its check notices what differs from them."""

from datetime import UTC, datetime

import httpx
import msgspec
import pytest
from standardwebhooks import Webhook

from fanline.errors import UsageError
from fanline.producers.demo import graph as graphs
from fanline.producers.demo import plan as plans
from fanline.producers.demo.check import check_all
from fanline.producers.demo.graph import graph_of, power_law_pairs
from fanline.producers.demo.plan import Plan, checksum, text_of
from fanline.producers.demo.receiver import Receiver

PAIRS = [(a * 7, b * 7) for a, b in power_law_pairs(users=150, follows_each=4)]


@pytest.fixture
def plan():
    return Plan(graph_of(reversed(PAIRS)), 300)


def test_the_plan_agrees_with_a_plain_model(monkeypatch):
    monkeypatch.setattr(plans, "CELEBRITY_FOLLOWERS", 30)
    plan, follows = Plan(graph_of(reversed(PAIRS)), 300), set(PAIRS)
    authors = {post: plan.author(post) for post in range(1, 301)}
    famous = {a for a in authors.values() if sum(b == a for _, b in follows) >= 30}
    assert famous and plan.follows == len(follows) < len(PAIRS)

    timelines = plan.timelines()
    for user_id in plan.graph:
        followed = [post for post, author in authors.items() if (user_id, author) in follows]
        seen = sorted(followed + [post for post, author in authors.items() if author == user_id])
        stored = [post for post in seen if authors[post] not in famous]
        pushed = followed if user_id in plan.devices else []
        assert timelines.get(user_id, (0, 0)) == (len(stored), sum(map(checksum, stored)))
        assert plan.pushes.get(user_id, (0, 0)) == (len(pushed), sum(map(checksum, pushed)))
        assert plan.first_page(user_id) == seen[::-1][:50]


def test_a_graph_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(graphs, "MAX_ROWS", 100)
    with pytest.raises(UsageError, match="up to 100 follows"):
        graph_of(PAIRS)


async def test_the_check_of_the_stores_can_fail(db, plan):
    async def failed():
        checks = await check_all(db, plan, Receiver(plan), {})
        # No push is sent here and nothing dies, so those are left out of this test.
        return {c.name for c in checks if not c.passed and "pushes" not in c.name} - {
            "dead letters"
        }

    plan.devices = frozenset()
    ids = list(range(1, 301))
    authors = list(map(plan.author, ids))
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


async def passes(name, *arguments):
    return next(check.passed for check in await check_all(*arguments) if check.name == name)


async def test_a_page_in_another_order_fails(db, plan):
    page = plan.first_page(7)
    assert await passes("posts read over HTTP", db, plan, Receiver(plan), {7: page})
    assert not await passes("posts read over HTTP", db, plan, Receiver(plan), {7: page[::-1]})


async def test_the_check_of_the_pushes_can_fail(db, plan):
    secret = "whsec_" + "A" * 32

    async def push(post, user, key=secret, text=None):
        ids = {"post_id": post, "author_id": plan.author(post), "user_id": user}
        body, now = msgspec.json.encode(ids | {"body": text or text_of(post)}), datetime.now(UTC)
        headers = {
            "webhook-id": "id",
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": Webhook(key).sign("id", now, body),
        }
        reply = await http.post(f"http://{address}/{user}", content=body, headers=headers)
        return reply.status_code

    first, *others = [
        (post, user)
        for post in range(1, 301)
        for user in plan.devices
        if user in plan.graph[plan.author(post)]
    ]
    firsts = {
        None: [{}],
        "lost": [],
        "repeated": [{}, {}],
        "signature": [{}, {"key": "whsec_" + "B" * 32}],
        "text": [{"text": "another"}],
    }
    for fault, sends in firsts.items():
        receiver = Receiver(plan)
        receiver.doomed.clear()
        receiver.secrets = dict.fromkeys(plan.devices, secret)
        async with receiver.listening() as address, httpx.AsyncClient(trust_env=False) as http:
            for target, options in [(first, o) for o in sends] + [(each, {}) for each in others]:
                if await push(*target, **options) == 500:
                    await push(*target, **options)
        assert await passes("pushes received", db, plan, receiver, {}) == (fault is None), fault
