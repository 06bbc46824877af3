"""Web Push, FCM and APNs against loopback fakes that check what their documents require."""

import asyncio
import base64
import json
import subprocess
import sys
import time
from types import SimpleNamespace
from urllib.parse import parse_qs

import http_ece
import jwt
import pytest
from cryptography.hazmat.primitives import serialization as forms
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from fanline import Unavailable
from fanline.consumers.push.providers import tokens, webpush
from fanline.consumers.push.sender import PushFailed
from fanline.errors import UsageError
from tests.support.push import Answer

LONG = '"😀' * 3000
IDS = {"post_id": "1", "author_id": "1", "user_id": "2"}
PHONE = "ab" * 32
# RFC 8291, section 5.
BROWSER_KEY = "q1dXpw3UpT5VOmu_cf_v6ih07Aems3njxI-JWgLcM94"
SUBSCRIPTION = {
    "p256dh": "BCVxsr7N_eNgVRqvHtD0zTZsEc6-VV-JvLexhqUzORcxa"
    "Ozi6-AYWXvTBHm4bjyPjs7Vd8pZGH6SRpkNtoIAiw4=",
    "auth": "BTBZMqHH6r4Tts7J_aSIgg==",
}
SERVER_KEY = "yfWPiYE-n46HLnH0KqZOF1fJJU3MYrct3AELtAQ-oRw"


def raw(text):
    return base64.urlsafe_b64decode(text + "==")


def p256(text):
    return ec.derive_private_key(int.from_bytes(raw(text)), ec.SECP256R1())


def pem(key):
    return key.private_bytes(forms.Encoding.PEM, forms.PrivateFormat.PKCS8, forms.NoEncryption())


def test_encryption_gives_the_worked_example_of_rfc_8291():
    content = b"When I grow up, I want to be a watermelon"
    salt = raw("DGv6ra1nlYgDCS1FRnbzlw")
    assert webpush.encrypt(content, SUBSCRIPTION, p256(SERVER_KEY), salt) == raw(
        "DGv6ra1nlYgDCS1FRnbzlwAAEABBBP4z9KsN6nGRTbVYI_c7VJSPQTBtkgcy27mlmlMoZIIgDll6e3vCYLocInmY"
        "WAmS6TlzAC8wEqKK6PBru3jl7A_yl95bQpu6cVPTpK4Mqgkf1CXztLVBSt2Ks3oZwbuwXPXLWyouBWLVWGNWQexS"
        "gSxsj_Qulcy4a-fN"
    )


async def test_web_push_is_encrypted_and_signed_for_each_origin(
    world, start_sender, receiver, tmp_path
):
    (tmp_path / "vapid").write_text(SERVER_KEY + "\n")
    sender = await start_sender(vapid_key_file=tmp_path / "vapid", vapid_subject="mailto:a@b.test")
    origins = [receiver.url, f"http://localhost:{receiver.port}"]
    devices = [await world.device(2, "webpush", f"{url}/sub", **SUBSCRIPTION) for url in origins]
    post = await world.post("x" * 5000)
    receiver.answer = Answer(201)

    for origin, device in zip(origins, devices, strict=True):
        await sender.send(post, device)
        request = receiver.requests[-1]
        token, key = request.headers["authorization"].removeprefix("vapid t=").split(", k=")
        public = ec.EllipticCurvePublicKey.from_encoded_point(ec.SECP256R1(), raw(key))
        claims = jwt.decode(token, public, ["ES256"], audience=origin, subject="mailto:a@b.test")
        assert public == p256(SERVER_KEY).public_key()
        assert claims["exp"] <= time.time() + 12 * 3600
        assert request.headers["content-encoding"] == "aes128gcm"
        assert 0 < int(request.headers["ttl"]) <= 24 * 3600
        assert len(request.body) == 2703
        opened = http_ece.decrypt(
            request.body, private_key=p256(BROWSER_KEY), auth_secret=raw(SUBSCRIPTION["auth"])
        )
        assert json.loads(opened).items() >= IDS.items()
    assert await world.states() == ["sent", "sent"]


