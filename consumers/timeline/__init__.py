"""Home timelines: fan-out on write, with celebrities' posts merged in when they are read."""

from fanline.consumers.timeline.handlers import timeline

__all__ = ["timeline"]
