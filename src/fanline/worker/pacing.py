"""Starts a limited handler's events: each at its slot, and none while its gate is paused."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from fanline.errors import ServerAway
from fanline.postgres.database import Connection
from fanline.store import held
from fanline.worker.delivery import Claim, Delivery, Held, Results
from fanline.worker.heartbeat import Heartbeat
from fanline.worker.pools import Pools

# Together with the spread of a batch's slots, within the margin of a rate over ten seconds.
_TOO_LATE_SECONDS = 0.12


class Pacing:
    def __init__(self, pools: Pools, heartbeat: Heartbeat, on_pause: Callable[[], None]) -> None:
        self._pools = pools
        self._heartbeat = heartbeat
        self._on_pause = on_pause
        self.unwritten: dict[int, float] = {}
        """By gate, the seconds of a pause that PostgreSQL does not have yet."""
        self.paused_at: dict[int, float] = {}
        """When each gate's pause was written. What was taken from it before then must not start."""

    def pause(self, claim: Claim, seconds: float) -> None:
        """No worker takes from its gate for that long, and this one starts nothing that it has."""
        self.unwritten[claim.gate] = max(seconds, self.unwritten.get(claim.gate, 0))
        self._on_pause()

    async def write_pauses(self, db: Connection) -> None:
        for gate, seconds in list(self.unwritten.items()):
            await held.pause(db, gate, seconds)
            self.paused_at[gate] = time.monotonic()
            if self.unwritten[gate] == seconds:  # A longer one may have come meanwhile.
                del self.unwritten[gate]

    async def wait_for_slot(self, call: Sequence[Delivery], results: Results) -> bool:
        """Waits until the handler may be called for these. If False, they are held again."""
        claims = [delivery.claim for delivery in call if delivery.claim]
        first, wait = claims[0], await self._until_slot(claims)
        if wait:
            await asyncio.sleep(wait)
        is_paused = (
            first.gate in self.unwritten or self.paused_at.get(first.gate, 0) > first.taken_at
        )
        # While its heartbeat had no connection, the others may have given its places away.
        is_still_ours = self._heartbeat.is_connected_since(first.taken_at)
        if wait is not None and is_still_ours and not is_paused:
            return True
        results.held += [Held(delivery, False, first.value) for delivery in call]
        return False

    async def _until_slot(self, claims: list[Claim]) -> float | None:
        """Slots that were missed or used are booked anew, or starts would bunch up."""
        if not (slots := [claim.slot for claim in claims if claim.slot is not None]):
            return 0
        now, unused = time.monotonic(), not any(claim.has_started for claim in claims)
        for claim in claims:
            claim.has_started = True
        if unused and now < min(slots) + _TOO_LATE_SECONDS:
            return max(max(slots) - now, 0)
        with suppress(ServerAway):
            async with self._pools.connection() as db:
                late = now - max(slots) if unused else None
                return await held.book(db, claims[0].gate, len(claims), late)
        return None
