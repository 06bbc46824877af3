"""Moved to `fanline.store`."""

from fanline.store.consumers import hand_to_first_subscribers
from fanline.store.unsubscribed import EXPIRE, MAX_TYPES, Unsubscribed, list_unsubscribed, trim

__all__ = [
    "EXPIRE",
    "MAX_TYPES",
    "Unsubscribed",
    "hand_to_first_subscribers",
    "list_unsubscribed",
    "trim",
]
