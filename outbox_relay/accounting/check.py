"""The running check: each round moves the watermarks on, and resends what two rounds find lost.

Any number of relays may run it. They share the watermarks, and take turns to resend.
"""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator
from datetime import datetime
from functools import partial
from typing import Literal

from fanline.errors import ServerAway
from fanline.event import MAX_BIGINT
from fanline.lifecycle import repeat_with
from fanline.outbox_relay.accounting import losses
from fanline.outbox_relay.accounting.locating import Observation, Unfinished
from fanline.outbox_relay.accounting.observing import observe
from fanline.outbox_relay.accounting.owed import LANES, OwedEvents
from fanline.postgres import database
from fanline.postgres.database import Connection
from fanline.postgres.queries import fetch, read_committed
from fanline.settings import Settings
from fanline.store import consumers, event_log, packs, watermarks

ROUND_SECONDS = 15
_QUICK_ROUND_SECONDS = 3
_ALERT_SECONDS = 30
"""For so long after a resend or a failed observation, rounds are quick."""
_IDLE_SECONDS = 120
_FIRST_ROUND_SECONDS = 5
_CATCH_UP_SECONDS = 10
_CATCH_UP_SHARE = 0.1
_LONGEST_LAG_SECONDS = 180
_SURPLUS_ROWS = 50_000
# What a round has done stays done, so a longer one may begin anew.
_DEADLINE_SECONDS = 300

# No pass is open for that long.
_LATEST_ROW = """
    SELECT max(published_at), (max(published_at) > now() - interval '2 minutes') IS NOT TRUE
    FROM fanline.event_log
"""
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
        self._observed: dict[str, Observation] = {}
        self._behind = False
        self._caught_up_at = time.monotonic()
        self._rest_until = self._alert_until = 0.0
        self._has_suspects = False
        self._done_until: datetime | None = None
        """With all of the log accounted for, the lanes need no look until it grows."""

    async def run(self) -> None:
        await asyncio.sleep(_FIRST_ROUND_SECONDS)
        connect = partial(database.connection, self._settings)
        await repeat_with(connect, self._timed_round, ROUND_SECONDS)

    async def _timed_round(self, db: Connection) -> float:
        began = time.monotonic()
        try:
            async with database.deadline(self._settings, _DEADLINE_SECONDS):
                await self.round(db)
        except ServerAway:
            self._alert()
            raise
        return self.pause_after(began)

    def pause_after(self, round_began: float) -> float:
        now = time.monotonic()
        is_quick = self._has_suspects or now < self._alert_until
        next_round = round_began + (_QUICK_ROUND_SECONDS if is_quick else ROUND_SECONDS)
        return 0 if self._behind else max(next_round - now, 1)

    def _alert(self) -> None:
        self._alert_until = time.monotonic() + _ALERT_SECONDS

    async def round(self, db: Connection) -> int:
        """Returns how many events it resent."""
        lanes: set[tuple[str, bool]] = set()
        was_second_look, self._has_suspects = self._has_suspects, False
        latest_row, is_old = (await fetch(db, _LATEST_ROW, prepare=False))[0]
        if not (is_old and latest_row == self._done_until and time.monotonic() < self._rest_until):
            lanes = await self._catch_up(db)
            await packs.drop_passed(db)
            is_done = is_old and not (lanes or self._behind)
            self._done_until = latest_row
            self._rest_until = time.monotonic() + _IDLE_SECONDS * is_done
        expecting = await fetch(db, _EXPECTING, prepare=False)
        if not (names := sorted({name for name, *_ in [*lanes, *expecting]})):
            return 0
        latest = await observe(self._settings, db, names)
        earlier, self._observed = self._observed, self._observed | latest
        resent = 0
        has_suspects = bool(latest.keys() - earlier.keys())
        for name in sorted(earlier.keys() & latest.keys()):
            owed, both = OwedEvents(db, name), [earlier[name], latest[name]]
            async for lost in _lost(owed, both, [vip for vip in LANES if (name, vip) in lanes]):
                resent += await losses.resend(owed, lost)
                has_suspects = True
        # Busy workers often look suspect, since they do not report at one instant.
        self._has_suspects = has_suspects and not was_second_look
        if resent or len(latest) < len(names):
            self._alert()
        return resent

    async def _catch_up(self, db: Connection) -> set[tuple[str, bool]]:
        """Moves each watermark up to its first unfinished event. Returns the lanes with one.

        It rests between steps, so that a burst is not slowed, unless it must hurry.
        """
        lanes = deque((each.name, vip) for each in await consumers.active(db) for vip in LANES)
        deadline, unfinished = time.monotonic() + _CATCH_UP_SECONDS, set()
        first_steps = len(lanes)
        while lanes and (first_steps > 0 or time.monotonic() < deadline):
            (name, vip), began = lanes.popleft(), time.monotonic()
            rows = losses.FIRST_STEP_ROWS if first_steps > 0 else losses.STEP_ROWS
            first_steps -= 1
            match await _advance(OwedEvents(db, name), vip, rows):
                case "unfinished":
                    unfinished.add((name, vip))
                case "more":
                    lanes.append((name, vip))
                    if not await self._must_hurry(db):
                        rest = (time.monotonic() - began) * (1 / _CATCH_UP_SHARE - 1)
                        # A step that waited for a stalled server must not put off the round.
                        await asyncio.sleep(min(rest, deadline - time.monotonic()))
        self._behind = bool(lanes)
        if not self._behind:
            self._caught_up_at = time.monotonic()
        return unfinished

    async def _must_hurry(self, db: Connection) -> bool:
        """If the last round fell behind. For a while, workers that drain a backlog come first."""
        has_time = time.monotonic() < self._caught_up_at + _LONGEST_LAG_SECONDS
        return self._behind and not (has_time and await packs.are_many(db))


async def _lost(
    owed: OwedEvents, both: list[Observation], lanes: list[bool]
) -> AsyncIterator[list[Unfinished]]:
    async for lost in losses.in_expected(owed, both, tidy=True):
        yield lost
    for vip in lanes:
        after = await owed.watermark(vip)
        async for lost in losses.in_lane(
            owed, vip, both, after, surplus_rows=_SURPLUS_ROWS, advance=True
        ):
            yield lost


async def _advance(owed: OwedEvents, vip: bool, rows: int) -> Literal["done", "more", "unfinished"]:
    """Moves one watermark by at most that many rows, unless another relay is moving it."""
    until = await event_log.logged_until(owed.db) - losses.WATERMARK_LAG
    async with read_committed(owed.db):
        [(alone, _)] = await fetch(owed.db, _BEGIN_STEP, [owed.consumer])
        if not alone:
            return "done"
        if (after := await owed.watermark(vip)).published_at > until:
            await owed.run(watermarks.SET_BACK_IF_AHEAD, vip=vip)
            after = await owed.watermark(vip)
        end = await owed.end_of_step(after, until, rows)
        events = await owed.unfinished(vip, after, end)
        await owed.advance(vip, losses.just_before(events[0]) if events else end)
    if events:
        return "unfinished"
    return "done" if end.id == MAX_BIGINT else "more"
