"""Puts parcels together from their parts, and in their order. No I/O."""

import time
from dataclasses import dataclass, field

from fanline.services.messages import MAX_PARTS, PART_BYTES, Part
from fanline.store.parcels import Parcel

# Two relays may overtake each other by a moment. What waits longer is a copy or follows a loss,
# and the source sends that again.
_LONGEST_WAIT_SECONDS = 10


@dataclass
class _Begun:
    id: str
    count: int
    parts: dict[int, bytes] = field(default_factory=dict)
    touched: float = 0


class Assembly:
    def __init__(self) -> None:
        self._begun: dict[str, _Begun] = {}
        """By the parcel that each follows, the least recent first."""
        self._bytes = 0

    def __bool__(self) -> bool:
        return bool(self._begun)

    def add(self, part: Part, body: bytes) -> None:
        begun = self._remove(part.after) if part.after in self._begun else None
        if begun is None or (begun.id, begun.count) != (part.id, part.parts):
            begun = _Begun(part.id, part.parts)
        begun.parts[part.part], begun.touched = body, time.monotonic()
        self._begun[part.after] = begun
        self._bytes += sum(map(len, begun.parts.values()))

    def take(self, after: str) -> Parcel | None:
        """The one that follows that parcel, if it is whole."""
        begun = self._begun.get(after)
        if begun is None or not all(n in begun.parts for n in range(begun.count)):
            return None
        self._remove(after)
        return Parcel(begun.id, after, b"".join(begun.parts[n] for n in range(begun.count)))

    def drop_stale(self) -> None:
        while self._begun:
            after, oldest = next(iter(self._begun.items()))
            is_recent = oldest.touched > time.monotonic() - _LONGEST_WAIT_SECONDS
            if is_recent and self._bytes <= MAX_PARTS * PART_BYTES:
                return
            self._remove(after)

    def _remove(self, after: str) -> _Begun:
        begun = self._begun.pop(after)
        self._bytes -= sum(map(len, begun.parts.values()))
        return begun
