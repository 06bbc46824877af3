"""An app written from release 1's docs. Never edit it to suit a later release.

No effect is idempotent, so a repeat shows. The file `open` ends an outage and a job's long wait.
"""

import asyncio
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import fanline
from fanline import Consumer, Event, JobRun, Permanent, RetryAfter, Unavailable, emit

shop = Consumer("shop")
reports = Consumer("reports")
LEAP_DAY = "0 0 29 2 *"


@dataclass
class Order:
    total: Decimal
    note: str = ""


def write(file, *words):
    with Path(file).open("a") as lines:
        lines.write(" ".join(map(str, words)) + "\n")


@shop.transactional("order.placed")
def book(events: list[Event[Order]], db) -> None:
    for event in events:
        if event.data.total < 0:
            raise Permanent("The total is negative.")
        db.execute(
            "INSERT INTO booked VALUES (%s, %s, %s, %s, %s)",
            [event.event_id, event.data.total, len(event.data.note), event.vip, fanline.__file__],
        )
        emit(db, "order.booked", event.event_id, event_id=event.follow_up_id("invoice"))


@shop.transactional("order.booked")
async def invoice(events, db) -> None:
    for event in events:
        await db.execute("INSERT INTO invoices VALUES (%s, %s)", [event.data, event.event_id])


@shop.external("mail.wanted", retry=["100ms", "20s"])
def mail(event) -> None:
    if event.data == "parked" and not Path("open").exists():
        raise Unavailable("The mail server is away.", destination="mail")
    write("mail.txt", event.event_id, event.attempt)
    if event.data == "doomed" or (event.data == "retrying" and event.attempt < 3):
        raise ValueError(f"Attempt {event.attempt} failed.")
    if event.data == "put off" and not Path("open").exists():
        raise RetryAfter(3600)


@reports.cron(LEAP_DAY, timeout="10m")
async def export(run: JobRun) -> None:
    for page in range(run.checkpoint or 0, 4):
        while page == 2 and not Path("open").exists():
            await asyncio.sleep(0.05)
        write("pages.txt", page)
        await run.save(page + 1)


@reports.cron(LEAP_DAY, after=[export])
async def announce(run: JobRun, db) -> None:
    await db.execute("INSERT INTO steps VALUES (%s, %s)", [run.job, run.step])


@reports.cron(LEAP_DAY)
def roll_up(run: JobRun, db) -> None:
    step = run.checkpoint or 0
    if step == 2 and not Path("open").exists():
        raise Unavailable("The warehouse is away.", destination="warehouse")
    db.execute("INSERT INTO steps VALUES (%s, %s)", [run.job, step])
    if step < 3:
        run.continue_with(step + 1)
