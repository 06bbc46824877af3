"""A healthy pipeline raises no concern. QUIET_SECONDS shortens the hour."""

import asyncio
import logging
import os
import re
import time

import httpx
import pytest

from fanline.lifecycle import in_background
from fanline.settings import Settings

SECONDS = float(os.environ.get("QUIET_SECONDS", 3600))
pytestmark = [pytest.mark.soak, pytest.mark.timeout(SECONDS + 600)]
log = logging.getLogger(__name__)

APP = """
    import asyncio
    from fanline import Consumer

    ledger, mailer = Consumer("ledger", ordered=True), Consumer("mailer")

    @ledger.transactional("order.paid")
    async def book(events, db):
        ids = [event.event_id for event in events]
        await db.execute("INSERT INTO booked SELECT unnest(%s::text[])", [ids])

    @mailer.external("order.paid")
    async def mail(event):
        if event.data["n"] == 0 and event.attempt == 1:
            raise ValueError("now and then")
        await asyncio.sleep(0.005)

    @mailer.external("order.synced", rate="20/s")
    async def sync(event):
        pass

    @mailer.cron("* * * * *")
    async def tick(run):
        pass
"""


async def test_a_healthy_pipeline_busy_or_idle_raises_no_concern(pipeline):
    pipeline.write_app(APP)
    pipeline.configure(retry_delays=Settings.model_fields["retry_delays"].default)
    await pipeline.rows("CREATE TABLE booked (event_id text)")
    up = pipeline.start("up", "--port", "0")
    await up.logged("Servers    those of the URL settings")
    address, spell = re.search(r"API +(\S+)", up.log)[1], min(SECONDS / 4, 150)
    emitted, polls, raised = [], 0, {}

    async def alternate():
        """A burst for the autoscaler, steady traffic that outruns the limit, and then nothing."""
        while True:
            until = time.monotonic() + spell
            emitted.extend(await pipeline.emit("order.paid", *[{"n": 1}] * 25_000))
            while time.monotonic() < until:
                data, key = [{"n": n} for n in range(100)], f"order:{len(emitted) % 7}"
                emitted.extend(await pipeline.emit("order.paid", *data, key=key))
                await pipeline.emit("order.synced", *[{}] * 30)
                await asyncio.sleep(1)
            await asyncio.sleep(spell)

    began = time.monotonic()
    async with httpx.AsyncClient(trust_env=False, timeout=10) as client, in_background(alternate()):
        while (elapsed := time.monotonic() - began) < SECONDS:
            for each in (await client.get(f"{address}/retry/status")).json()["concerns"]:
                raised.setdefault(each["kind"], (round(elapsed), each["message"], each["error"]))
            polls += 1
            await asyncio.sleep(began + elapsed + 1 - time.monotonic())
    log.warning("%d verdicts and %d events in %.0f s", polls, len(emitted), SECONDS)
    assert raised == {}
    await pipeline.until("SELECT count(*) >= %s FROM booked", True, [len(emitted)])
    assert await up.terminate() == 0
