"""Web Push (RFC 8030), encrypted for the browser (RFC 8291) and signed with VAPID (RFC 8292)."""

import base64
import time
from functools import lru_cache, partial

import http_ece
import jwt
import msgspec
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from fanline.consumers.push.notification import TITLE, Notification, fit
from fanline.consumers.push.providers.tokens import Token, p256_key
from fanline.consumers.push.replies import DELIVERED, Kind, Reply, Verdict
from fanline.consumers.push.settings import PushSettings
from fanline.consumers.push.transport import Transport
from fanline.errors import UsageError
from fanline.producers.url_guard import Allowlist, check_url

MAX_BYTES = 3993  # Encrypted, that is 4,096.
_TOKEN_SECONDS = 12 * 3600  # Half the most that is allowed, which leaves room for a wrong clock.


class WebPush:
    def __init__(self, settings: PushSettings, allowlist: Allowlist, transport: Transport) -> None:
        self._allowlist = allowlist
        self._transport = transport
        self._subject = settings.push_vapid_subject
        if not self._subject.startswith(("mailto:", "https://")):
            raise UsageError(
                "FANLINE_PUSH_VAPID_SUBJECT is how a push service reaches you. Write it like "
                "mailto:ops@example.com or https://example.com."
            )
        self._key = p256_key(settings, "push_vapid_key_file")
        point = self._key.public_key().public_bytes(Encoding.X962, PublicFormat.UncompressedPoint)
        self._public_key = base64.urlsafe_b64encode(point).decode().rstrip("=")
        self._token_for = lru_cache(1024)(
            lambda origin: Token(partial(self._mint, origin), renewal_gap=60)
        )

    def origin(self, notification: Notification) -> str:
        return check_url(notification.address, self._allowlist).origin

    async def send(self, notification: Notification) -> Verdict:
        target = check_url(notification.address, self._allowlist)
        fields = {"title": TITLE, "tag": notification.collapse_key, **notification.ids}
        content = fit(
            notification.text, MAX_BYTES, lambda text: msgspec.json.encode(fields | {"body": text})
        )
        body = encrypt(content, notification.options, ec.generate_private_key(ec.SECP256R1()))

        async def request(token: str) -> Verdict:
            headers = {
                "authorization": f"vapid t={token}, k={self._public_key}",
                "content-encoding": "aes128gcm",
                "content-type": "application/octet-stream",
                "ttl": str(notification.ttl),
                # Padded to a length that is valid base64url, in case a service decodes it.
                "topic": notification.collapse_key.ljust(24, "_"),
            }
            return judge(await self._transport.post(target, headers, body))

        return await self._token_for(target.origin).use(request)

    async def _mint(self, origin: str) -> tuple[str, float]:
        claims = {"aud": origin, "sub": self._subject, "exp": int(time.time()) + _TOKEN_SECONDS}
        return jwt.encode(claims, self._key, "ES256"), _TOKEN_SECONDS - 3600


def encrypt(
    content: bytes,
    keys: dict[str, str],
    one_time_key: ec.EllipticCurvePrivateKey,
    salt: bytes | None = None,
) -> bytes:
    encrypted: bytes = http_ece.encrypt(
        content,
        salt=salt,
        private_key=one_time_key,
        dh=base64.urlsafe_b64decode(keys["p256dh"]),
        auth_secret=base64.urlsafe_b64decode(keys["auth"]),
        version="aes128gcm",
    )
    return encrypted


def judge(reply: Reply) -> Verdict:
    if reply.succeeded:
        return DELIVERED
    match reply.status:
        case 404 | 410:
            return reply.means(Kind.GONE)
        case 401 | 403:
            return reply.means(Kind.CREDENTIALS)
        case status if status >= 500 or status in (408, 429):
            return reply.means(Kind.LATER)
        case 400 | 413:
            return reply.means(Kind.REJECTED)
        case _:
            return reply.means(Kind.FAILED)
