"""Checks one device's fields, alike for a request and for an imported row. It asks no DNS."""

import base64
import re
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from fanline.errors import UsageError
from fanline.producers.url_guard import Allowlist, check_url

Options = dict[str, str]


@dataclass(frozen=True)
class CheckedDevice:
    provider: str
    address: str = field(repr=False)
    options: Options = field(repr=False)


def check_device(
    provider: str, address: str, options: Mapping[str, str | None], allowlist: Allowlist
) -> CheckedDevice:
    """Raises `UsageError`, which quotes no secret. An empty option counts as one left out."""
    provider = provider.strip().lower()
    if provider not in _PROVIDERS:
        raise UsageError(f"The provider is unknown. Use one of {', '.join(_PROVIDERS)}.")
    check, known = _PROVIDERS[provider]
    given = {name: value.strip() for name, value in options.items() if value and value.strip()}
    if foreign := sorted(given.keys() - known):
        raise UsageError(
            f"The provider {provider} has no field {foreign[0]!r:.40}. Beside the address it "
            f"takes {' and '.join(known)}."
        )
    return CheckedDevice(provider, *check(address.strip(), given, allowlist))


def _webhook(address: str, given: Options, allowlist: Allowlist) -> tuple[str, Options]:
    url = check_url(address, allowlist).url
    if "secret" not in given:
        key = secrets.token_bytes(32)
    else:
        prefix, _, encoded = given["secret"].partition("_")
        key = _from_base64(encoded)
        # The URL-safe alphabet is refused, since a receiver's verifier would read another key.
        if prefix != "whsec" or not 24 <= len(key) <= 64 or {"-", "_"} & set(encoded):
            raise UsageError(
                "The secret must be whsec_ and then 24 to 64 bytes in base64. Leave it out to "
                "have one generated."
            )
    return url, {"secret": "whsec_" + base64.b64encode(key).decode()}


def _webpush(address: str, given: Options, allowlist: Allowlist) -> tuple[str, Options]:
    from cryptography.hazmat.primitives.asymmetric import ec

    url = check_url(address, allowlist).url
    point, auth = _from_base64(given.get("p256dh", "")), _from_base64(given.get("auth", ""))
    try:
        ec.EllipticCurvePublicKey.from_encoded_point(ec.SECP256R1(), point)
    except ValueError:
        point = b""
    if len(point) != 65 or len(auth) != 16:
        raise UsageError(
            "Web Push needs the subscription's keys in base64url: p256dh, a P-256 point of 65 "
            "bytes, and auth, 16 bytes. Pass them as PushSubscription.toJSON() gives them."
        )
    keys = {"p256dh": point, "auth": auth}
    return url, {name: base64.urlsafe_b64encode(key).decode() for name, key in keys.items()}


def _ntfy(address: str, given: Options, allowlist: Allowlist) -> tuple[str, Options]:
    target = check_url(address, allowlist)
    # No query: ntfy would take it as orders, such as to send a mail.
    if not re.fullmatch(r"[^?]*/[A-Za-z0-9_-]{1,64}", target.path):
        raise UsageError(
            "An ntfy address is the topic's URL, such as https://ntfy.sh/my-topic, with no query. "
            "A topic has 1 to 64 letters, digits, `-` and `_`."
        )
    if "token" in given and not re.fullmatch(r"[!-~][ -~]{0,511}", given["token"]):
        raise UsageError("The token is an access token, or user:password, in 512 ASCII characters.")
    return target.url, given


def _fcm(address: str, given: Options, _: Allowlist) -> tuple[str, Options]:
    if not re.fullmatch(r"[A-Za-z0-9_:.-]{1,2048}", address):
        raise UsageError(
            "An FCM address is a registration token or an installation id: up to 2048 letters, "
            "digits and `_:.-`."
        )
    return address, _choice(given, "address_type", "token", "fid")


def _apns(address: str, given: Options, _: Allowlist) -> tuple[str, Options]:
    if not re.fullmatch(r"([0-9A-Fa-f]{2}){16,256}", address):
        raise UsageError("An APNs address is the device token, 16 to 256 bytes in hexadecimal.")
    return address.lower(), _choice(given, "environment", "production", "sandbox")


def _choice(given: Options, name: str, default: str, other: str) -> Options:
    chosen = given.get(name, default).lower()
    if chosen not in (default, other):
        raise UsageError(f"The {name} is unknown. Use {default} or {other}.")
    return {name: chosen}


def _from_base64(text: str) -> bytes:
    """Of either alphabet, padded or not. Empty if it is no base64."""
    bare = text.rstrip("=")
    try:
        return base64.b64decode(bare + "=" * (-len(bare) % 4), altchars="-_", validate=True)
    except ValueError:
        return b""


_Check = Callable[[str, Options, Allowlist], tuple[str, Options]]
_PROVIDERS: dict[str, tuple[_Check, tuple[str, ...]]] = {
    "webhook": (_webhook, ("secret",)),
    "webpush": (_webpush, ("p256dh", "auth")),
    "ntfy": (_ntfy, ("token",)),
    "fcm": (_fcm, ("address_type",)),
    "apns": (_apns, ("environment",)),
}
OPTION_NAMES = tuple(name for _, names in _PROVIDERS.values() for name in names)
