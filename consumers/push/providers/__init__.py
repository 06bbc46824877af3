"""The five ways to reach a device. Each builds its request and sorts its replies."""

from contextlib import AsyncExitStack
from typing import TYPE_CHECKING, Protocol

from fanline.consumers.push.notification import Notification
from fanline.consumers.push.replies import Verdict
from fanline.consumers.push.settings import PushSettings
from fanline.producers.url_guard import Allowlist

if TYPE_CHECKING:
    from fanline.consumers.push.transport import Transport

KEY_SETTINGS = {
    "webpush": "FANLINE_PUSH_VAPID_KEY_FILE and FANLINE_PUSH_VAPID_SUBJECT",
    "fcm": "FANLINE_PUSH_FCM_KEY_FILE",
    "apns": "FANLINE_PUSH_APNS_KEY_FILE, _KEY_ID, _TEAM_ID and _TOPIC",
}


class Provider(Protocol):
    def origin(self, notification: Notification) -> str:
        """The destination, which is safe to log. Raises `ForbiddenUrl`."""

    async def send(self, notification: Notification) -> Verdict:
        """Raises `NoReply` and `ForbiddenUrl`."""


def open_providers(
    settings: PushSettings, allowlist: Allowlist, transport: "Transport", stack: AsyncExitStack
) -> dict[str, Provider]:
    """Those that are set up. The others, and their libraries, are never loaded."""
    from fanline.consumers.push.providers.ntfy import Ntfy
    from fanline.consumers.push.providers.webhook import Webhooks

    providers: dict[str, Provider] = {
        "webhook": Webhooks(allowlist, transport),
        "ntfy": Ntfy(allowlist, transport),
    }
    if settings.has_all("push_vapid_key_file", "push_vapid_subject"):
        from fanline.consumers.push.providers.webpush import WebPush

        providers["webpush"] = WebPush(settings, allowlist, transport)
    if settings.push_fcm_key_file:
        from fanline.consumers.push.providers.fcm import Fcm

        providers["fcm"] = Fcm(settings, transport)
    if settings.has_all(*(f"push_apns_{x}" for x in ("key_file", "key_id", "team_id", "topic"))):
        from fanline.consumers.push.providers.apns import Apns

        providers["apns"] = apns = Apns(settings)
        stack.push_async_callback(apns.aclose)
    return providers
