"""The ways to reach a device.

To add one, write a `Provider` in a module of this package, and list it in `PROVIDERS`. A migration
must add its name to the check on `devices.provider`. Keys go into `PushSettings`, and new options
into the request model of `producers/devices.py`.
"""

import base64
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from fanline.consumers.push.notification import Notification
from fanline.consumers.push.replies import Verdict
from fanline.consumers.push.settings import PushSettings
from fanline.errors import UsageError
from fanline.producers.url_guard import Allowlist, check_url

if TYPE_CHECKING:
    from fanline.consumers.push.transport import Transport

Options = dict[str, str]


@dataclass
class Provider(ABC):
    settings: PushSettings
    transport: "Transport"

    def __post_init__(self) -> None:  # noqa: B027 - Not all have keys.
        """Reads the provider's keys. Raises `UsageError` for a bad setting."""

    @staticmethod
    @abstractmethod
    def check(address: str, options: Options, allowlist: Allowlist) -> tuple[str, Options]:
        """A new device's fields as they are stored. Raises `UsageError`, which quotes no secret."""

    def origin(self, notification: Notification) -> str:
        """The destination, which is safe to log. Raises `ForbiddenUrl`."""
        return check_url(notification.address, self.transport.allowlist).origin

    @abstractmethod
    async def send(self, notification: Notification) -> Verdict:
        """Raises `NoReply` and `ForbiddenUrl`."""


class Entry(NamedTuple):
    path: str
    """The module and class. They are loaded on first use, since their libraries are large."""
    options: tuple[str, ...]
    """What a device may have beside its address."""
    settings: tuple[str, ...] = ()
    """What the worker needs, without the prefix `push_`."""

    @cache  # noqa: B019 - The entries live as long as the process.
    def load(self) -> type[Provider]:
        provider: type[Provider] = pkgutil.resolve_name(f"{__name__}.{self.path}")
        return provider

    @property
    def variables(self) -> str:
        return " and ".join(f"FANLINE_PUSH_{name.upper()}" for name in self.settings)


PROVIDERS = {
    "webhook": Entry("webhook:Webhook", ("secret",)),
    "webpush": Entry("webpush:WebPush", ("p256dh", "auth"), ("vapid_key_file", "vapid_subject")),
    "ntfy": Entry("ntfy:Ntfy", ("token",)),
    "fcm": Entry("fcm:Fcm", ("address_type",), ("fcm_key_file",)),
    "apns": Entry(
        "apns:Apns",
        ("environment",),
        ("apns_key_file", "apns_key_id", "apns_team_id", "apns_topic"),
    ),
}
OPTION_NAMES = tuple(name for entry in PROVIDERS.values() for name in entry.options)


def check_device(
    provider: str, address: str, options: Mapping[str, str | None], allowlist: Allowlist
) -> tuple[str, str, Options]:
    """The same three as they are stored. An empty option counts as one left out. It asks no DNS."""
    provider = provider.strip().lower()
    if not (entry := PROVIDERS.get(provider)):
        raise UsageError(f"The provider is unknown. Use one of {', '.join(PROVIDERS)}.")
    given = {name: value.strip() for name, value in options.items() if value and value.strip()}
    if foreign := sorted(given.keys() - entry.options):
        raise UsageError(
            f"The provider {provider} has no field {foreign[0]!r:.40}. Beside the address it "
            f"takes {' and '.join(entry.options)}."
        )
    return provider, *entry.load().check(address.strip(), given, allowlist)


def choice(options: Options, name: str, default: str, other: str) -> Options:
    chosen = options.get(name, default).lower()
    if chosen not in (default, other):
        raise UsageError(f"The {name} is unknown. Use {default} or {other}.")
    return {name: chosen}


def from_base64(text: str) -> bytes:
    """Of either alphabet, padded or not. Empty if it is no base64."""
    bare = text.rstrip("=")
    try:
        return base64.b64decode(bare + "=" * (-len(bare) % 4), altchars="-_", validate=True)
    except ValueError:
        return b""
