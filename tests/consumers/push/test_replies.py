import json
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fanline.consumers.push import replies
from fanline.consumers.push.notification import fit
from fanline.consumers.push.providers import apns, fcm, ntfy, webhook, webpush
from fanline.consumers.push.replies import Kind, Reply

NOW = 1767225600  # 1 January 2026.


def google(code, *types):
    return {"error": {"details": [*({"@type": each} for each in types), {"errorCode": code}]}}


@pytest.mark.parametrize(
    ("provider", "status", "body", "kind", "wait"),
    [
        (webhook, 502, None, Kind.LATER, 0),
        (webhook, 429, None, Kind.LATER, 1),
        (webpush, 201, None, Kind.DELIVERED, 0),
        (webpush, 404, None, Kind.GONE, 0),
        (webpush, 410, None, Kind.GONE, 0),
        (webpush, 413, None, Kind.REJECTED, 0),
        (webpush, 500, None, Kind.LATER, 0),
        (ntfy, 410, None, Kind.FAILED, 0),
        (ntfy, 401, None, Kind.GONE, 0),
        (ntfy, 429, None, Kind.LATER, 5),
        (ntfy, 429, {"code": 42908}, Kind.LATER, 3600),
        (fcm, 404, google("UNREGISTERED"), Kind.GONE, 0),
        (fcm, 404, {"error": {"status": "NOT_FOUND"}}, Kind.CREDENTIALS, 0),
        (fcm, 400, google("INVALID_ARGUMENT", "google.rpc.BadRequest"), Kind.REJECTED, 0),
        (fcm, 400, {"error": {"status": "INVALID_ARGUMENT"}}, Kind.REJECTED, 0),
        (fcm, 400, google("INVALID_ARGUMENT"), Kind.GONE, 0),
        (fcm, 403, google("SENDER_ID_MISMATCH"), Kind.MISMATCH, 0),
        (fcm, 429, google("QUOTA_EXCEEDED"), Kind.LATER, 60),
        (fcm, 503, ["odd"], Kind.LATER, 10),
        (apns, 410, {"reason": "Unregistered", "timestamp": "odd"}, Kind.GONE, 0),
        (apns, 400, {"reason": "BadDeviceToken"}, Kind.GONE, 0),
        (apns, 400, {"reason": "DeviceTokenNotForTopic"}, Kind.MISMATCH, 0),
        (apns, 404, {"reason": "BadPath"}, Kind.REJECTED, 0),
        (apns, 429, {"reason": "TooManyRequests"}, Kind.LATER, 0),
        (apns, 503, {"reason": "Shutdown"}, Kind.LATER, 900),
    ],
)
def test_replies_are_sorted(provider, status, body, kind, wait):
    verdict = provider.judge(Reply(status, {}, json.dumps(body).encode()))
    assert (verdict.kind, verdict.wait) == (kind, wait)


@pytest.mark.parametrize("provider", [webhook, webpush, fcm, apns])
def test_refused_credentials_never_mean_a_gone_device(provider):
    body = json.dumps(google("UNREGISTERED") | {"reason": "BadDeviceToken"}).encode()
    kinds = {provider.judge(Reply(status, {}, body)).kind for status in (401, 403)}
    assert kinds <= {Kind.CREDENTIALS, Kind.FAILED}


@pytest.mark.parametrize(
    ("header", "seconds"),
    [
        ("120", 120),
        ("9" * 500, 3600),
        ("Thu, 01 Jan 2026 00:01:30 GMT", 90),
        ("Thursday, 01-Jan-26 00:01:30 GMT", 90),
        ("Thu Jan  1 00:01:30 2026", 90),
        ("Wed, 31 Dec 2025 00:00:00 GMT", 0),
        *((odd, None) for odd in ("", "-5", "nan", "soon", "Thu, 99 Jan 2026 00:00:00 GMT")),
    ],
)
def test_retry_after(header, seconds, monkeypatch):
    monkeypatch.setattr(replies, "time", SimpleNamespace(time=lambda: NOW))
    verdict = Reply(429, {"retry-after": header}).means(Kind.LATER, default_wait=7)
    assert verdict.wait == (7 if seconds is None else seconds)


@given(st.text('a"é😀\n\x01', max_size=60), st.integers(5, 100))
def test_text_is_cut_between_characters_and_no_more_than_needed(text, limit):
    def encode(part):
        return json.dumps(part, ensure_ascii=False).encode()

    encoded = fit(text, limit, encode)
    kept = json.loads(encoded).removesuffix("…")
    assert len(encoded) <= limit and text.startswith(kept)
    if len(encode(text)) <= limit:
        assert encoded == encode(text)
    else:
        assert len(encode(text[: len(kept) + 1] + "…")) > limit
