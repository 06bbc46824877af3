"""Which event a handler was called for when it emitted another. That travels as a header."""

from contextvars import ContextVar

from fanline import event

CAUSE_HEADER = "fanline-cause"
"""The stored id of the event that caused it."""
AMONG_HEADER = "fanline-cause-among"
"""How many events the call had, if any of them may be the cause. The other header has the first."""


class Call:
    """One call of a handler."""

    def __init__(self, first_id: str, events: int) -> None:
        self._first_id, self._events = first_id, events
        self.follow_ups: dict[str, str] = {}
        """The ids that `follow_up_id` has given out in a call of several events, and for which."""

    @property
    def headers(self) -> dict[str, str]:
        """For an event whose id says no more."""
        among = {AMONG_HEADER: str(self._events)} if self._events > 1 else {}
        return {CAUSE_HEADER: self._first_id} | among


current_call: ContextVar[Call | None] = ContextVar("fanline_call", default=None)


class Event(event.Event, frozen=True):
    """As a worker hands it to a handler."""

    def follow_up_id(self, step: object) -> str:
        made = super().follow_up_id(step)
        if call := current_call.get():
            _, space, source = self.id_scope.partition(" ")
            call.follow_ups[made] = self.event_id + space + source
        return made
