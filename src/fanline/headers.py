"""The headers that an app gives its events, apart from those of fanline and of the broker."""

import re
import sys
from collections.abc import Mapping
from typing import Any

import msgspec

from fanline.errors import UsageError
from fanline.event import is_name

MAX_HEADER_BYTES = 4096
"""Of all that one event has, as JSON. The outbox has room for fanline's own beside them."""
RESERVED = (
    "^(CC$|BCC$|retry-tier$|fanline-|x-death|x-first-death|x-last-death|x-delivery|x-acquired)"
)
"""For Python and for PostgreSQL. RabbitMQ routes by the first two."""
is_reserved = re.compile(RESERVED).match


def checked(headers: Mapping[str, str]) -> dict[str, str]:
    if not isinstance(headers, Mapping):
        raise UsageError('headers= takes a dict of texts, such as {"tenant": "acme"}.')
    for name, value in headers.items():
        if not is_name(name, 255) or is_reserved(name):
            raise UsageError(
                f"{name!r:.80} cannot name a header. Use 1 to 255 bytes of text, other than the "
                "names that RabbitMQ and fanline use."
            )
        if value != "" and not is_name(value, sys.maxsize):
            raise UsageError(f"The header {name!r:.80} must be text, without NUL. Use `str()`.")
    plain = {str.__str__(name): str.__str__(value) for name, value in headers.items()}
    if (size := len(msgspec.json.encode(plain))) > MAX_HEADER_BYTES:
        raise UsageError(
            f"The headers are {size:,} bytes as JSON, above the limit of {MAX_HEADER_BYTES:,}. "
            "Put the larger ones into the data."
        )
    return plain


def of_the_app(headers: Mapping[Any, Any]) -> dict[str, str]:
    """Those of a message that its handler sees. Another publisher's numbers become text."""
    return {
        name: str(value).lower() if isinstance(value, bool) else str(value)
        for name, value in headers.items()
        if isinstance(name, str) and isinstance(value, str | int | float) and not is_reserved(name)
    }
