"""What is retrying, parked and held before anything has died, and what an operator can do to it."""

from fanline.maintenance.failing.acting import Outcome, give_up, retry_now
from fanline.maintenance.failing.listing import Choice, Failing, failing

__all__ = ["Choice", "Failing", "Outcome", "failing", "give_up", "retry_now"]
