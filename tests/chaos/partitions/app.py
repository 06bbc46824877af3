"""What both services run. No effect is idempotent, so a repeat shows."""

import asyncio
import json
import os

from fanline import Consumer, JobRun, Permanent, emit_async
from tests.chaos.partitions.workload import (
    BLOB_BYTES,
    MAX_RUNNING,
    OTHER,
    RATE,
    RIGHTLY_DEAD,
    TICK_SECONDS,
    UNTIL_REPLAYED,
    note_effects,
)

SERVICE = os.environ["FANLINE_NAMESPACE"]
ledger = Consumer("ledger")
orders = Consumer("orders", ordered=True)
mailer = Consumer("mailer")


def fail_at_first(event):
    if event.data["kind"] == "flaky" and event.attempt == 1:
        raise ValueError("It fails once.")
    if event.data["kind"] == "large" and len(event.data["blob"]) != BLOB_BYTES:
        raise Permanent("The payload was cut.")


async def misbehave(event, db):
    fail_at_first(event)
    if event.data["kind"] == "poison":
        raise Permanent(RIGHTLY_DEAD)
    if event.data["kind"] == "doomed":
        deaths = await db.execute("SELECT FROM deaths WHERE id = %s", [event.event_id])
        if not deaths.rowcount:
            raise Permanent(UNTIL_REPLAYED)


async def call_outside(event):
    fail_at_first(event)
    call = {"service": SERVICE, "id": event.event_id, "caller": os.environ["CHAOS_PROCESS"]}
    call |= {"key": event.key, "n": event.data.get("n"), "tenant": event.headers.get("tenant")}
    reader, writer = await asyncio.open_connection(*os.environ["CHAOS_OUTSIDE"].split(":"))
    try:
        writer.write(json.dumps(call).encode() + b"\n")
        await reader.readexactly(1)
    finally:
        writer.close()


def noting(path):
    async def then(event, result, db):
        await note_effects(db, path, [event])

    return then


async def note_death(event, error, db):
    await db.execute("INSERT INTO deaths VALUES (%s, %s)", [event.event_id, error])


@ledger.transactional("entry.booked", "entry.followed", "timer.fired")
async def book(events, db):
    for event in events:
        await misbehave(event, db)
        if event.data["kind"] == "parent":
            await emit_async(db, "entry.followed", {"kind": "plain"}, event_id=f"{event.event_id}+")
    await note_effects(db, "ledger", events)


@ledger.cron(f"*/{TICK_SECONDS} * * * * *", catch_up=True)
async def tick(run: JobRun, db):
    await db.execute("INSERT INTO ticks VALUES (%s)", [run.tick.timestamp()])


@orders.transactional("step.booked")
async def book_steps(events, db):
    for event in events:
        await misbehave(event, db)
    await note_effects(db, "orders", events)


@orders.external("step.sent", then=noting("orders"))
async def send_step(event):
    await call_outside(event)


@orders.transactional("step.booked", "step.sent", source=OTHER[SERVICE])
async def follow_neighbour(events, db):
    for event in events:
        fail_at_first(event)
    await note_effects(db, "neighbour", events)


@mailer.external(
    "mail.wanted",
    rate=f"{RATE}/s",
    max_running=MAX_RUNNING,
    per=lambda event: event.headers["tenant"],
    then=noting("mailer"),
)
async def mail(event):
    await call_outside(event)


ledger.on_dead("entry.booked", "entry.followed", "timer.fired")(note_death)
orders.on_dead("step.booked", "step.sent")(note_death)
orders.on_dead("step.booked", "step.sent", source=OTHER[SERVICE])(note_death)
mailer.on_dead("mail.wanted")(note_death)
