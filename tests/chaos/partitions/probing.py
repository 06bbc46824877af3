"""Whether work flows: a new event on each path of each service, and its job's latest tick."""

import asyncio
import secrets
import time
from contextlib import suppress

import psycopg

from tests.chaos.partitions import writer
from tests.chaos.partitions.checker import due_effects
from tests.chaos.partitions.workload import OTHER, TICK_SECONDS, Transaction

_POLL_SECONDS = 0.5
_WRITTEN = "SELECT * FROM written WHERE starts_with(id, %s)"
_EFFECTS = """
    SELECT path, id FROM effects WHERE id = ANY(%s)
    UNION ALL SELECT 'tick', current_database()::text FROM ticks WHERE tick > %s
"""


class Probe:
    """It runs until it is through. Cancelled in its commit, that would show before it is safe."""

    def __init__(self, stage, service):
        self._stage, self.service, self._began = stage, service, time.monotonic()
        self.missing = {"its commit"}
        self.task = asyncio.create_task(self._run())
        """Its result is the seconds that it took."""

    async def _run(self):
        last_tick = time.time() - TICK_SECONDS
        while True:
            with suppress(psycopg.Error):
                if due := await self._write():
                    break
            await asyncio.sleep(_POLL_SECONDS)
        wanted = [[event_id for _, event_id in due], last_tick]
        self.missing = {*due, ("tick", self.service)}
        while self.missing:
            await asyncio.sleep(_POLL_SECONDS)
            for service in OTHER:
                with suppress(psycopg.Error):
                    self.missing -= set(await self._stage.databases.rows(service, _EFFECTS, wanted))
        return time.monotonic() - self._began

    async def _write(self):
        databases, name = self._stage.databases, f"{self.service}-probe-{secrets.token_hex(4)}"
        record = self._stage.desk.directory / writer.RECORD_FILE
        async with await writer.connect(databases.url(self.service, [databases.primary])) as db:
            await writer.transact(db, name, record, Transaction.as_probe)
        return list(due_effects(await databases.rows(self.service, _WRITTEN, [name])))


async def unfinished(probes, seconds):
    await asyncio.wait([probe.task for probe in probes], timeout=seconds)
    return [probe for probe in probes if not probe.task.done()]