class Google:
    """The token endpoint and FCM. Only the newest token is good."""

    def __init__(self, url, key):
        self.url, self.key = url, key
        self.issued, self.answer = 0, Answer(body={"name": "projects/app/messages/1"})

    def __call__(self, request):
        if request.path == "/token":
            form = parse_qs(request.body.decode())
            assert form["grant_type"] == ["urn:ietf:params:oauth:grant-type:jwt-bearer"]
            try:
                claims = jwt.decode(
                    form["assertion"][0], self.key, ["RS256"], audience=f"{self.url}/token"
                )
            except jwt.InvalidSignatureError:
                return Answer(400, {"error": "invalid_grant"})
            assert claims["scope"] == "https://www.googleapis.com/auth/firebase.messaging"
            self.issued += 1
            return Answer(body={"access_token": f"t{self.issued}", "expires_in": 3599})
        if request.headers["authorization"] != f"Bearer t{self.issued}":
            return Answer(401, {"error": {"status": "UNAUTHENTICATED"}})
        assert request.path == "/v1/projects/app/messages:send" and len(request.body) <= 4096
        return self.answer


@pytest.fixture
async def fcm(start_sender, receiver, tmp_path):
    key = rsa.generate_private_key(65537, 2048)
    account = {"project_id": "app", "client_email": "a@b.test", "private_key": pem(key).decode()}
    (tmp_path / "fcm.json").write_text(json.dumps(account | {"token_uri": f"{receiver.url}/token"}))
    receiver.answer = Google(receiver.url, key.public_key())
    return await start_sender(allow="", fcm_key_file=tmp_path / "fcm.json")


async def test_fcm_shares_one_token_and_renews_it_when_refused(world, fcm, receiver, monkeypatch):
    devices = [
        await world.device(2, "fcm", "legacy:token"),
        await world.device(2, "fcm", "installation", address_type="fid"),
    ]
    post = await world.post(LONG)
    await asyncio.gather(*(fcm.send(post, device) for device in devices))
    messages = [request.json["message"] for request in receiver.requests[1:]]
    addresses = {(message.get("token"), message.get("fid")) for message in messages}
    assert addresses == {("legacy:token", None), (None, "installation")}
    expires = int(messages[0]["apns"]["headers"]["apns-expiration"])
    assert time.time() < expires <= time.time() + 24 * 3600
    assert messages[0]["data"] == IDS and receiver.answer.issued == 1

    receiver.answer.issued += 1
    a_minute_on = SimpleNamespace(time=lambda: time.time() + 61)
    monkeypatch.setattr("fanline.consumers.push.providers.tokens.time", a_minute_on)
    post = await world.post()
    await asyncio.gather(*(fcm.send(post, device) for device in devices))
    assert await world.states() == ["sent"] * 4 and receiver.answer.issued == 3

    receiver.answer.answer = Answer(404, {"error": {"details": [{"errorCode": "UNREGISTERED"}]}})
    await fcm.send(await world.post(), devices[0])
    assert await world.disabled() == devices[:1]


async def test_a_device_of_another_app_is_disabled_once_others_succeed(world, fcm, receiver):
    stray, good = [await world.device(2, "fcm", name) for name in ("stray", "good")]
    post, delivered = await world.post(), receiver.answer.answer
    mismatch = Answer(403, {"error": {"details": [{"errorCode": "SENDER_ID_MISMATCH"}]}})
    receiver.answer.answer = mismatch
    with pytest.raises(PushFailed):
        await fcm.send(post, stray)
    assert await world.disabled() == []
    for receiver.answer.answer, device in [(delivered, good), (mismatch, stray)]:
        await fcm.send(post, device)
    assert await world.disabled() == [stray]


async def test_a_revoked_fcm_key_disables_no_device(world, fcm, receiver):
    device = await world.device(2, "fcm", "phone")
    post = await world.post()
    receiver.answer.key = rsa.generate_private_key(65537, 2048).public_key()
    with pytest.raises(PushFailed, match=r"invalid_grant.*FANLINE_PUSH_FCM_KEY_FILE"):
        await fcm.send(post, device)
    receiver.answer = Answer(503)
    with pytest.raises(Unavailable):
        await fcm.send(post, device)
    assert await world.disabled() == []


@pytest.fixture
async def apns(request, tls_receiver, start_sender, tmp_path):
    (tmp_path / "key.p8").write_bytes(pem(p256(SERVER_KEY)))
    return await start_sender(
        apns_key_file=tmp_path / "key.p8",
        apns_key_id="KEY",
        apns_sandbox_key_file=tmp_path / "key.p8",
        apns_sandbox_key_id="SANDBOX",
        apns_team_id="TEAM",
        apns_topic="test.app",
        apns_url=f"{tls_receiver.url}/production",
        apns_sandbox_url=f"{tls_receiver.url}/sandbox",
        ca_file=tls_receiver.ca_file,
        timeout=getattr(request, "param", "15s"),
    )


