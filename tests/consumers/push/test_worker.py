"""The consumer in a real worker."""

from fanline.consumers.push.destinations import CONCURRENCY, PER_DESTINATION
from tests.support.push import receiving
from tests.support.waiting import eventually

SENT = "SELECT count(*) FROM fanline.push_deliveries WHERE state = 'sent'"
POST = "SELECT fanline.create_post(author_id => 1, body => 'hello')"


async def test_a_hanging_webhook_with_a_backlog_holds_up_no_other(pipeline, world, receiver):
    backlog = CONCURRENCY + 100
    pipeline.configure(app=("push",), retry_delays=("2s",))
    pipeline.extra_environment["FANLINE_PUSH_ALLOW_HOSTS"] = "127.0.0.1"
    await pipeline.run("push")
    async with receiving() as hanging:
        hanging.answering.clear()
        async with world.db.transaction():
            for user in range(2, 2 + backlog):
                await world.device(user, "webhook", hanging.url)
            await world.device(9999, "webhook", receiver.url)  # The last in the queue.
        await world.rows(POST)

        await eventually(lambda: receiver.requests)
        assert len(hanging.requests) <= PER_DESTINATION

        hanging.answering.set()
        await pipeline.until(SENT, backlog + 1)
    assert len({request.headers["webhook-id"] for request in hanging.requests}) == backlog
    assert not {"retried", "dead"} & {k for k, n in (await pipeline.counts("push")).items() if n}


async def test_a_bad_setting_stops_the_worker_with_one_line(pipeline):
    pipeline.configure(app=("push",))
    await pipeline.declare()
    result = await pipeline.cli("consume", "push", code=2, FANLINE_PUSH_FCM_KEY_FILE="missing")
    assert "FANLINE_PUSH_FCM_KEY_FILE: No such file" in result.err
