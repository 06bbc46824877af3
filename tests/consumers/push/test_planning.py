import msgspec
import pytest

from fanline.consumers.push import deliveries, push
from tests.support.push import AUTHOR

URL = "https://hooks.test/in"


async def test_each_device_of_a_willing_follower_is_planned_once(world):
    wanted = [await world.device(0, "webhook", URL), await world.device(0, "fcm", "phone")]
    for user in (AUTHOR, 2, 3, 4, 5, 6, 7, 8):
        await world.device(user, "webhook", URL)
    await world.rows("""
        INSERT INTO fanline.users (id, push, erased_at) VALUES (2, false, NULL), (3, true, now());
        INSERT INTO fanline.blocks (blocker_id, blocked_id) VALUES (4, 1), (1, 5);
        INSERT INTO fanline.mutes (muter_id, muted_id) VALUES (6, 1), (1, 0);
        DELETE FROM fanline.follows WHERE follower_id = 7;
        UPDATE fanline.devices SET disabled_at = now() WHERE user_id = 8
    """)

    post = await world.post(vip=True)
    await world.handle("post.created", {"post_id": post, "author_id": AUTHOR}, {"post_id": "404"})

    assert await world.rows("SELECT DISTINCT target, vip FROM fanline.outbox") == [("push", True)]
    assert await world.take("push.send") == [
        {"post_id": str(post), "device_id": str(device)} for device in wanted
    ]


@pytest.mark.parametrize(("one_user_in", "devices_each"), [(1, 1), (1, 3), (25, 1)])
async def test_a_large_audience_goes_in_chunks_and_misses_nobody(
    world, monkeypatch, one_user_in, devices_each
):
    monkeypatch.setattr(deliveries, "CHUNK_FOLLOWERS", 20)
    monkeypatch.setattr(deliveries, "CHUNK_DEVICES", 10)
    await world.follow(*range(100, 200))
    devices = [
        await world.device(user, "fcm", f"phone{n}")
        for user in range(100, 200, one_user_in)
        for n in range(devices_each)
    ]

    await world.post(vip=True)
    chunks = [await world.take("push.send")]
    while await world.rows("SELECT 1 FROM fanline.outbox WHERE vip AND target = 'push'"):
        await world.handle("push.plan", *await world.take("push.plan"), vip=True)
        chunks.append(await world.take("push.send"))

    assert len(chunks) >= 5 and max(map(len, chunks)) <= 10
    assert sorted(int(send["device_id"]) for chunk in chunks for send in chunk) == devices


async def test_the_smallest_chunk_gets_past_a_user_with_the_most_devices(world):
    ((most,),) = await world.rows("SELECT fanline.max_devices_per_user()")
    assert most < deliveries._SMALLEST_CHUNK


@pytest.mark.parametrize("post_id", ["-1", '"x"', "1.5", f'"{2**63}"', str(2**63), "true", "null"])
def test_what_is_no_id_is_invalid_data(post_id):
    with pytest.raises(msgspec.ValidationError):
        push.handlers["post.created"].decode(msgspec.Raw(f'{{"post_id": {post_id}}}'))


@pytest.mark.parametrize(("erased", "left", "devices"), [(2, 3, 1), (AUTHOR, 0, 2)])
async def test_an_erased_user_is_purged_for_good(world, monkeypatch, erased, left, devices):
    monkeypatch.setattr(deliveries, "PURGE_ROWS", 2)
    await world.device(2, "webhook", URL)
    await world.device(3, "webhook", URL)
    posts = [await world.post() for _ in range(3)]
    await world.rows("INSERT INTO fanline.users (id, erased_at) VALUES (%s, now())", [erased])

    events = [{"user_id": str(erased)}]
    while events:
        await world.handle("user.erased", *events)
        events = await world.take("user.erased")
    await world.handle("post.created", *({"post_id": post} for post in posts))

    assert len(await world.states()) == left
    assert await world.rows("SELECT count(*) FROM fanline.devices") == [(devices,)]


@pytest.mark.parametrize(("older_by", "goes_first"), [("1 second", True), ("1 minute", False)])
async def test_only_a_push_for_a_recent_post_overtakes_the_outbox(db, older_by, goes_first):
    await db.execute(
        "SELECT fanline.follow(2, 1), fanline.register_device(2, 'fcm', 'token', '{}'), "
        "fanline.create_post(1, 'hello', 7)"
    )
    await db.execute("UPDATE fanline.outbox SET available_at = now() - interval '1 hour'")
    await db.execute(
        "SELECT fanline.plan_pushes('{7}', '{0}', '{false}', "
        "now() - interval '1 hour' - %s::interval, 200, 200)",
        [older_by],
    )
    cursor = await db.execute(
        "SELECT available_at < now() - interval '30 minutes' FROM fanline.outbox "
        "WHERE event_type = 'push.send'"
    )
    assert await cursor.fetchall() == [(goes_first,)]
