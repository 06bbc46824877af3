"""What is sent, and how it is cut to a provider's size."""

from bisect import bisect_right
from collections.abc import Callable
from datetime import datetime

import msgspec

TITLE = "New post"
_LONGEST_TTL_SECONDS = 28 * 24 * 3600  # FCM refuses more.


class Notification(msgspec.Struct, frozen=True, gc=False):
    post_id: int
    device_id: int
    user_id: int
    author_id: int
    created_at: datetime
    text: str
    provider: str
    address: str
    options: dict[str, str]
    checked_at: datetime
    waited: float
    """Seconds since it was planned."""
    lifetime: int
    """Seconds until it is too old to show."""

    def __repr__(self) -> str:  # Without the address and the options, which are secrets.
        return f"Notification(post_id={self.post_id}, device_id={self.device_id})"

    @property
    def collapse_key(self) -> str:
        """Lets a device replace a repeat. It is within every provider's length and alphabet."""
        return f"post-{self.post_id}"

    @property
    def ttl(self) -> int:
        """For how many seconds a service may hold it for a device that is offline."""
        return min(self.lifetime, _LONGEST_TTL_SECONDS)

    @property
    def ids(self) -> dict[str, str]:
        return {
            "post_id": str(self.post_id),
            "author_id": str(self.author_id),
            "user_id": str(self.user_id),
        }

    def as_json(self, limit: int, document: Callable[[str], object]) -> bytes:
        """The document around as much of the text as fits in `limit` bytes."""
        return fit(self.text, limit, lambda text: msgspec.json.encode(document(text)))


def fit(text: str, limit: int, encode: Callable[[str], bytes]) -> bytes:
    """The encoding of as much of `text` as fits in `limit` bytes, with an ellipsis if it is cut."""
    whole = encode(text)
    if len(whole) <= limit:
        return whole
    fitting = bisect_right(range(len(text)), limit, key=lambda n: len(encode(text[:n] + "…")))
    return encode(text[: max(fitting - 1, 0)] + "…")
