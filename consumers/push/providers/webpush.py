"""Web Push (RFC 8030), encrypted for the browser (RFC 8291) and signed with VAPID (RFC 8292)."""

import base64
import time
from functools import lru_cache, partial

import http_ece
import jwt
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from fanline.consumers.push.notification import TITLE, Notification
from fanline.consumers.push.providers import Options, Provider, from_base64
from fanline.consumers.push.providers.tokens import Token, p256_key
from fanline.consumers.push.replies import OUTAGES, Kind, Reply, Verdict
from fanline.errors import UsageError
from fanline.producers.url_guard import Allowlist, check_url

MAX_BYTES = 2600  # Firefox on a phone may take only 2,744 once it is encrypted.
_TOKEN_SECONDS = 12 * 3600  # Half the most that is allowed, which leaves room for a wrong clock.
_STATUSES = {
    Kind.GONE: (404, 410),
    Kind.CREDENTIALS: (401, 403),
    Kind.LATER: OUTAGES,
    Kind.REJECTED: (400, 413),
}


class WebPush(Provider):
    def __post_init__(self) -> None:
        if not self.settings.push_vapid_subject.startswith(("mailto:", "https://")):
            raise UsageError(
                "FANLINE_PUSH_VAPID_SUBJECT is how a push service reaches you. Write it like "
                "mailto:ops@example.com or https://example.com."
            )
        self._key = p256_key(self.settings, "push_vapid_key_file")
        point = self._key.public_key().public_bytes(Encoding.X962, PublicFormat.UncompressedPoint)
        self._public_key = base64.urlsafe_b64encode(point).decode().rstrip("=")
        self._token_for = lru_cache(1024)(
            lambda origin: Token(partial(self._mint, origin), renewal_gap=60)
        )

    @staticmethod
    def check(address: str, options: Options, allowlist: Allowlist) -> tuple[str, Options]:
        url = check_url(address, allowlist).url
        keys = {name: from_base64(options.get(name, "")) for name in ("p256dh", "auth")}
        try:
            ec.EllipticCurvePublicKey.from_encoded_point(ec.SECP256R1(), keys["p256dh"])
        except ValueError:
            keys["p256dh"] = b""
        if len(keys["p256dh"]) != 65 or len(keys["auth"]) != 16:
            raise UsageError(
                "Web Push needs the subscription's keys in base64url: p256dh, a P-256 point of 65 "
                "bytes, and auth, 16 bytes. Pass them as PushSubscription.toJSON() gives them."
            )
        return url, {name: base64.urlsafe_b64encode(key).decode() for name, key in keys.items()}

    async def send(self, notification: Notification) -> Verdict:
        fields = {"title": TITLE, "tag": notification.collapse_key, **notification.ids}
        content = notification.as_json(MAX_BYTES, lambda text: fields | {"body": text})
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
            return judge(await self.transport.post(notification.address, headers, body))

        return await self._token_for(self.origin(notification)).use(request)

    async def _mint(self, origin: str) -> tuple[str, float]:
        expires = int(time.time()) + _TOKEN_SECONDS
        claims = {"aud": origin, "sub": self.settings.push_vapid_subject, "exp": expires}
        return jwt.encode(claims, self._key, "ES256"), _TOKEN_SECONDS - 3600


def encrypt(
    content: bytes, keys: Options, own_key: ec.EllipticCurvePrivateKey, salt: bytes | None = None
) -> bytes:
    point, auth = from_base64(keys["p256dh"]), from_base64(keys["auth"])
    encrypted: bytes = http_ece.encrypt(
        content, salt=salt, private_key=own_key, dh=point, auth_secret=auth, version="aes128gcm"
    )
    return encrypted


def judge(reply: Reply) -> Verdict:
    return reply.means(reply.kind(_STATUSES))
