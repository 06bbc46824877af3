import asyncio
import json

import httpx
import pytest
from standardwebhooks import Webhook

from fanline.web.app import create_app

HOOK = {"provider": "webhook", "address": "https://hooks.test/in"}
SECRET = "whsec_" + "QUJD" * 8
KEYS = {
    "p256dh": "BCVxsr7N_eNgVRqvHtD0zTZsEc6-VV-JvLexhqUzORcxa"
    "Ozi6-AYWXvTBHm4bjyPjs7Vd8pZGH6SRpkNtoIAiw4",
    "auth": "BTBZMqHH6r4Tts7J_aSIgg",
}
FILL = """
    INSERT INTO fanline.devices (user_id, provider, address)
    SELECT 1, 'fcm', 'old' || n FROM generate_series(1, %s) n
"""


@pytest.fixture
async def api(database_settings, monkeypatch):
    monkeypatch.setenv("FANLINE_PUSH_ALLOW_HOSTS", "127.0.0.1:9000")
    app = create_app(database_settings)
    started, stop = asyncio.Event(), asyncio.Event()

    async def live():  # In one task, which pytest's set-up and teardown are not.
        async with app.router.lifespan_context(app):
            started.set()
            await stop.wait()

    living = asyncio.create_task(live())
    await started.wait()
    transport = httpx.ASGITransport(app)
    async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
        yield client
    stop.set()
    await living


async def listed(api, user=1):
    return (await api.get(f"/users/{user}/devices")).json()["devices"]


async def test_a_secret_is_shown_once_and_survives_a_repeat(api, db):
    created = await api.post("/users/1/devices", json=HOOK)
    assert created.status_code == 201
    device = created.json()
    secret = device.pop("secret")
    assert Webhook(secret) and await listed(api) == [device]
    await db.execute("UPDATE fanline.devices SET disabled_at = now(), disabled_reason = 'gone'")

    repeated = await api.post("/users/1/devices", json=HOOK)
    again = repeated.json()
    assert (repeated.status_code, again["id"]) == (200, device["id"])
    assert again["secret"] is again["disabled_at"] is None
    stored = "SELECT options->>'secret' FROM fanline.devices"
    assert await (await db.execute(stored)).fetchall() == [(secret,)]

    await api.post("/users/1/devices", json=HOOK | {"secret": SECRET})
    assert await (await db.execute(stored)).fetchall() == [(SECRET,)]


async def test_every_provider_registers_and_only_its_user_deletes_it(api):
    for fields in [
        {"provider": "webhook", "address": "http://127.0.0.1:9000/in"},
        {"provider": "webpush", "address": "https://push.test/x", "keys": KEYS},
        {"provider": "ntfy", "address": "https://ntfy.test/news", "token": "tk_s3cret"},
        {"provider": "fcm", "address": "x" * 2048, "address_type": "fid"},
        {"provider": "apns", "address": "AB" * 32, "environment": "sandbox"},
    ]:
        assert (await api.post("/users/0/devices", json=fields)).status_code == 201
    *others, phone = devices = await listed(api, 0)
    assert (phone["address"], phone["environment"]) == ("ab" * 32, "sandbox")
    assert "s3cret" not in str(devices) and KEYS["auth"] not in str(devices)

    await api.delete(f"/users/1/devices/{phone['id']}")
    assert await listed(api, 0) == devices
    assert (await api.delete(f"/users/0/devices/{phone['id']}")).status_code == 204
    assert await listed(api, 0) == others


async def test_bad_fields_are_refused_by_name(api):
    for fields, named in [
        ({"address": "http://127.0.0.1:9001/"}, "FANLINE_PUSH_ALLOW_HOSTS"),
        ({"address": "https://hooks.test/\0"}, "control character"),
        ({"provider": "pigeon"}, "provider"),
        ({"secret": "whsec_QUJD"}, "24 to 64 bytes"),
        ({"secret": "whsec_" + "é" * 40}, "24 to 64 bytes"),
        ({"secret": "\ud800"}, "secret"),
        ({"environment": "sandbox"}, "no field 'environment'"),
        ({"provider": "webpush"}, "p256dh"),
        ({"provider": "webpush", "keys": KEYS | {"p256dh": "BA" + "A" * 85}}, "P-256 point"),
        ({"provider": "ntfy", "address": "https://ntfy.test/"}, "topic"),
        ({"provider": "ntfy", "address": "https://ntfy.test/a?email=b/c"}, "no query"),
        ({"provider": "ntfy", "token": "a\r\nb: c"}, "token"),
        ({"provider": "fcm", "address": "x" * 2049}, "2048"),
        ({"provider": "apns", "address": "../x"}, "hexadecimal"),
    ]:
        refused = await api.post(
            "/users/1/devices",
            content=json.dumps(HOOK | fields),
            headers={"content-type": "application/json"},
        )
        assert refused.status_code == 422 and named in refused.json()["detail"], fields
    assert await listed(api) == []


async def test_the_limit_holds_under_a_race_and_a_disabled_device_makes_room(api, db):
    await db.execute(FILL, [98])
    phones = [{"provider": "fcm", "address": f"new{n}"} for n in range(8)]
    replies = await asyncio.gather(*(api.post("/users/1/devices", json=p) for p in phones))
    assert sorted(reply.status_code for reply in replies) == [201] * 2 + [409] * 6

    await db.execute("UPDATE fanline.devices SET disabled_at = now() WHERE address = 'old5'")
    assert (await api.post("/users/1/devices", json=HOOK)).status_code == 201
    addresses = [device["address"] for device in await listed(api)]
    assert len(addresses) == 100 and "old5" not in addresses


async def test_an_erased_user_has_no_devices_and_gets_none(api):
    await api.post("/users/1/devices", json=HOOK)
    await api.delete("/users/1")
    assert (await api.post("/users/1/devices", json=HOOK)).status_code == 410
    assert await listed(api) == []


async def test_an_import_names_each_row_that_it_leaves_out(db):
    await db.execute(FILL, [98])
    await db.execute("SELECT fanline.erase_user(2)")
    rows = [(1, "old1"), (1, "z"), (1, "z"), (1, "y"), (1, "x"), (1, "x"), (2, "z"), (3, "z")]
    users, addresses = map(list, zip(*rows, strict=True))

    cursor = await db.execute(
        "SELECT * FROM fanline.import_devices(%s::bigint[], %s, %s, NULL)",
        [users, ["fcm"] * len(rows), addresses],
    )

    full = "too many devices: a user may have 100"
    left_out = {1: "duplicate", 3: "duplicate", 5: full, 6: full, 7: "the user is erased"}
    assert dict(await cursor.fetchall()) == left_out
    cursor = await db.execute("SELECT user_id, address FROM fanline.devices ORDER BY id OFFSET 98")
    assert await cursor.fetchall() == [(1, "z"), (1, "y"), (3, "z")]
