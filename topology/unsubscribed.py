"""Moved to `fanline.store`."""

from fanline.store.consumers import hand_to_first_subscribers
from fanline.store.unsubscribed import MAX_TYPES, Unsubscribed, list_unsubscribed, trim

EXPIRE = """
    DELETE FROM fanline.unsubscribed WHERE ctid = ANY(ARRAY(
        SELECT ctid FROM fanline.unsubscribed
        WHERE last_at < least(%(cutoff)s, now() - interval '1 hour')
        LIMIT %(rows)s FOR UPDATE SKIP LOCKED))
"""
__all__ = [
    "EXPIRE",
    "MAX_TYPES",
    "Unsubscribed",
    "hand_to_first_subscribers",
    "list_unsubscribed",
    "trim",
]
