"""ntfy: the post's text, to the topic's URL."""

import base64
import re

from fanline.consumers.push.notification import TITLE, Notification, fit
from fanline.consumers.push.providers import Options, Provider
from fanline.consumers.push.replies import MAX_RETRY_AFTER_SECONDS, OUTAGES, Kind, Reply, Verdict
from fanline.errors import UsageError
from fanline.producers.url_guard import Allowlist, check_url

MAX_BYTES = 4095  # One byte more, and the server takes it for an attachment.
_REFILL_SECONDS = 5  # Its default rate limit, of which a 429 says nothing.
_DAILY_LIMIT = 42908  # Its code for that.
# A refused token is that device's. It is not tried again, since after 30 refusals the server
# blocks every login from our address.
_STATUSES = {Kind.GONE: (401, 403), Kind.LATER: OUTAGES, Kind.REJECTED: (400, 413)}


class Ntfy(Provider):
    @staticmethod
    def check(address: str, options: Options, allowlist: Allowlist) -> tuple[str, Options]:
        target = check_url(address, allowlist)
        # No query: ntfy would take it as orders, such as to send a mail.
        if not re.fullmatch(r"[^?]*/[A-Za-z0-9_-]{1,64}", target.path):
            raise UsageError(
                "An ntfy address is the topic's URL, such as https://ntfy.sh/my-topic, with no "
                "query. A topic has 1 to 64 letters, digits, `-` and `_`."
            )
        if "token" in options and not re.fullmatch(r"[!-~][ -~]{0,511}", options["token"]):
            raise UsageError(
                "The token is an access token, or user:password, in 512 ASCII characters."
            )
        return target.url, options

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
        return judge(await self.transport.post(notification.address, headers, body))


def judge(reply: Reply) -> Verdict:
    if reply.status != 429:
        return reply.means(reply.kind(_STATUSES))
    wait = MAX_RETRY_AFTER_SECONDS if reply.json("code") == _DAILY_LIMIT else _REFILL_SECONDS
    # The limits are those of our address, with or without a token.
    return reply.means(Kind.LATER, default_wait=wait)._replace(whole_destination=True)
