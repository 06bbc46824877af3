"""Standard Webhooks: JSON, signed with the device's own secret."""

import base64
import hmac
import secrets
import time

from fanline import Permanent
from fanline.consumers.push.notification import Notification
from fanline.consumers.push.providers import Options, Provider, from_base64
from fanline.consumers.push.replies import Kind, Reply, Verdict
from fanline.errors import UsageError
from fanline.producers.url_guard import Allowlist, check_url

MAX_BYTES = 16 * 1024
_STATUSES = {
    Kind.GONE: (410,),
    # A 500 is more often the receiver's bug than an outage, so it fails and is seen. From 520 on,
    # a CDN says that the server behind it is down.
    Kind.LATER: (408, 429, 502, 503, 504, *range(520, 1000)),
    Kind.REJECTED: (413,),
}


class Webhook(Provider):
    @staticmethod
    def check(address: str, options: Options, allowlist: Allowlist) -> tuple[str, Options]:
        url, key = check_url(address, allowlist).url, secrets.token_bytes(32)
        if "secret" in options:
            prefix, _, encoded = options["secret"].partition("_")
            key = from_base64(encoded)
            # The URL-safe alphabet is refused, since a receiver's verifier would read another key.
            if prefix != "whsec" or not 24 <= len(key) <= 64 or {"-", "_"} & set(encoded):
                raise UsageError(
                    "The secret must be whsec_ and then 24 to 64 bytes in base64. Leave it out to "
                    "have one generated."
                )
        return url, {"secret": "whsec_" + base64.b64encode(key).decode()}

    async def send(self, notification: Notification) -> Verdict:
        if not (secret := notification.options.get("secret")):
            raise Permanent(f"Device {notification.device_id} has no secret. Register it with one.")
        fields = {
            "type": "post.created",
            "timestamp": notification.created_at,
            **notification.ids,
            "device_id": str(notification.device_id),
        }
        body = notification.as_json(MAX_BYTES, lambda text: fields | {"body": text})
        # With the device, because one endpoint may serve many users.
        message_id = f"{notification.collapse_key}-device-{notification.device_id}"
        now = str(int(time.time()))
        headers = {
            "content-type": "application/json",
            "webhook-id": message_id,
            "webhook-timestamp": now,
            "webhook-signature": signature(secret, message_id, now, body),
        }
        return judge(await self.transport.post(notification.address, headers, body))


def signature(secret: str, message_id: str, timestamp: str, body: bytes) -> str:
    key = base64.b64decode(secret.removeprefix("whsec_") + "==")
    digest = hmac.digest(key, f"{message_id}.{timestamp}.".encode() + body, "sha256")
    return f"v1,{base64.b64encode(digest).decode()}"


def judge(reply: Reply) -> Verdict:
    return reply.means(reply.kind(_STATUSES), default_wait=1 if reply.status == 429 else 0)
