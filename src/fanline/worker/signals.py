"""Protects the worker's signal handlers from an app's code, and its forks from those handlers."""

import os
import signal
from collections.abc import Callable

_STOPS = (signal.SIGTERM, signal.SIGINT)
_OURS = (*_STOPS, signal.SIGALRM)


def reset_in_forks() -> None:
    """A child would otherwise ignore SIGTERM, and pass it on to its parent's event loop."""

    def in_child() -> None:
        signal.set_wakeup_fd(-1)
        for number in _OURS:
            signal.signal(number, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOPS)

    os.register_at_fork(
        before=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS),
        after_in_parent=lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOPS),
        after_in_child=in_child,
    )


def snapshot() -> Callable[[], None]:
    """Returns the function that puts today's handlers back. An async handler can replace them."""
    handlers = {number: signal.getsignal(number) for number in _OURS}

    def restore() -> None:
        for number, handler in handlers.items():
            if signal.getsignal(number) is not handler:
                signal.signal(number, handler)

    return restore
