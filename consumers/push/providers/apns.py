"""Apple's push service, over HTTP/2, with a token signed by the team's key."""

import asyncio
import time
from dataclasses import replace
from datetime import UTC, datetime
from urllib.parse import quote

import httpx
import jwt
import msgspec
from h2.exceptions import H2Error

from fanline.consumers.push.notification import TITLE, Notification, fit
from fanline.consumers.push.providers.tokens import Token, p256_key
from fanline.consumers.push.replies import DELIVERED, Kind, NoReply, Reply, Verdict
from fanline.consumers.push.settings import PushSettings
from fanline.consumers.push.transport import tls_context

MAX_BYTES = 4096
# Apple refuses a token that is an hour old, and new ones more often than every 20 minutes.
_TOKEN_SECONDS = 40 * 60
_RENEWAL_GAP_SECONDS = 20 * 60
_SERVER_ERROR_WAIT_SECONDS = 15 * 60
_WRONG_TOPIC = ("BadTopic", "MissingTopic", "TopicDisallowed", "DeviceTokenNotForTopic")


class Apns:
    def __init__(self, settings: PushSettings) -> None:
        self._settings = settings
        self._key = p256_key(settings, "push_apns_key_file")
        self._token = Token(self._mint, renewal_gap=_RENEWAL_GAP_SECONDS)
        self._production = str(settings.push_apns_url).rstrip("/")
        self._sandbox = str(settings.push_apns_sandbox_url).rstrip("/")
        self._client = httpx.AsyncClient(
            http1=False,
            http2=True,
            verify=tls_context(settings),
            trust_env=False,
            timeout=settings.push_timeout,  # This one also drops a connection that went silent.
            limits=httpx.Limits(keepalive_expiry=600),  # Apple asks for lasting connections.
        )

    def origin(self, notification: Notification) -> str:
        sandbox = notification.options.get("environment") == "sandbox"
        return self._sandbox if sandbox else self._production

    async def send(self, notification: Notification) -> Verdict:
        def encode(text: str) -> bytes:
            alert = {"title": TITLE, "body": text}
            return msgspec.json.encode({"aps": {"alert": alert}, **notification.ids})

        url = f"{self.origin(notification)}/3/device/{quote(notification.address, safe='')}"
        body = fit(notification.text, MAX_BYTES, encode)

        async def request(token: str) -> Verdict:
            headers = {
                "authorization": f"bearer {token}",
                "apns-topic": self._settings.push_apns_topic,
                "apns-push-type": "alert",
                "apns-collapse-id": notification.collapse_key,
                "apns-expiration": str(int(time.time()) + notification.ttl),
            }
            return judge(await self._post(url, headers, body))

        return await self._token.use(request)

    async def aclose(self) -> None:
        await self._client.aclose()

    async def _post(self, url: str, headers: dict[str, str], body: bytes) -> Reply:
        try:
            # A stream that hangs while others are answered never reaches the client's own limit.
            async with asyncio.timeout(self._settings.push_timeout + 1):
                response = await self._client.post(url, headers=headers, content=body)
        except (httpx.HTTPError, H2Error, OSError) as error:
            raise NoReply(f"no reply ({type(error).__name__})") from None
        return Reply(response.status_code, response.headers, response.content)

    async def _mint(self) -> tuple[str, float]:
        claims = {"iss": self._settings.push_apns_team_id, "iat": int(time.time())}
        headers = {"kid": self._settings.push_apns_key_id}
        return jwt.encode(claims, self._key, "ES256", headers=headers), _TOKEN_SECONDS


def judge(reply: Reply) -> Verdict:
    if reply.succeeded:
        return DELIVERED
    reason = reply.json("reason")
    match reply.status:
        case 410:
            return replace(reply.means(Kind.GONE, reason), gone_at=_moment(reply.json("timestamp")))
        # Also the answer to a token of the other environment. Registering again undoes it.
        case 400 if reason == "BadDeviceToken":
            return reply.means(Kind.GONE, reason)
        case status if status in (401, 403) or reason in _WRONG_TOPIC:
            return reply.means(Kind.CREDENTIALS, reason)
        case status if status == 429 or reason == "IdleTimeout":
            return reply.means(Kind.LATER, reason)
        case status if status >= 500:
            return reply.means(Kind.LATER, reason, default_wait=_SERVER_ERROR_WAIT_SECONDS)
        case 400 | 404 | 405 | 413:  # A 404 is a bad path, and no word about the device.
            return reply.means(Kind.REJECTED, reason)
        case _:
            return reply.means(Kind.FAILED, reason)


def _moment(milliseconds: object) -> datetime | None:
    if isinstance(milliseconds, int) and 0 < milliseconds < 10**14:
        return datetime.fromtimestamp(milliseconds / 1000, UTC)
    return None
