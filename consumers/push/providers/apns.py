"""Apple's push service, over HTTP/2, with a token signed by the team's key."""

import asyncio
import re
import time
from datetime import UTC, datetime
from urllib.parse import quote

import httpx
import jwt
from h2.exceptions import H2Error

from fanline.consumers.push.notification import TITLE, Notification
from fanline.consumers.push.providers import Options, Provider, choice
from fanline.consumers.push.providers.tokens import Token, p256_key
from fanline.consumers.push.replies import Kind, NoReply, Reply, Verdict
from fanline.errors import UsageError
from fanline.producers.url_guard import Allowlist

MAX_BYTES = 4096
# Apple refuses a token that is an hour old, and new ones more often than every 20 minutes.
_TOKEN_SECONDS = 40 * 60
_RENEWAL_GAP_SECONDS = 20 * 60
_SERVER_ERROR_WAIT_SECONDS = 15 * 60
_STATUSES = {
    Kind.GONE: (410,),
    Kind.CREDENTIALS: (401, 403),
    Kind.LATER: (429, *range(500, 1000)),
    Kind.REJECTED: (400, 404, 405, 413),  # A 404 is a bad path, and no word about the device.
}
_WRONG_TOPIC = ("BadTopic", "MissingTopic", "TopicDisallowed")


class Apns(Provider):
    def __post_init__(self) -> None:
        self._token = self._sandbox_token = self._token_of("push_apns_key")
        # Apple can limit a key to the sandbox or to production.
        if self.settings.has_all("apns_sandbox_key_file", "apns_sandbox_key_id"):
            self._sandbox_token = self._token_of("push_apns_sandbox_key")
        self._client = httpx.AsyncClient(
            http1=False,
            http2=True,
            verify=self.settings.tls_context(),
            trust_env=False,
            timeout=self.settings.push_timeout,  # It also drops a connection that went silent.
            limits=httpx.Limits(keepalive_expiry=600),  # Apple asks for lasting connections.
        )
        self.transport.push_async_callback(self._client.aclose)

    @staticmethod
    def check(address: str, options: Options, allowlist: Allowlist) -> tuple[str, Options]:
        if not re.fullmatch(r"([0-9A-Fa-f]{2}){16,256}", address):
            raise UsageError("An APNs address is the device token, 16 to 256 bytes in hexadecimal.")
        return address.lower(), choice(options, "environment", "production", "sandbox")

    def origin(self, notification: Notification) -> str:
        sandbox = notification.options.get("environment") == "sandbox"
        url = self.settings.push_apns_sandbox_url if sandbox else self.settings.push_apns_url
        return str(url).rstrip("/")

    async def send(self, notification: Notification) -> Verdict:
        url = f"{self.origin(notification)}/3/device/{quote(notification.address, safe='')}"
        body = notification.as_json(
            MAX_BYTES,
            lambda text: {"aps": {"alert": {"title": TITLE, "body": text}}, **notification.ids},
        )

        async def request(token: str) -> Verdict:
            headers = {
                "authorization": f"bearer {token}",
                "apns-topic": self.settings.push_apns_topic,
                "apns-push-type": "alert",
                "apns-collapse-id": notification.collapse_key,
                "apns-expiration": str(int(time.time()) + notification.ttl),
            }
            try:
                # A stream that hangs while others are answered never reaches the client's limit.
                async with asyncio.timeout(self.settings.push_timeout + 1):
                    response = await self._client.post(url, headers=headers, content=body)
            except (httpx.HTTPError, H2Error, OSError) as error:
                raise NoReply(f"no reply ({type(error).__name__})") from None
            return judge(Reply(response.status_code, response.headers, response.content))

        sandbox = notification.options.get("environment") == "sandbox"
        return await (self._sandbox_token if sandbox else self._token).use(request)

    def _token_of(self, setting: str) -> Token:
        key = p256_key(self.settings, f"{setting}_file")
        headers = {"kid": getattr(self.settings, f"{setting}_id")}

        async def mint() -> tuple[str, float]:
            claims = {"iss": self.settings.push_apns_team_id, "iat": int(time.time())}
            return jwt.encode(claims, key, "ES256", headers=headers), _TOKEN_SECONDS

        return Token(mint, renewal_gap=_RENEWAL_GAP_SECONDS)


def judge(reply: Reply) -> Verdict:
    kind, reason, gone_at_ms = reply.kind(_STATUSES), reply.json("reason"), reply.json("timestamp")
    # Also the answer to a token of the other environment. Registering again undoes it.
    if reply.status == 400 and reason == "BadDeviceToken":
        kind = Kind.GONE
    elif reason in _WRONG_TOPIC:
        kind = Kind.CREDENTIALS
    elif reason == "DeviceTokenNotForTopic":
        kind = Kind.MISMATCH
    elif reason == "IdleTimeout":
        kind = Kind.LATER
    wait = _SERVER_ERROR_WAIT_SECONDS if reply.status >= 500 else 0
    verdict = reply.means(kind, reason, default_wait=wait)
    if isinstance(gone_at_ms, int) and 0 < gone_at_ms < 10**14:
        return verdict._replace(gone_at=datetime.fromtimestamp(gone_at_ms / 1000, UTC))
    return verdict
