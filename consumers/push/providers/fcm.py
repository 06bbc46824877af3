"""Firebase Cloud Messaging, HTTP v1, with a service account's OAuth token."""

import time
from urllib.parse import quote, urlencode

import jwt
import msgspec
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.rsa import RSAPrivateKey
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from fanline.consumers.push.notification import TITLE, Notification, fit
from fanline.consumers.push.providers.tokens import Token
from fanline.consumers.push.replies import DELIVERED, Kind, Reply, Verdict
from fanline.consumers.push.settings import PushSettings
from fanline.consumers.push.transport import Transport
from fanline.errors import UsageError

MAX_BYTES = 4096
_SCOPE = "https://www.googleapis.com/auth/firebase.messaging"
_LEAST_WAIT_SECONDS = 10


class _ServiceAccount(msgspec.Struct):
    project_id: str
    client_email: str
    private_key: str
    private_key_id: str = ""
    token_uri: str = "https://oauth2.googleapis.com/token"


class _NoToken(Exception):
    def __init__(self, verdict: Verdict) -> None:
        self.verdict = verdict


class Fcm:
    def __init__(self, settings: PushSettings, transport: Transport) -> None:
        self._transport = transport
        self._account, self._key = _read_account(settings.read("push_fcm_key_file"))
        self._origin = str(settings.push_fcm_url).rstrip("/")
        self._url = f"{self._origin}/v1/projects/{quote(self._account.project_id)}/messages:send"
        self._token = Token(self._mint, renewal_gap=60)

    def origin(self, notification: Notification) -> str:
        return self._origin

    async def send(self, notification: Notification) -> Verdict:
        def encode(text: str) -> bytes:
            key = notification.collapse_key
            message = {
                notification.options.get("address_type", "token"): notification.address,
                "notification": {"title": TITLE, "body": text},
                "data": notification.ids,
                # A tag and no collapse_key: a device holds only four of those at a time.
                "android": {"ttl": f"{notification.ttl}s", "notification": {"tag": key}},
                "apns": {"headers": {"apns-collapse-id": key}},
            }
            return msgspec.json.encode({"message": message})

        body = fit(notification.text, MAX_BYTES, encode)

        async def request(token: str) -> Verdict:
            headers = {"authorization": f"Bearer {token}", "content-type": "application/json"}
            return judge(await self._transport.post_unguarded(self._url, headers, body))

        try:
            return await self._token.use(request)
        except _NoToken as refusal:
            return refusal.verdict

    async def _mint(self) -> tuple[str, float]:
        """The grant of RFC 7523. Google's own library would block the event loop for it."""
        account, now = self._account, int(time.time())
        claims = {"iss": account.client_email, "scope": _SCOPE, "aud": account.token_uri}
        assertion = jwt.encode(
            claims | {"iat": now, "exp": now + 3600},
            self._key,
            "RS256",
            headers={"kid": account.private_key_id},
        )
        form = {"grant_type": "urn:ietf:params:oauth:grant-type:jwt-bearer", "assertion": assertion}
        reply = await self._transport.post_unguarded(
            account.token_uri,
            {"content-type": "application/x-www-form-urlencoded"},
            urlencode(form).encode(),
        )
        token, seconds = reply.json("access_token"), reply.json("expires_in")
        if reply.succeeded and isinstance(token, str) and isinstance(seconds, int):
            return token, seconds * 0.9
        kind = Kind.CREDENTIALS if reply.status in (400, 401, 403) else Kind.LATER
        raise _NoToken(reply.means(kind, reply.json("error"), least_wait=_LEAST_WAIT_SECONDS))


def judge(reply: Reply) -> Verdict:
    if reply.succeeded:
        return DELIVERED
    code = _error_code(reply)
    match reply.status:
        case 404 if code == "UNREGISTERED":
            return reply.means(Kind.GONE, code)
        case 401 | 403 | 404:  # Any other 404 is about the project.
            return reply.means(Kind.CREDENTIALS, code)
        case 429:
            return reply.means(Kind.LATER, code, default_wait=60, least_wait=_LEAST_WAIT_SECONDS)
        case status if status >= 500 or status == 408:
            return reply.means(Kind.LATER, code, least_wait=_LEAST_WAIT_SECONDS)
        case 400 | 413:  # INVALID_ARGUMENT may blame the payload, so the device stays.
            return reply.means(Kind.REJECTED, code)
        case _:
            return reply.means(Kind.FAILED, code)


def _error_code(reply: Reply) -> object:
    details = reply.json("error", "details")
    for detail in details if isinstance(details, list) else ():
        if isinstance(detail, dict) and "errorCode" in detail:
            return detail["errorCode"]
    return reply.json("error", "status")


def _read_account(content: bytes) -> tuple[_ServiceAccount, RSAPrivateKey]:
    try:
        account = msgspec.json.decode(content, type=_ServiceAccount)
        key = load_pem_private_key(account.private_key.encode(), password=None)
    except (ValueError, TypeError, UnsupportedAlgorithm, msgspec.DecodeError):
        key = None
    if not isinstance(key, RSAPrivateKey):
        raise UsageError(
            "FANLINE_PUSH_FCM_KEY_FILE names no service account's key. Use the JSON file from the "
            "Firebase console, under Project settings, Service accounts."
        )
    return account, key
