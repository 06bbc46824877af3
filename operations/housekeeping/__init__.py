"""The built-in consumer whose jobs keep every table bounded. The scheduler is its worker."""

from operations.housekeeping.jobs import HOUSEKEEPING, with_housekeeping

__all__ = ["HOUSEKEEPING", "with_housekeeping"]
