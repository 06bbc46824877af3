"""The consumer of the run's two named services. Each handles the other's events."""

import os

from fanline import Consumer, Permanent

OTHER = {"shop": "depot", "depot": "shop"}
BLOB_BYTES = 2_500_000
ledger = Consumer("ledger", ordered=True)


@ledger.transactional("step.taken", source=OTHER.get(os.environ.get("FANLINE_NAMESPACE"), "shop"))
async def book(events, db):
    for event in events:
        if event.data["kind"] == "flaky" and event.attempt == 1:
            raise ValueError("fails once")
        if event.data["kind"] == "large" and len(event.data["blob"]) != BLOB_BYTES:
            raise Permanent("the payload was cut")
    rows = [(event.key, event.data["n"]) for event in events]
    await db.cursor().executemany("INSERT INTO steps (key, n) VALUES (%s, %s)", rows)
