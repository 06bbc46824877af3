"""Exact counts of posts, deletes, follows and pushes, per author and per hour."""

from fanline.consumers.analytics.handlers import analytics

__all__ = ["analytics"]
