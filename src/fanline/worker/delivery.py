"""A message from its arrival until it is acknowledged, and what can become of it."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple, Protocol

import msgspec

from fanline.diagnosis import Diagnosis, diagnose
from fanline.errors import FanlineError
from fanline.event import Envelope
from fanline.headers import is_reserved
from fanline.logs import log
from fanline.masking import Hide
from fanline.retry_state import REPLAY_HEADER, RETRY_STATE_HEADER, RetryState, as_header
from fanline.worker.spool import OnDisk

BATCH_BYTES = 4 * 1024 * 1024
# Above all that the outbox takes. With fanline's own they fit in the broker's usual frame.
_CARRIED_BYTES = 24 * 1024


class Source(Protocol):
    """Where a delivery came from: a lane, or the held events."""

    vip: bool
    queue: str

    @property
    def give_up(self) -> Callable[[FanlineError], None]: ...

    @property
    def is_open(self) -> bool: ...

    def acknowledge(self, tags: Collection[int], *, at_once: bool = False) -> None: ...

    def give_back(self, tag: int) -> None: ...


class Claim(msgspec.Struct, gc=False):
    """How a held event was taken."""

    gate: int
    value: str
    """Of `per`."""
    is_admitted: bool
    """Under its handler's limits."""
    taken_at: float
    slot: float | None
    """When its rate lets it start. Both are on the monotonic clock."""
    has_started: bool = False


class Delivery(msgspec.Struct, eq=False, gc=False):
    lane: Source
    tag: int
    body: bytes
    headers: Mapping[Any, Any] | None
    state: RetryState
    suspect: bool
    """It has been delivered before, so it may be what killed a process."""
    envelope: Envelope
    event_id: str
    size: int
    """The memory that handling it takes, in bytes of JSON."""
    arrived: float = 0
    """On the monotonic clock."""
    spooled: bytes | OnDisk | None = None
    claim: Claim | None = None
    key: str = ""
    seq: int = 0
    """This and the key are set only where the order counts."""
    generation: int = 0
    """The consumer's, when its turn was checked."""
    packed_at: datetime | None = None
    """If it came in a redelivered pack, whose settled members come again with the others."""

    def headers_with(self, state: RetryState) -> dict[str, Any]:
        """For its next copy: the publisher's simple headers, as far as they fit. Trace first."""
        carried: dict[str, Any] = {}
        room = _CARRIED_BYTES
        for name, value in sorted(
            (self.headers or {}).items(), key=lambda h: h[0] != "traceparent"
        ):
            if _is_carried(name, value):
                size = len(name.encode()) + len(str(value).encode()) + 14
                if size <= room:
                    carried[name], room = value, room - size
        return carried | {RETRY_STATE_HEADER: as_header(state)}


class Failed(NamedTuple):
    delivery: Delivery
    error: BaseException
    diagnosis: Diagnosis
    began: float | None
    """When the batch began in which the handler failed on it. None if it did not get that far."""


class Held(NamedTuple):
    """A delivery that is to wait at the gate of a key, or else of a value of `per`."""

    delivery: Delivery
    for_key: bool
    value: str


@dataclass
class Results:
    """What became of some deliveries. One that is in no list goes back to its queue."""

    done: list[Delivery] = field(default_factory=list)
    duplicate: list[Delivery] = field(default_factory=list)
    repeated: list[Delivery] = field(default_factory=list)
    """Further copies of events that are not done yet: in the same batch, or recalled."""
    ignored: list[Delivery] = field(default_factory=list)
    failed: list[Failed] = field(default_factory=list)
    held: list[Held] = field(default_factory=list)

    def __bool__(self) -> bool:
        return any(vars(self).values())

    @property
    def deliveries(self) -> list[Delivery]:
        unfinished = [each.delivery for each in self.failed] + [h.delivery for h in self.held]
        return [*self.done, *self.duplicate, *self.repeated, *self.ignored, *unfinished]

    def add(self, other: "Results") -> None:
        for name, more in vars(other).items():
            getattr(self, name).extend(more)

    def fail(self, deliveries: Iterable[Delivery], error: BaseException) -> None:
        """For a failure that is not the handler's."""
        if deliveries := list(deliveries):
            diagnosis = diagnose(error)
            self.failed += [Failed(delivery, error, diagnosis, None) for delivery in deliveries]


def ids_by_type(deliveries: Collection[Delivery]) -> dict[str, list[str]]:
    return {
        kind: [each.event_id for each in deliveries if each.envelope.event_type == kind]
        for kind in {each.envelope.event_type for each in deliveries}
    }


def hiding(deliveries: Iterable[Delivery]) -> Hide:
    """Masks what an error quotes of these events."""
    return log.masks.hiding((bytes(each.envelope.data), each.headers) for each in deliveries)


def acknowledge(deliveries: list[Delivery], *, at_once: bool = False) -> None:
    """`at_once` is for events that are not done, whose second copy no inbox row would stop."""
    for lane in {delivery.lane for delivery in deliveries}:
        lane.acknowledge([each.tag for each in deliveries if each.lane is lane], at_once=at_once)


def _is_carried(name: object, value: object) -> bool:
    if not isinstance(name, str) or (is_reserved(name) and name != REPLAY_HEADER):
        return False
    return isinstance(value, str | bytes | float) or (isinstance(value, int) and abs(value) < 2**63)
