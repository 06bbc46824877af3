"""ntfy: the post's text, to the topic's URL."""

import base64
from dataclasses import dataclass, replace

from fanline.consumers.push.notification import TITLE, Notification, fit
from fanline.consumers.push.replies import DELIVERED, Kind, Reply, Verdict
from fanline.consumers.push.transport import Transport
from fanline.producers.url_guard import Allowlist, check_url

MAX_BYTES = 4095  # One byte more, and the server takes it for an attachment.
_REFILL_SECONDS = 5  # Its default rate limit, of which a 429 says nothing.


@dataclass(frozen=True)
class Ntfy:
    allowlist: Allowlist
    transport: Transport

    def origin(self, notification: Notification) -> str:
        return check_url(notification.address, self.allowlist).origin

    async def send(self, notification: Notification) -> Verdict:
        headers = {
            "content-type": "text/plain; charset=utf-8",
            "x-title": TITLE,
            "x-sequence-id": notification.collapse_key,
        }
        token = notification.options.get("token", "")
        if ":" in token:
            headers["authorization"] = f"Basic {base64.b64encode(token.encode()).decode()}"
        elif token:
            headers["authorization"] = f"Bearer {token}"
        # The server turns an empty message into the word "triggered".
        body = fit(notification.text.strip() or TITLE, MAX_BYTES, str.encode)
        target = check_url(notification.address, self.allowlist)
        return judge(await self.transport.post(target, headers, body), anonymous=not token)


def judge(reply: Reply, *, anonymous: bool = True) -> Verdict:
    if reply.succeeded:
        return DELIVERED
    match reply.status:
        case 429:  # Anonymous requests share one limit, that of our address.
            verdict = reply.means(Kind.LATER, default_wait=_REFILL_SECONDS)
            return replace(verdict, whole_destination=anonymous)
        case status if status >= 500 or status == 408:
            return reply.means(Kind.LATER)
        case 400 | 413:
            return reply.means(Kind.REJECTED)
        case _:  # 401 and 403 too: the token is that device's, and not ours.
            return reply.means(Kind.FAILED)
