"""The two statements of a send: the check before it and the record after it.

Sends that run at the same time share them, so a busy worker makes no round trip per send.
"""

from dataclasses import dataclass
from datetime import datetime

import msgspec

from fanline.consumers.push.notification import Notification
from fanline.postgres.arrays import array_literal
from fanline.postgres.coalescing import Coalescer
from fanline.postgres.database import Pool, hint_relay

MAX_TEXT_CHARACTERS = 4096
_RECORD_LINGER_SECONDS = 0.02

_CHECK = "SELECT fanline.check_pushes(%s, %s, %s, %s)"
_RECORD = "SELECT fanline.settle_pushes(%s, %s, %s)"
_DISABLE = "SELECT fanline.disable_devices(%b::bigint[], %b::text[], %b::timestamptz[])"


class Checked(msgspec.Struct, frozen=True, gc=False):
    """Has either an objection or a notification."""

    post_id: int
    device_id: int
    objection: str | None
    notification: Notification | None


@dataclass(frozen=True, slots=True)
class Settled:
    post_id: int
    device_id: int
    skipped_because: str | None = None


@dataclass(frozen=True)
class GoneDevice:
    device_id: int
    reason: str
    since: datetime


_decode_checked = msgspec.json.Decoder(list[Checked]).decode


class Ledger:
    def __init__(self, pool: Pool, max_age: float) -> None:
        self._pool = pool
        self._max_age = max_age
        self.check = Coalescer(self._check)
        self.record = Coalescer(self._record, linger=_RECORD_LINGER_SECONDS)
        self.disable = Coalescer(self._disable)

    async def aclose(self) -> None:
        for coalescer in (self.check, self.record, self.disable):
            await coalescer.aclose()

    async def _check(self, keys: list[tuple[int, int]]) -> list[Checked | None]:
        wanted = (
            array_literal([post_id for post_id, _ in keys]),
            array_literal([device_id for _, device_id in keys]),
            self._max_age,
            MAX_TEXT_CHARACTERS,
        )
        async with self._pool.connection() as db:
            cursor = await db.execute(_CHECK, wanted)
            ((document,),) = await cursor.fetchall()
        found = {(row.post_id, row.device_id): row for row in _decode_checked(document)}
        return [found.get(key) for key in keys]

    async def _record(self, results: list[Settled]) -> list[None]:
        columns = (
            array_literal([result.post_id for result in results]),
            array_literal([result.device_id for result in results]),
            array_literal([result.skipped_because for result in results]),
        )
        async with self._pool.connection() as db:
            await db.execute(_RECORD, columns)
            await hint_relay(db)
        return [None] * len(results)

    async def _disable(self, devices: list[GoneDevice]) -> list[None]:
        columns = (
            [device.device_id for device in devices],
            [device.reason for device in devices],
            [device.since for device in devices],
        )
        async with self._pool.connection() as db:
            await db.execute(_DISABLE, columns)
        return [None] * len(devices)
