"""The rules that all providers share, seen through webhooks."""

import asyncio
import socket
import traceback

import pytest
from standardwebhooks import Webhook

from fanline import Permanent, RetryAfter, Unavailable
from fanline.consumers.push import transport
from fanline.consumers.push.deliveries import Deliveries
from fanline.consumers.push.destinations import CONCURRENCY, PER_DESTINATION
from fanline.consumers.push.sender import PushFailed
from fanline.diagnosis import diagnose
from tests.support.push import Answer, receiving
from tests.support.waiting import eventually

SECRET = "whsec_" + "QUJD" * 8
ANALYTICS = "INSERT INTO fanline.consumers (name, retry_tiers_ms) VALUES ('analytics', '{}')"


@pytest.fixture
async def delivery(world, receiver):
    device = await world.device(2, "webhook", f"{receiver.url}/s3cret?key=s3cret", secret=SECRET)
    return await world.post("héllo"), device


async def failure(sender, delivery, kind):
    with pytest.raises(kind) as caught:
        await sender.send(*delivery)
    assert "s3cret" not in "".join(traceback.format_exception(caught.value))
    assert not diagnose(caught.value).suggests_outage
    return caught.value


async def test_a_webhook_is_signed_sent_once_and_counted_once(
    world, pool, sender, receiver, delivery
):
    await world.rows(ANALYTICS)

    await sender.send(*delivery)
    await sender.send(*delivery)
    await Deliveries(pool, 60).record((*delivery, None))

    (request,) = receiver.requests
    body = Webhook(SECRET).verify(request.body, request.headers)
    assert (body["post_id"], body["author_id"], body["user_id"]) == ("1", "1", "2")
    assert body["body"] == "héllo"
    assert await world.states() == ["sent"]
    assert await world.take("push.sent") == [{"by_author": [["1", 1]]}]


async def test_a_retry_keeps_its_id_and_nothing_is_counted_without_analytics(
    world, sender, receiver, delivery
):
    receiver.answer = Answer(500, b"s3cret")
    await failure(sender, delivery, PushFailed)
    receiver.answer = Answer(204)
    await sender.send(*delivery)

    assert [r.headers["webhook-id"] for r in receiver.requests] == ["post-1-device-1"] * 2
    assert await world.take("push.sent") == []


@pytest.mark.parametrize(
    ("change", "states"),
    [
        ("UPDATE fanline.posts SET deleted_at = now()", ["post deleted"]),
        ("UPDATE fanline.posts SET created_at = now() - interval '25 hours'", ["too old"]),
        ("UPDATE fanline.push_deliveries SET planned_at = now() - interval '25h'", ["too old"]),
        ("INSERT INTO fanline.blocks VALUES (2, 1)", ["blocked"]),
        ("INSERT INTO fanline.mutes VALUES (2, 1)", ["muted"]),
        ("INSERT INTO fanline.users (id, push) VALUES (2, false)", ["opted out"]),
        ("DELETE FROM fanline.follows", ["unfollowed"]),
        ("DELETE FROM fanline.devices", ["device deleted"]),
        ("UPDATE fanline.devices SET disabled_at = now()", ["device gone"]),
        ("INSERT INTO fanline.users (id, erased_at) VALUES (2, now())", []),
    ],
)
async def test_what_changed_since_planning_stops_the_push(
    world, sender, receiver, delivery, change, states
):
    await world.rows(ANALYTICS)
    await world.rows(change)
    await sender.send(*delivery)
    assert (receiver.requests, await world.states()) == ([], states)
    assert await world.take("push.sent") == []


async def test_only_410_disables_a_webhook(world, sender, receiver, delivery):
    kinds = dict.fromkeys((307, 401, 403, 404), PushFailed) | {413: Permanent, 503: Unavailable}
    for status, kind in kinds.items():
        receiver.answer = Answer(status, headers={"location": f"{receiver.url}/elsewhere"})
        await failure(sender, delivery, kind)
    assert [request.path for request in receiver.requests] == ["/s3cret"] * len(kinds)
    assert (await world.disabled(), await world.states()) == ([], ["pending"])

    receiver.answer = Answer(410)
    await sender.send(*delivery)
    assert (await world.disabled(), await world.states()) == ([delivery[1]], ["device gone"])


@pytest.mark.parametrize(("status", "kind"), [(429, Unavailable), (500, RetryAfter)])
async def test_retry_after_holds_back_that_address_and_no_other(
    world, sender, receiver, delivery, status, kind
):
    receiver.answer = Answer(status, headers={"retry-after": "120"})
    asked = await failure(sender, delivery, kind)
    assert (asked.retry_after_ms if kind is Unavailable else asked.milliseconds) == 120_000

    receiver.answer = Answer()
    other = await world.device(3, "webhook", f"{receiver.url}/other")
    post = await world.post()
    assert (await failure(sender, (post, delivery[1]), Unavailable)).retry_after_ms > 60_000
    await sender.send(post, other)
    assert [request.path for request in receiver.requests] == ["/s3cret", "/other"]


