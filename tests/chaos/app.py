"""The consumers of a chaos run. Neither effect is idempotent, so a repeat shows."""

import asyncio
import os
import runpy
from datetime import UTC, datetime, timedelta
from pathlib import Path

import psycopg

from fanline import Consumer, Permanent, RetryAfter, emit_async

ledger = Consumer("ledger")
mailer = Consumer("mailer")
MAIL_FILE = "mail.txt"
BLOB_BYTES = 1_500_000


def misbehave(event):
    match event.data["kind"]:
        case "poison":
            raise Permanent("rightly dead")
        case "flaky" if event.attempt == 1:
            raise ValueError("fails once")
        case "patient" if datetime.now(UTC) < event.occurred_at + timedelta(seconds=3):
            raise RetryAfter(3)  # Longer than any queue, so through the outbox.
        case "large" if len(event.data["blob"]) != BLOB_BYTES:
            raise Permanent("the payload was cut")


async def write_effects(db, ids):
    await db.execute("INSERT INTO effects SELECT unnest(%s::text[])", [ids])


@ledger.transactional("order.paid", "order.shipped", "order.booked", batch_size=250)
async def book(events, db):
    for event in events:
        misbehave(event)
    await write_effects(db, [event.event_id for event in events])
    for event in events:
        if event.data["kind"] == "parent":
            child = f"{event.event_id}+"
            await emit_async(db, "order.booked", {"kind": "plain"}, event_id=child, target="ledger")
    await asyncio.sleep(len(events) / 10_000)  # Widens the moment when a fault does the most harm.


@mailer.external("order.shipped")
async def mail(event):
    misbehave(event)
    await asyncio.sleep(0.02)
    with open(MAIL_FILE, "a") as file:  # noqa: PTH123
        file.write(event.event_id + "\n")


def write_after_commit():
    """An early acknowledgement would lose nothing: the relay sends again what the inbox lacks."""
    write, waiting = write_effects, []

    async def later(ids):
        await asyncio.sleep(0.5)
        async with await psycopg.AsyncConnection.connect(os.environ["FANLINE_DATABASE_URL"]) as db:
            await write(db, ids)

    async def put_off(db, ids):
        waiting.append(asyncio.create_task(later(ids)))

    globals()["write_effects"] = put_off


if bug := os.environ.get("CHAOS_BUG"):
    BUGS = runpy.run_path(str(Path(__file__).with_name("bugs.py")))["BUGS"]
    (BUGS | {"write-after-commit": write_after_commit})[bug]()