async def test_apns_is_sent_over_http2_with_one_token(world, apns, tls_receiver):
    devices = [await world.device(2, "apns", PHONE, environment="sandbox")]
    devices += [await world.device(user, "apns", PHONE.upper()) for user in range(3, 43)]
    post = await world.post(LONG)
    await apns.send(post, devices[0])
    await asyncio.gather(*(apns.send(post, device) for device in devices[1:]))

    first, *others = tls_receiver.requests
    assert (first.http_version, first.path) == ("2", f"/sandbox/3/device/{PHONE}")
    assert [request.path for request in others] == [f"/production/3/device/{PHONE}"] * 40
    (bearer,) = {request.headers["authorization"] for request in others}
    assert jwt.get_unverified_header(first.headers["authorization"].split()[1])["kid"] == "SANDBOX"
    token = jwt.decode_complete(bearer.split()[1], p256(SERVER_KEY).public_key(), ["ES256"])
    assert (token["header"]["kid"], token["payload"]["iss"]) == ("KEY", "TEAM")
    assert (first.headers["apns-topic"], first.headers["apns-push-type"]) == ("test.app", "alert")
    assert 4090 < len(first.body) <= 4096 and first.json.items() >= IDS.items()
    assert LONG.startswith(first.json["aps"]["alert"]["body"].removesuffix("…"))


@pytest.mark.parametrize("apns", ["1s"], indirect=True)
async def test_apns_recovers_from_a_silent_connection(world, apns, tls_receiver):
    devices = [await world.device(user, "apns", PHONE) for user in range(2, 22)]
    post = await world.post()
    tls_receiver.answering.clear()
    sends = (apns.send(post, device) for device in devices)
    assert {type(e) for e in await asyncio.gather(*sends, return_exceptions=True)} == {Unavailable}

    tls_receiver.answering.set()
    await asyncio.gather(*(apns.send(post, device) for device in devices))
    assert await world.states() == ["sent"] * 20


async def test_apns_renews_no_young_token_and_an_old_one_in_time(
    world, apns, tls_receiver, monkeypatch
):
    device = await world.device(2, "apns", PHONE)
    post = await world.post()
    tls_receiver.answer = Answer(403, {"reason": "InvalidProviderToken"})
    for _ in range(3):
        with pytest.raises(PushFailed, match="FANLINE_PUSH_APNS_KEY_FILE"):
            await apns.send(post, device)
    assert len({request.headers["authorization"] for request in tls_receiver.requests}) == 1
    assert await world.disabled() == []

    class Later:
        time = staticmethod(lambda: time.time() + 50 * 60)

    monkeypatch.setattr(tokens, "time", Later)
    tls_receiver.answer = Answer()
    await apns.send(post, device)
    assert len({request.headers["authorization"] for request in tls_receiver.requests}) == 2


@pytest.mark.parametrize(("seconds_ago", "disabled"), [(0, [1]), (3600, [])])
async def test_a_registration_after_apples_timestamp_stands(
    world, apns, tls_receiver, seconds_ago, disabled
):
    device = await world.device(2, "apns", PHONE)
    post = await world.post()
    timestamp = int((time.time() - seconds_ago) * 1000)
    tls_receiver.answer = Answer(410, {"reason": "Unregistered", "timestamp": timestamp})
    await apns.send(post, device)
    assert await world.disabled() == disabled


async def test_a_bad_setting_is_named_at_the_start(start_sender, tmp_path):
    junk, good = tmp_path / "junk", tmp_path / "good"
    junk.write_text("no key")
    good.write_text(SERVER_KEY)
    for name, settings in [
        ("VAPID_SUBJECT", {"vapid_key_file": good}),
        ("VAPID_SUBJECT", {"vapid_key_file": good, "vapid_subject": "me"}),
        ("VAPID_KEY_FILE", {"vapid_key_file": junk, "vapid_subject": "mailto:a@b.test"}),
        ("FCM_KEY_FILE", {"fcm_key_file": junk}),
        ("FCM_KEY_FILE", {"fcm_key_file": tmp_path / "missing"}),
        ("APNS_TEAM_ID", {"apns_key_file": good}),
        ("CA_FILE", {"ca_file": junk}),
        ("ALLOW_HOSTS", {"allow": "http://127.0.0.1"}),
    ]:
        with pytest.raises(UsageError, match=f"FANLINE_PUSH_{name}"):
            await start_sender(**settings)


def test_loading_the_consumer_loads_no_client_or_framework():
    program = "import sys, fanline.consumers.push; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"fastapi", "starlette", "aiohttp", "httpx", "cryptography", "jwt"} & set(loaded)
