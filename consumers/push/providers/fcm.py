"""Firebase Cloud Messaging, HTTP v1, with a service account's OAuth token."""

import re
import time
from contextlib import suppress
from urllib.parse import quote, urlencode

import jwt
import msgspec
from cryptography.hazmat.primitives.asymmetric.rsa import RSAPrivateKey

from fanline.consumers.push.notification import TITLE, Notification
from fanline.consumers.push.providers import Options, Provider, choice
from fanline.consumers.push.providers.tokens import NoToken, Token, private_key
from fanline.consumers.push.replies import OUTAGES, Kind, Reply, Verdict
from fanline.errors import UsageError
from fanline.producers.url_guard import Allowlist

MAX_BYTES = 4096
_SCOPE = "https://www.googleapis.com/auth/firebase.messaging"
_LEAST_WAIT_SECONDS = 10
_STATUSES = {
    Kind.CREDENTIALS: (401, 403, 404),  # A 404 other than UNREGISTERED is about the project.
    Kind.LATER: OUTAGES,
    Kind.REJECTED: (400, 413),
}


class _ServiceAccount(msgspec.Struct):
    project_id: str
    client_email: str
    private_key: str
    private_key_id: str = ""
    token_uri: str = "https://oauth2.googleapis.com/token"


class Fcm(Provider):
    def __post_init__(self) -> None:
        self._account, self._key = _read_account(self.settings.read("push_fcm_key_file"))
        self._origin = str(self.settings.push_fcm_url).rstrip("/")
        self._url = f"{self._origin}/v1/projects/{quote(self._account.project_id)}/messages:send"
        self._token = Token(self._mint, renewal_gap=60)

    @staticmethod
    def check(address: str, options: Options, allowlist: Allowlist) -> tuple[str, Options]:
        if not re.fullmatch(r"[A-Za-z0-9_:.-]{1,2048}", address):
            raise UsageError(
                "An FCM address is a registration token or an installation id: up to 2048 letters, "
                "digits and `_:.-`."
            )
        return address, choice(options, "address_type", "token", "fid")

    def origin(self, notification: Notification) -> str:
        return self._origin

    async def send(self, notification: Notification) -> Verdict:
        message = {
            notification.options.get("address_type", "token"): notification.address,
            "data": notification.ids,
            # A tag and no collapse_key: a device holds only four of those at a time.
            "android": {
                "ttl": f"{notification.ttl}s",
                "notification": {"tag": notification.collapse_key},
            },
            "apns": {
                "headers": {
                    "apns-collapse-id": notification.collapse_key,
                    "apns-expiration": str(int(time.time()) + notification.ttl),
                }
            },
            "webpush": {"headers": {"TTL": str(notification.ttl)}},
        }
        body = notification.as_json(
            MAX_BYTES,
            lambda text: {"message": message | {"notification": {"title": TITLE, "body": text}}},
        )

        async def request(token: str) -> Verdict:
            headers = {"authorization": f"Bearer {token}", "content-type": "application/json"}
            return judge(await self.transport.post(self._url, headers, body, guarded=False))

        return await self._token.use(request)

    async def _mint(self) -> tuple[str, float]:
        """The grant of RFC 7523. Google's own library would block the event loop for it."""
        account, now = self._account, int(time.time())
        claims = {"iss": account.client_email, "scope": _SCOPE, "aud": account.token_uri}
        times, key_id = {"iat": now, "exp": now + 3600}, {"kid": account.private_key_id}
        assertion = jwt.encode(claims | times, self._key, "RS256", headers=key_id)
        form = {"grant_type": "urn:ietf:params:oauth:grant-type:jwt-bearer", "assertion": assertion}
        headers = {"content-type": "application/x-www-form-urlencoded"}
        body = urlencode(form).encode()
        reply = await self.transport.post(account.token_uri, headers, body, guarded=False)
        token, seconds = reply.json("access_token"), reply.json("expires_in")
        if reply.status == 200 and isinstance(token, str) and isinstance(seconds, int):
            return token, seconds * 0.9
        kind = Kind.CREDENTIALS if reply.status in (400, 401, 403) else Kind.LATER
        raise NoToken(reply.means(kind, reply.json("error"), least_wait=_LEAST_WAIT_SECONDS))


def judge(reply: Reply) -> Verdict:
    kind, code = reply.kind(_STATUSES), reply.json("error", "status")
    given = reply.json("error", "details")
    details = [each for each in given if isinstance(each, dict)] if isinstance(given, list) else []
    own_code = next((each["errorCode"] for each in details if "errorCode" in each), None)
    blames_payload = any(str(each.get("@type")).endswith("rpc.BadRequest") for each in details)
    code = own_code or code
    if kind is Kind.LATER:
        wait = 60 if reply.status == 429 else 0
        return reply.means(kind, code, default_wait=wait, least_wait=_LEAST_WAIT_SECONDS)
    is_bad_token = (reply.status, own_code, blames_payload) == (400, "INVALID_ARGUMENT", False)
    if is_bad_token or (reply.status, code) == (404, "UNREGISTERED"):
        kind = Kind.GONE
    return reply.means(Kind.MISMATCH if code == "SENDER_ID_MISMATCH" else kind, code)


def _read_account(content: bytes) -> tuple[_ServiceAccount, RSAPrivateKey]:
    with suppress(ValueError, msgspec.DecodeError):
        account = msgspec.json.decode(content, type=_ServiceAccount)
        if isinstance(key := private_key(account.private_key.encode()), RSAPrivateKey):
            return account, key
    raise UsageError(
        "FANLINE_PUSH_FCM_KEY_FILE names no service account's key. Use the JSON file from the "
        "Firebase console, under Project settings, Service accounts."
    )
