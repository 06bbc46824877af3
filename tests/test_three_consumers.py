"""The three built-in consumers side by side, on one database and one fanout."""

import pytest

from tests.support.push import World, receiving
from tests.support.waiting import eventually

CONSUMERS = ("timeline", "push", "analytics")
# A sequence keeps its count when the transaction rolls back.
FAIL_TWICE = """
    CREATE SEQUENCE public.{table}_tries;
    CREATE FUNCTION fail_{table}() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        IF nextval('public.{table}_tries') <= 2 THEN RAISE 'not yet'; END IF;
        RETURN NULL;
    END $$;
    CREATE TRIGGER fail BEFORE INSERT ON fanline.{table} EXECUTE FUNCTION fail_{table}()
"""


@pytest.fixture
async def webhook(pipeline, db):
    """That of user 2, who follows user 1."""
    pipeline.extra_environment["FANLINE_PUSH_ALLOW_HOSTS"] = "127.0.0.1"
    async with receiving() as receiver:
        await World(db).device(2, "webhook", receiver.url)
        yield receiver


async def post(pipeline):
    """Returns its event."""
    await pipeline.rows("SELECT fanline.create_post(1, 'hello')")
    [row] = await pipeline.rows("SELECT event_id, event_type, payload FROM fanline.outbox")
    return dict(zip(("event_id", "event_type", "data"), row, strict=True))


async def assert_applied_once(pipeline, webhook, event, **outcomes):
    """`outcomes` are each consumer's deliveries of this event."""
    # The send itself and the count of it are events too.
    own = {"timeline": 0, "push": 1, "analytics": 1}
    for name, expected in outcomes.items():
        expected = expected | {"done": expected["done"] + own[name]}
        await eventually(lambda name=name: pipeline.counts(name), expected)
    records = "SELECT consumer FROM fanline.inbox WHERE event_id = %s ORDER BY 1"
    assert await pipeline.rows(records, [event["event_id"]]) == [(n,) for n in sorted(CONSUMERS)]
    entries = await pipeline.rows("SELECT user_id FROM fanline.timeline_entries ORDER BY 1")
    assert entries == [(1,), (2,)]
    assert [request.json["body"] for request in webhook.requests] == ["hello"]
    assert await pipeline.rows("SELECT posts, pushes FROM fanline.author_totals") == [(1, 1)]
    for queue in ("posts.dlq", *(f"{name}.worker" for name in CONSUMERS)):
        assert await pipeline.depth(queue) == 0


async def test_an_event_published_twice_has_one_effect_in_each_consumer(pipeline, webhook):
    event = await post(pipeline)
    await pipeline.run(*CONSUMERS)
    await pipeline.publish(event)

    once = {"done": 1, "duplicate": 1}
    await assert_applied_once(pipeline, webhook, event, timeline=once, push=once, analytics=once)


async def test_a_retry_reaches_only_the_consumer_that_failed(pipeline, webhook):
    for table in ("push_deliveries", "author_totals"):
        await pipeline.rows(FAIL_TWICE.format(table=table))
    # So that the count of the push cannot take one of the post's two failures.
    webhook.answering.clear()
    event = await post(pipeline)
    await pipeline.run(*CONSUMERS)
    await pipeline.until("SELECT posts FROM fanline.author_totals", 1)
    webhook.answering.set()

    thrice = {"retried": 2, "done": 1}
    await assert_applied_once(
        pipeline, webhook, event, timeline={"done": 1}, push=thrice, analytics=thrice
    )
