"""Emits numbered events to `tally_app`, and checks their effects without a row for each."""

import asyncio
import time
from dataclasses import dataclass

from fanline import emit_many_async
from fanline.postgres.database import Connection
from fanline.postgres.queries import fetch

_PATIENCE_SECONDS = 120
_COLLECT = """
    WITH taken AS (DELETE FROM tallies RETURNING *)
    SELECT sum(events), sum(total), sum(squares),
           extract(epoch FROM max(at - oldest))::float, extract(epoch FROM max(at))::float
    FROM taken HAVING count(*) > 0
"""


@dataclass
class Ledger:
    """The events are numbered from 1, so their count, sum and sum of squares are known."""

    emitted: int = 0
    applied: int = 0
    total: int = 0
    squares: int = 0
    last_effect: float = 0

    @property
    def balances(self) -> bool:
        n = self.emitted
        expected = n, n * (n + 1) // 2, n * (n + 1) * (2 * n + 1) // 6
        return (self.applied, self.total, self.squares) == expected

    async def emit(self, db: Connection, events: int) -> None:
        numbers = range(self.emitted + 1, self.emitted + events + 1)
        async with db.transaction():
            await emit_many_async(db, "counted", [{"n": n} for n in numbers])
        self.emitted += events

    async def collect(self, db: Connection) -> float | None:
        """Takes in the new tallies. Returns their longest time from emit to effect, in seconds."""
        for events, total, squares, lag, last in await fetch(db, _COLLECT):
            self.applied += int(events)
            self.total += int(total)
            self.squares += int(squares)
            self.last_effect = max(self.last_effect, last)
            return float(lag)
        return None

    async def until_applied(self, db: Connection) -> None:
        changed = time.monotonic()
        while self.applied < self.emitted:
            await asyncio.sleep(0.2)
            if await self.collect(db) is not None:
                changed = time.monotonic()
            elif time.monotonic() - changed > _PATIENCE_SECONDS:
                raise TimeoutError(f"Effects stand at {self.applied:,} of {self.emitted:,}.")

    async def drain_rate(self, db: Connection, events: int) -> float:
        """Call it as that many events have been committed: from now to their last effect."""
        began = time.time()
        await self.until_applied(db)
        return events / (self.last_effect - began)
