"""Emit events in your transaction, and handle each of them once.

The names in `__all__`, and `fanline.testing`, are the supported interface.
"""

from fanline.consumer import Consumer
from fanline.errors import Permanent, RetryAfter, Unavailable
from fanline.event import Event
from fanline.jobs import JobRun
from fanline.outbox import emit, emit_async, emit_many, emit_many_async
from fanline.retry import Retry

__all__ = [
    "Consumer",
    "Event",
    "JobRun",
    "Permanent",
    "Retry",
    "RetryAfter",
    "Unavailable",
    "emit",
    "emit_async",
    "emit_many",
    "emit_many_async",
]
