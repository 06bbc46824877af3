"""Steers a consumer: pause, resume, reset its breaker, retire it, and feed it from the log."""

from fanline.maintenance.control.consumers import pause, reset_breaker, resume
from fanline.maintenance.control.renaming import rename, would_merge
from fanline.maintenance.control.retirement import HasBacklog, backlog_at_stake, retire
from fanline.maintenance.control.rewinding import Progress, Rewind, plan_rewind, rewind

__all__ = [
    "HasBacklog",
    "Progress",
    "Rewind",
    "backlog_at_stake",
    "pause",
    "plan_rewind",
    "rename",
    "reset_breaker",
    "resume",
    "retire",
    "rewind",
    "would_merge",
]
