"""Looks over an installation, and names the remedy for all that is wrong with it."""

from operations.doctor.examination import examine
from operations.doctor.finding import Finding

__all__ = ["Finding", "examine"]
