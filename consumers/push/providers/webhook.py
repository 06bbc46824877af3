"""Standard Webhooks: JSON, signed with the device's own secret."""

from dataclasses import dataclass
from datetime import UTC, datetime

import msgspec
from standardwebhooks import Webhook

from fanline import Permanent
from fanline.consumers.push.notification import Notification, fit
from fanline.consumers.push.replies import DELIVERED, Kind, Reply, Verdict
from fanline.consumers.push.transport import Transport
from fanline.producers.url_guard import Allowlist, check_url

MAX_BYTES = 16 * 1024


@dataclass(frozen=True)
class Webhooks:
    allowlist: Allowlist
    transport: Transport

    def origin(self, notification: Notification) -> str:
        return check_url(notification.address, self.allowlist).origin

    async def send(self, notification: Notification) -> Verdict:
        if not (secret := notification.options.get("secret")):
            raise Permanent(f"Device {notification.device_id} has no secret. Register it with one.")
        fields = {
            "type": "post.created",
            "timestamp": notification.created_at,
            **notification.ids,
            "device_id": str(notification.device_id),
        }
        body = fit(
            notification.text, MAX_BYTES, lambda text: msgspec.json.encode(fields | {"body": text})
        )
        # With the device, because one endpoint may serve many users.
        message_id = f"{notification.collapse_key}-device-{notification.device_id}"
        now = datetime.now(UTC)
        headers = {
            "content-type": "application/json",
            "webhook-id": message_id,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": Webhook(secret).sign(message_id, now, body),
        }
        target = check_url(notification.address, self.allowlist)
        return judge(await self.transport.post(target, headers, body))


def judge(reply: Reply) -> Verdict:
    if reply.succeeded:
        return DELIVERED
    match reply.status:
        case 410:
            return reply.means(Kind.GONE)
        case 413:
            return reply.means(Kind.REJECTED)
        case 429:
            return reply.means(Kind.LATER, default_wait=1)
        # From 520 on they are a CDN's words for a server behind it that is down.
        case status if status in (408, 502, 503, 504) or status >= 520:
            return reply.means(Kind.LATER)
        case _:  # A 500 is more often the receiver's bug than an outage, so it should be seen.
            return reply.means(Kind.FAILED)
