"""Finds events by id, key, type, field and time, and erases their data."""

from fanline.maintenance.events.erasing import Erasure, erase, plan_erasure
from fanline.maintenance.events.finding import FoundEvent, Page, find
from fanline.maintenance.events.search import Search

__all__ = ["Erasure", "FoundEvent", "Page", "Search", "erase", "find", "plan_erasure"]
