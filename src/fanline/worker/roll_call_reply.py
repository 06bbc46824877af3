"""What a worker answers when the accounting asks what it holds.

Times are seconds since the epoch, on PostgreSQL's clock.
"""

import msgspec


class Arrival(msgspec.Struct, frozen=True, array_like=True):
    """A first delivery. The broker hands out returned messages first, so none waited then."""

    event_id: str
    at: float
    due: float | None
    """For a retry or a released event, the earliest that it can have entered the lane."""


class LaneReport(msgspec.Struct, frozen=True):
    vip: bool
    ready: int
    """The lane's depth, read on its own channel: all that left it earlier has arrived."""
    attached: int
    held: list[str]
    """The events that it has not acknowledged."""
    arrivals: list[Arrival]
    """The latest few, oldest first."""
    passed: float | None
    """It has received as many messages as the lane held at this earlier roll call."""
