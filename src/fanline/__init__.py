"""Emit events in your transaction, and handle each of them once.

The names in `__all__`, and `fanline.testing`, are the supported interface.
"""

from importlib import import_module
from typing import TYPE_CHECKING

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

if TYPE_CHECKING:
    from fanline.consumer import Consumer
    from fanline.emitting import emit, emit_async, emit_many, emit_many_async
    from fanline.errors import Permanent, RetryAfter, Unavailable
    from fanline.event import Event
    from fanline.jobs import JobRun
    from fanline.retry import Retry
else:
    # Loaded on first use, since every pytest run imports this package for its plugin.
    _MODULES = {
        "Consumer": "consumer",
        "Event": "event",
        "JobRun": "jobs",
        "Permanent": "errors",
        "Retry": "retry",
        "RetryAfter": "errors",
        "Unavailable": "errors",
        "emit": "emitting",
        "emit_async": "emitting",
        "emit_many": "emitting",
        "emit_many_async": "emitting",
    }

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module 'fanline' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"fanline.{_MODULES[name]}"), name)
        return value

    def __dir__():
        return __all__
