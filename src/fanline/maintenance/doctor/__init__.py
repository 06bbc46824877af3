"""Looks over an installation, and names the remedy for all that is wrong with it."""

from fanline.maintenance.doctor.examination import examine
from fanline.maintenance.doctor.finding import Finding

__all__ = ["Finding", "examine"]
