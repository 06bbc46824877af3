"""Home timelines: fan-out on write, with celebrities' posts merged in when they are read."""

from consumers.timeline.handlers import timeline

__all__ = ["timeline"]