async def test_a_refused_connection_parks_the_event_for_longer_as_it_ages(world, sender):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        origin = f"http://127.0.0.1:{closed.getsockname()[1]}"
        device = await world.device(2, "webhook", f"{origin}/s3cret")
        post = await world.post()
        await world.rows("UPDATE fanline.push_deliveries SET planned_at = now() - interval '1h'")
        parked = await failure(sender, (post, device), Unavailable)
    assert parked.destination == origin and "connection refused" in str(parked)
    assert 300_000 <= parked.retry_after_ms <= 600_000


async def test_silence_parks_the_event(start_sender, receiver, delivery):
    receiver.answering.clear()
    parked = await failure(await start_sender(timeout="50ms"), delivery, Unavailable)
    assert "no answer" in str(parked)


@pytest.mark.parametrize(
    ("reply", "state"),
    [
        (b"I do not speak HTTP\r\n\r\n", "pending"),
        (b"", "pending"),
        (b"HTTP/1.1 200 OK\r\ncontent-length: 99\r\n\r\ncut short", "sent"),
        (b"HTTP/1.1 200 OK\r\ncontent-length: 9999999999\r\n\r\n" + b"x" * 50_000, "sent"),
    ],
    ids=["garbage", "nothing", "short", "endless"],
)
async def test_only_a_status_counts_in_a_broken_reply(world, sender, reply, state):
    async def answer(reader, writer):
        await reader.readuntil(b"}")
        writer.write(reply)
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        port = server.sockets[0].getsockname()[1]
        device = await world.device(2, "webhook", f"http://127.0.0.1:{port}/s3cret")
        delivery = await world.post(), device
        await (
            sender.send(*delivery) if state == "sent" else failure(sender, delivery, Unavailable)
        )
    assert await world.states() == [state]


async def test_a_hanging_destination_keeps_only_its_share(world, sender, receiver):
    async with receiving() as hanging:
        hanging.answering.clear()
        stuck = [await world.device(10 + n, "webhook", hanging.url) for n in range(200)]
        healthy = await world.device(2, "webhook", receiver.url)
        post = await world.post()
        sends = [asyncio.create_task(sender.send(post, device)) for device in stuck]

        await eventually(lambda: sum(not send.done() for send in sends), PER_DESTINATION)
        await sender.send(post, healthy)
        assert len(receiver.requests) == 1

        hanging.answering.set()
        results = await asyncio.gather(*sends, return_exceptions=True)
    parked = [result.destination for result in results if result]
    assert parked == [hanging.url] * (200 - PER_DESTINATION)


async def test_concurrent_sends_share_their_statements(world, pool, sender, receiver):
    await world.rows(ANALYTICS)
    devices = [await world.device(10 + n, "webhook", receiver.url) for n in range(CONCURRENCY // 4)]
    post = await world.post()

    await asyncio.gather(*(sender.send(post, device) for device in devices))

    assert len(receiver.requests) == len(devices)
    sent = await world.take("push.sent")
    assert sum(count for event in sent for _, count in event["by_author"]) == len(devices)
    assert pool.get_stats()["requests_num"] < len(devices) / 2


async def test_a_name_is_judged_by_what_it_resolves_to_when_sending(
    world, start_sender, tls_receiver, monkeypatch
):
    device = await world.device(2, "webhook", f"https://hooks.test:{tls_receiver.port}/s3cret")
    literal = await world.device(3, "webhook", f"{tls_receiver.url}/s3cret")
    misnamed = await world.device(4, "webhook", f"https://other.test:{tls_receiver.port}/s3cret")
    post = await world.post()

    strict = await start_sender(allow="", ca_file=tls_receiver.ca_file)
    partly = await start_sender()
    cases = [(strict, device, []), (strict, literal, []), (partly, device, ["127.0.0.2"])]
    for sender, refused, more in cases:
        with monkeypatch.context() as patch:
            patch.setattr(transport, "system_lookup", lambda _, more=more: ["127.0.0.1", *more])
            refusal = await failure(sender, (post, refused), Permanent)
        assert "FANLINE_PUSH_ALLOW_HOSTS" in str(refusal)
    lenient = await start_sender(ca_file=tls_receiver.ca_file)
    assert "certificate" in str(await failure(lenient, (post, misnamed), Unavailable))
    assert tls_receiver.requests == []

    await lenient.send(post, device)
    assert tls_receiver.requests[0].headers["host"] == f"hooks.test:{tls_receiver.port}"


async def test_proxy_variables_are_ignored(start_sender, receiver, delivery, monkeypatch):
    async with receiving() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        await (await start_sender()).send(*delivery)
    assert (len(receiver.requests), proxy.requests) == (1, [])


async def test_a_provider_without_a_key_names_the_setting(world, sender):
    device = await world.device(2, "fcm", "s3cret")
    dead = await failure(sender, (await world.post(), device), Permanent)
    assert "FANLINE_PUSH_FCM_KEY_FILE" in str(dead)
