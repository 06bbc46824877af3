"""Steers a consumer: pause, resume, reset its breaker, retire it, and feed it from the log."""

from operations.steering.consumers import pause, reset_breaker, resume
from operations.steering.retirement import HasBacklog, backlog_at_stake, retire
from operations.steering.rewinding import Progress, Rewind, plan_rewind, rewind

__all__ = [
    "HasBacklog",
    "Progress",
    "Rewind",
    "backlog_at_stake",
    "pause",
    "plan_rewind",
    "reset_breaker",
    "resume",
    "retire",
    "rewind",
]
