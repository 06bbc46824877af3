"""What a provider's reply means. Each provider sorts its own into these kinds."""

import re
import time
from collections.abc import Mapping
from datetime import datetime
from enum import Enum, auto
from typing import Any, NamedTuple

import msgspec

from fanline.diagnosis import retry_after_seconds

MAX_RETRY_AFTER_SECONDS = 3600
OUTAGES = (408, 429, *range(500, 1000))


class Kind(Enum):
    DELIVERED = auto()
    GONE = auto()
    """The device is no more."""
    LATER = auto()
    """The destination is down, busy or limiting our rate."""
    FAILED = auto()
    """Another try may help, and a person should look if none does."""
    CREDENTIALS = auto()
    """Our own key or configuration was refused, which says nothing about the device."""
    MISMATCH = auto()
    """The device and our configuration do not belong together. Either may be at fault."""
    REJECTED = auto()
    """This request will never pass."""


class Verdict(NamedTuple):
    kind: Kind
    detail: str = ""
    wait: float = 0
    """Seconds to leave this address alone."""
    whole_destination: bool = False
    """The wait is for every address at the destination."""
    gone_at: datetime | None = None


class NoReply(Exception):
    """The request got no answer. The message holds no part of its URL."""


class Reply(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytes = b""

    def kind(self, statuses: Mapping[Kind, tuple[int, ...]]) -> Kind:
        """By a provider's table. A status that the table lacks is an ordinary failure."""
        if 200 <= self.status < 300:
            return Kind.DELIVERED
        return next((kind for kind in statuses if self.status in statuses[kind]), Kind.FAILED)

    def json(self, *path: str) -> Any:
        """The value at that path in the body, or None if there is none."""
        try:
            value = msgspec.json.decode(self.body)
        except (ValueError, RecursionError, msgspec.DecodeError):
            return None
        for key in path:
            value = value.get(key) if isinstance(value, dict) else None
        return value

    def means(
        self, kind: Kind, code: object = None, *, default_wait: float = 0, least_wait: float = 0
    ) -> Verdict:
        """Of the body only an error code is passed on, since the rest may echo a token."""
        if kind is Kind.DELIVERED:
            return Verdict(kind)
        named = isinstance(code, str) and re.fullmatch(r"[A-Za-z_]{1,40}", code)
        asked = retry_after_seconds(self.headers.get("retry-after", ""), time.time())
        wait = default_wait if asked is None else min(asked, MAX_RETRY_AFTER_SECONDS)
        detail = f"{self.status} {code}" if named else str(self.status)
        return Verdict(kind, detail, max(wait, least_wait))
