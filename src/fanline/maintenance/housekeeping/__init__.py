"""The built-in consumer whose jobs keep every table bounded. The scheduler is its worker."""

from fanline.maintenance.housekeeping.jobs import HOUSEKEEPING, with_housekeeping

__all__ = ["HOUSEKEEPING", "with_housekeeping"]
