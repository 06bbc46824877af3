"""The running check: each round moves the watermarks on, and resends what two looks find lost.

Any number of relays may run it. They share the watermarks, and take turns to resend.
"""

import asyncio
import time
from collections import deque
from typing import Literal

from fanline.amqp.connection import connected
from fanline.outbox_relay.accounting import search
from fanline.outbox_relay.accounting.ledger import SETTLING, Ledger, logged_until
from fanline.outbox_relay.accounting.looking import look_at
from fanline.outbox_relay.accounting.resending import resend
from fanline.outbox_relay.accounting.verdict import Look
from fanline.postgres import database
from fanline.postgres.database import Connection
from fanline.producers.ids import MAX_ID
from fanline.settings import Settings
from fanline.store import consumers as registry
from fanline.topology.layout import Layout

ROUND_SECONDS = 15
_FIRST_ROUND_SECONDS = 5
_CATCH_UP_SECONDS = 10
_CATCH_UP_SHARE = 0.1
_SURPLUS_ROWS = 50_000
# What a round has done stays done, so a longer one may begin anew.
_DEADLINE_SECONDS = 300

_EXPECTING = """
    SELECT name FROM fanline.consumers WHERE retired_at IS NULL
    AND (SELECT min(due_at) FROM fanline.expected WHERE consumer = name) IS NOT NULL
"""
_BEGIN_STEP = """
    SELECT pg_try_advisory_xact_lock(hashtext('fanline.watermark'), hashtext(%s)),
           set_config('synchronous_commit', 'off', true)
"""


class Check:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._looks: dict[str, Look] = {}
        self._behind = False

    async def run(self) -> None:
        await asyncio.sleep(_FIRST_ROUND_SECONDS)
        async with database.connection(self._settings) as db:
            while True:
                next_round = time.monotonic() + ROUND_SECONDS
                async with database.deadline(self._settings, _DEADLINE_SECONDS):
                    await self.round(db)
                if not self._behind:
                    await asyncio.sleep(max(next_round - time.monotonic(), 1))

    async def round(self, db: Connection) -> int:
        """Returns how many events it resent."""
        lanes = await self._catch_up(db)
        expecting = await (await db.execute(_EXPECTING, prepare=False)).fetchall()
        if not (names := sorted({name for name, *_ in [*lanes, *expecting]})):
            return 0
        async with connected(self._settings) as broker:
            latest = await look_at(db, broker, Layout(self._settings.prefix), names)
        earlier, self._looks = self._looks, self._looks | latest
        resent = 0
        for name in sorted(earlier.keys() & latest.keys()):
            unfinished = [vip for vip in (True, False) if (name, vip) in lanes]
            resent += await _mend(Ledger(db, name), unfinished, [earlier[name], latest[name]])
        return resent

    async def _catch_up(self, db: Connection) -> set[tuple[str, bool]]:
        """Moves each watermark up to its first unfinished event. Returns the lanes with one.

        It rests between steps, so that a burst is not slowed, unless the last round fell behind.
        """
        ledgers = [Ledger(db, consumer.name) for consumer in await registry.active(db)]
        lanes = deque((ledger, vip) for ledger in ledgers for vip in (True, False))
        deadline, unfinished = time.monotonic() + _CATCH_UP_SECONDS, set()
        first_steps = len(lanes)
        while lanes and (first_steps > 0 or time.monotonic() < deadline):
            (ledger, vip), began = lanes.popleft(), time.monotonic()
            rows = search.FIRST_STEP_ROWS if first_steps > 0 else search.STEP_ROWS
            first_steps -= 1
            match await _step(ledger, vip, rows):
                case "unfinished":
                    unfinished.add((ledger.consumer, vip))
                case "more":
                    lanes.append((ledger, vip))
                    if not self._behind:
                        rest = (time.monotonic() - began) * (1 / _CATCH_UP_SHARE - 1)
                        # A step that waited for a stalled server must not put off the round.
                        await asyncio.sleep(min(rest, deadline - time.monotonic()))
        self._behind = bool(lanes)
        return unfinished


async def _step(ledger: Ledger, vip: bool, rows: int) -> Literal["done", "more", "unfinished"]:
    db = ledger.db
    until = await logged_until(db) - SETTLING
    async with db.transaction():
        await db.execute("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
        [(alone, _)] = await (await db.execute(_BEGIN_STEP, [ledger.consumer])).fetchall()
        if not alone:
            return "done"
        after = await ledger.watermark(vip)
        end = await ledger.end_of_step(after, until, rows)
        candidates = await ledger.candidates(vip, after, end)
        await ledger.advance(vip, search.before(candidates[0]) if candidates else end)
    if candidates:
        return "unfinished"
    return "done" if end.id == MAX_ID else "more"


async def _mend(ledger: Ledger, lanes: list[bool], looks: list[Look]) -> int:
    resent = 0
    async for lost in search.lost_from_expected(ledger, looks, tidy=True):
        resent += await resend(ledger, lost)
    for vip in lanes:
        after = await ledger.watermark(vip)
        async for lost in search.lost_from_lane(
            ledger, vip, looks, after, reach=_SURPLUS_ROWS, advance=True
        ):
            resent += await resend(ledger, lost)
    return resent
