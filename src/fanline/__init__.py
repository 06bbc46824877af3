"""Emit events in your transaction, and handle each of them once.

The names in `__all__`, and `fanline.testing`, are the supported interface.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = [
    "Call",
    "Consumer",
    "Event",
    "Exchange",
    "JobRun",
    "Permanent",
    "Retry",
    "RetryAfter",
    "SomeFailed",
    "Unavailable",
    "cancel",
    "cancel_async",
    "emit",
    "emit_async",
    "emit_many",
    "emit_many_async",
]
_MODULES = ("errors", "event", "sources", "middleware", "retry", "emitting", "jobs", "consumer")

if TYPE_CHECKING:
    from fanline.consumer import Consumer
    from fanline.emitting import cancel, cancel_async, emit, emit_async, emit_many, emit_many_async
    from fanline.errors import Permanent, RetryAfter, SomeFailed, Unavailable
    from fanline.event import Event
    from fanline.jobs import JobRun
    from fanline.middleware import Call
    from fanline.retry import Retry
    from fanline.sources import Exchange
else:

    def __getattr__(name):
        """Imports on first use, since every pytest run loads this package for its plugin."""
        if name in __all__:
            for module in _MODULES:
                if value := getattr(import_module(f"fanline.{module}"), name, None):
                    return globals().setdefault(name, value)
        raise AttributeError(f"module 'fanline' has no attribute {name!r}")

    def __dir__():
        return __all__
